"""Makes plan.png, the README's picture: three parts of a real report, without their prose."""

import shutil
from io import BytesIO
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from autostage import placement
from autostage.report.inputs import ReportInputs
from autostage.report.page import render_page
from benchmarks.suite.clusters import CLUSTERS
from benchmarks.suite.graphs import graph_of
from benchmarks.suite.models import SUITE

MODEL, CLUSTER, DEVICES = "llama-13b", "two-racks", 32
WIDTH = 976
STYLE = """
header .muted, .caption, .legend, .block, .stages, h2, section { display: none }
#model, #cluster, #timeline { display: block; margin: 9px 0 0; padding: 0; border: 0 }
body { width: calc(var(--width) + 32px); padding: 10px 16px; background: var(--card) }
header { display: flex; gap: 14px; align-items: baseline; padding: 0 }
h1 { font-size: 17px; white-space: nowrap }
h3 { margin: 0 0 4px }
.racks { flex-wrap: nowrap; justify-content: space-between }
.rack.known { padding: 0; background: none }
.place { margin: 0 }
.node { padding: 3px 8px 6px }
"""


def main() -> None:
    graph = graph_of(MODEL, SUITE[MODEL])
    plan = placement.plan(graph, CLUSTERS[CLUSTER].topology, SUITE[MODEL].spec(DEVICES))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(device_scale_factor=2)
        page.set_content(render_page(ReportInputs(MODEL, plan, graph), WIDTH))
        page.add_style_tag(content=STYLE)
        picture = Image.open(BytesIO(page.locator("body").screenshot()))
    picture.quantize(256, Image.Quantize.FASTOCTREE).save(Path(__file__).with_name("plan.png"), optimize=True)


if __name__ == "__main__":
    main()
