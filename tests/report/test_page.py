"""The page, as a browser shows it."""

import json
from math import nan

import pytest

from autostage.api.documents.gradient_exchange import GradientExchange
from autostage.report.files import read_folder
from autostage.report.history import MOST_NAMES
from autostage.report.inputs import ReportInputs
from autostage.report.page import render_page
from tests.placement.builders import gpus, transformer
from tests.report.subjects import DEEP, deep_plan, inception, measurements_of, planned, write_folder
from tests.runtime.harness import ROOT

MARKUP = "</title></style><img src=//example.invalid/x onerror=alert(1)>\"'{{7*7}}&amp;"

BOXES = """() => [...document.querySelectorAll('#model .box')].map(box => {
    const [frame, drawing] = [box.querySelector('rect:last-of-type'), box.closest('svg')]
        .map(shape => shape.getBoundingClientRect())
    const ends = [...box.querySelectorAll('text')].map(text => text.getBoundingClientRect().right)
    return {name: box.querySelector('.name').textContent, x: frame.x, y: frame.y, right: frame.right,
            bottom: frame.bottom, colour: getComputedStyle(box.querySelector('rect')).stroke,
            stage: box.querySelector('.stage')?.textContent,
            fits: Math.max(...ends) <= frame.right && frame.right <= drawing.right && frame.y >= drawing.y}
})"""


def legible_boxes(page):
    boxes = page.evaluate(BOXES)
    assert all(box["fits"] for box in boxes)
    for index, a in enumerate(boxes):
        for b in boxes[:index]:
            assert (
                a["right"] <= b["x"] or b["right"] <= a["x"] or a["bottom"] <= b["y"] or b["bottom"] <= a["y"]
            )
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return boxes


def rows(page, table):
    return [" ".join(text.split()) for text in page.locator(f"{table} tr:has(td)").all_inner_texts()]


def test_a_run_is_shown_beside_its_prediction(opened, tmp_path):
    plan = deep_plan()
    measured = measurements_of(plan, data_wait_seconds=plan.step_seconds)
    page = opened(render_page(read_folder(write_folder(tmp_path, plan, DEEP, measured, [3, 2, 1.25]))))

    assert page.inner_text("section h2").split() == ["Bottleneck:", "input", "measured"]
    assert len({(box["stage"], box["colour"]) for box in legible_boxes(page) if box["stage"]}) == 4
    assert [len(rack.locator(".node").all()) for rack in page.locator(".rack").all()] == [2, 2]
    assert sum("other rack" in row for row in rows(page, ".stages")) == 1
    predicted, ran = (
        page.locator(f".timeline.{side} .F").first.bounding_box() for side in ("predicted", "measured")
    )
    wait = page.locator(".timeline.measured .data").bounding_box()
    assert predicted["width"] == pytest.approx(ran["width"], abs=0.1)
    assert (wait["x"], wait["x"] + wait["width"]) == pytest.approx((predicted["x"], ran["x"]), abs=1)
    assert page.locator(".timeline .F").count() == 2 * 4 * 8
    assert [row.split()[5] for row in rows(page, ".memory")] == [f"{rank + 1}.0" for rank in range(8)]
    assert "1.25 at step 3" in page.inner_text("#loss")
    assert all(other.name in page.inner_text("#alternatives") for other in plan.alternatives)


def test_the_header_names_the_exchange_and_the_compiler_where_they_apply(opened):
    plan = deep_plan()
    plan.exchange = GradientExchange(method="hierarchical", compression="bf16")
    for applies in (True, False):
        plan.sharded, plan.compiled = not applies, applies
        header = opened(render_page(ReportInputs("deep", plan))).inner_text("header")
        assert (f"gradients: {plan.exchange.in_words}" in header, "torch.compile" in header) == (applies,) * 2


@pytest.mark.parametrize(("ratio", "named"), [(0.5, True), (0.95, False)])
def test_a_clearly_faster_alternative_is_named_at_the_top(ratio, named, opened):
    plan = deep_plan()
    for other, times in zip(plan.alternatives, (2, ratio, None), strict=True):
        other.step_seconds = times and times * plan.step_seconds
    texts = opened(render_page(ReportInputs("deep", plan))).locator("#bottleneck .faster").all_inner_texts()
    assert [text.startswith(plan.alternatives[1].name) for text in texts] == [True] * named


@pytest.mark.parametrize("extra", ['<img src="missing.png">', '<svg><rect width="nan"/></svg>'])
def test_a_fetch_or_a_bad_shape_would_be_noticed(extra, opened):
    with pytest.raises(AssertionError):
        opened(render_page(ReportInputs("deep", deep_plan())).replace("<main>", f"<main>{extra}"))


def test_branches_lie_side_by_side(opened):
    graph = inception(blocks=9)
    boxes = legible_boxes(opened(render_page(ReportInputs("net", planned(graph, gpus(2), stages=2), graph))))
    joins = [index for index, box in enumerate(boxes) if box["name"] == "cat"]
    assert len(joins) == 9
    first = boxes[1 : joins[0]]
    assert [box["name"] for box in first] == ["branch0", "branch1", "branch2", "branch3"]
    assert len({box["x"] for box in first}) == 1


