"""Renders the report as one HTML page, with no script and nothing to fetch."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from autostage.api.encoding.units import format_bytes, format_count, format_seconds
from autostage.report.destination import PAGE
from autostage.report.figures import curve, flow, loss, timeline
from autostage.report.figures.bottleneck import bottleneck_figure
from autostage.report.figures.cluster import cluster_figure
from autostage.report.figures.formatting import format_amount, format_rate, format_share
from autostage.report.figures.memory import memory_figure
from autostage.report.figures.model import model_figure
from autostage.report.inputs import ReportInputs

_STAGE_COLOURS = 10
"""The number of stage colours that page.css defines."""


def render_page(inputs: ReportInputs, width: int = 1080) -> str:
    """Returns the page's HTML. `width` is that of the drawings, in CSS pixels."""
    templates = Environment(
        loader=PackageLoader("autostage.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        seconds=format_seconds,
        bytes=format_bytes,
        counted=format_count,
        amount=format_amount,
        share=format_share,
        rate=format_rate,
        colour=lambda stage: "neutral" if stage is None else f"s{stage % _STAGE_COLOURS}",
        px=lambda length: f"{length:.2f}".rstrip("0").rstrip("."),
        percent=lambda part: f"{100 * min(max(part, 0), 1):.2f}%",
    )
    templates.globals.update(width=width, flow=flow, timeline_layout=timeline, curve_layout=curve)
    return PAGE + templates.get_template("page.html").render(
        inputs=inputs,
        plan=inputs.plan,
        measurements=inputs.measurements,
        bottleneck=bottleneck_figure(inputs),
        model=model_figure(inputs, width),
        cluster=cluster_figure(inputs.plan),
        timeline=timeline.timeline_figure(inputs, width),
        memory=memory_figure(inputs),
        loss=loss.loss_figure(inputs.history, width),
        value_curves=loss.value_figures(inputs.history, width),
    )