def test_names_stay_text(opened):
    plan, graph = deep_plan(), DEEP.model_copy(deep=True)
    for op in graph.ops:
        op.module, op.kind = op.module.replace("blocks", MARKUP), op.kind.replace("pointwise", MARKUP)
    for node in plan.nodes:
        node.name, node.zone, node.switches, node.device = node.name + MARKUP, MARKUP, [MARKUP], MARKUP
    for pod in plan.pods:
        pod.node += MARKUP
    for stage in plan.stages:
        stage.layers, stage.nodes = MARKUP, [MARKUP]
    for other in plan.alternatives:
        other.name = other.remark = MARKUP
    plan.placer = plan.bottleneck = plan.network_profile = MARKUP
    plan.notes = [MARKUP]
    for shown in (graph, None):
        page = opened(render_page(ReportInputs(MARKUP, plan, shown, notices=[MARKUP])))
        assert page.locator("img, script, [onerror]").count() == 0
        assert page.title().startswith(MARKUP)
        assert page.inner_text("h1") == page.inner_text("#notes li") == MARKUP
        for part in ("bottleneck", "cluster", "memory", "alternatives"):
            assert MARKUP in page.inner_text(f"#{part}")
        assert "<img src=//example" in page.text_content("#model")
        legible_boxes(page)


def test_a_folder_of_the_first_release_makes_a_page(opened):
    page = opened(render_page(read_folder(ROOT / "tests/runtime/stored/v1/run")))
    assert page.inner_text("section h2").endswith("predicted")
    assert "4.5 times as long as predicted" in page.inner_text(".notice")
    assert [box["name"] for box in legible_boxes(page)] == ["0", "2"]
    assert page.locator(".timeline").count() == page.locator(".curve").count() == 1


@pytest.mark.parametrize(
    "losses", [[2, nan, 1, float("inf")], [nan, nan], [0.0], [5, 5], [1e38, 1e-9]], ids=str
)
def test_any_losses_are_drawn_within_the_chart(losses, opened, tmp_path):
    page = opened(render_page(read_folder(write_folder(tmp_path, deep_plan(), losses=losses))))
    failed = [step for step, loss in enumerate(losses, start=1) if not loss < float("inf")]
    notices = page.locator("#loss .notice").all_inner_texts()
    assert [f"first at step {failed[0]}" in notice for notice in notices] == [True] * bool(failed)
    if len(failed) < len(losses):
        curve, chart = page.locator(".curve").bounding_box(), page.locator("svg.loss").bounding_box()
        assert chart["y"] <= curve["y"] <= chart["y"] + chart["height"] - curve["height"]


def test_thousands_of_passes_make_a_small_page(opened):
    plan = planned(transformer(), gpus(2), batch=2048, stages=2, microbatches=2048, schedule="1f1b")
    html = render_page(ReportInputs("many", plan, measurements=measurements_of(plan)))
    assert len(html) < 100_000
    assert "drawn together" in opened(html).inner_text("#timeline")


def test_every_value_is_plotted_and_the_best_evaluation_is_marked(opened, tmp_path):
    write_folder(tmp_path, deep_plan())
    losses, accuracies = {2: 3.0, 4: 1.0, 6: 2.0, 8: 2.5}, {2: 0.1, 4: 0.2, 6: 0.9, 8: 0.9}
    with (tmp_path / "metrics.jsonl").open("w") as file:
        for step in range(1, 9):
            line = {"step": step, "loss": 1, "learning_rate": step / 10, "accuracy": 0.5, MARKUP: -step}
            if step in losses:
                line |= {"eval_loss": losses[step], "eval_accuracy": accuracies[step], "eval_bleu": 7}
            print(json.dumps(line | {"note": "text", "flag": True, "huge": 10**400}), file=file)

    page = opened(render_page(read_folder(tmp_path)))
    assert page.locator(".values bdi").all_inner_texts() == ["accuracy", MARKUP, "eval_bleu", "learning_rate"]
    assert [plot.locator(".s1").count() for plot in page.locator("#loss svg").all()] == [4, 4, 0, 4, 0]
    assert page.locator("img, script, [onerror]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator("svg.loss .best").text_content() == "step 4: 1"

    # A checkpoint has the best from before its own step's evaluation.
    best = {"metric": "eval_accuracy", "mode": "max", "step": 4, "value": 0.2}
    (saved := tmp_path / "checkpoints/step-00000006").mkdir(parents=True)
    (saved / "checkpoint.json").write_text(json.dumps({"step": 6, "best": best}))
    page = opened(render_page(read_folder(tmp_path)))
    assert page.locator(".best").all_text_contents() == ["step 6: 0.9"]
    assert "highest eval_accuracy: 0.9 at step 6" in page.inner_text("#loss")


def test_a_name_for_every_step_makes_a_small_page(tmp_path):
    write_folder(tmp_path, deep_plan())
    lines = [{"step": step, "loss": 1, f"class_{step}": 1} for step in range(1, 2000)]
    lines.append({"step": 2000, "loss": 1, "eval_loss": 0.5})
    (tmp_path / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    html = render_page(read_folder(tmp_path))
    assert html.count('<svg class="value ') == MOST_NAMES and f"Only the first {MOST_NAMES}" in html
    assert "lowest eval_loss: 0.5 at step 2,000" in html
