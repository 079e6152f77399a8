"""The top of the page: what limits a step, and the headline figures."""

from typing import NamedTuple, get_args

from autostage.api.documents.plan import Alternative, Plan
from autostage.api.encoding.units import format_seconds
from autostage.report import diagnosis
from autostage.report.diagnosis import Cause, Diagnosis
from autostage.report.figures.formatting import format_share
from autostage.report.inputs import ReportInputs

_MUCH_SLOWER = 1.5
_CLEARLY_FASTER = 0.9


class Headline(NamedTuple):
    """One headline figure, as predicted and as measured."""

    name: str
    predicted: str | None
    measured: str | None


class BottleneckFigure(NamedTuple):
    """The page's first section: the diagnoses and the headline figures."""

    predicted: Diagnosis
    measured: Diagnosis | None
    causes: list[Cause]
    """The causes that take a visible share of the step."""
    headlines: list[Headline]
    slowdown_warning: str
    """A warning if the run is much slower than its plan for a reason that the bottleneck does not explain."""
    faster: Alternative | None
    """The fastest alternative, if it is predicted to be clearly faster than the plan."""


def bottleneck_figure(inputs: ReportInputs) -> BottleneckFigure:
    plan, measurements = inputs.plan, inputs.measurements
    predicted = diagnosis.predicted(plan)
    measured = diagnosis.measured(plan, measurements) if measurements else None
    sides = [side for side in (predicted, measured) if side]
    causes = [cause for cause in get_args(Cause) if any(s.shares.get(cause, 0) >= 0.005 for s in sides)]
    return BottleneckFigure(
        predicted, measured, causes, _headlines(inputs), _slowdown_warning(inputs), _faster(plan)
    )


def _faster(plan: Plan) -> Alternative | None:
    limit = _CLEARLY_FASTER * plan.step_seconds
    found = [other for other in plan.alternatives if other.step_seconds and other.step_seconds < limit]
    return min(found, key=lambda other: other.step_seconds or 0, default=None)


def _headlines(inputs: ReportInputs) -> list[Headline]:
    plan, found, seconds = inputs.plan, inputs.measurements, inputs.measured_step_seconds
    samples = sum(plan.pass_sizes)
    rate = found.samples_per_second if found else samples / seconds if seconds else None
    headlines = [
        Headline("Step", format_seconds(plan.step_seconds), format_seconds(seconds) if seconds else None),
        Headline("Samples per second", _rate(samples / plan.step_seconds), _rate(rate) if rate else None),
    ]
    planned = ran = None
    if found and found.peak_flops_ratio is not None:
        ran = format_share(found.peak_flops_ratio)
    # A run times a CPU's peak and a plan assumes it, so the two shares would not compare.
    if plan.utilisation and plan.device_type == "gpu":
        planned = format_share(plan.utilisation)
    return headlines + [Headline("Share of peak FLOP/s", planned, ran)] * bool(planned or ran)


def _rate(samples: float) -> str:
    return f"{samples:,.0f}" if samples >= 99.5 else f"{samples:.3g}"


def _slowdown_warning(inputs: ReportInputs) -> str:
    plan = inputs.plan
    if inputs.measurements:
        planned = sum(stage.compute_seconds or stage.busy_seconds for stage in plan.stages)
        ran = sum(stage.compute_seconds for stage in inputs.measurements.stages)
        if not planned or ran < _MUCH_SLOWER * planned:
            return ""
        return (
            f"The devices compute for {ran / planned:.1f} times as long as predicted. They may be shared or "
            "throttled, or the planner's times may not suit this model."
        )
    seconds = inputs.history.step_seconds
    if not seconds or seconds < _MUCH_SLOWER * plan.step_seconds:
        return ""
    return (
        f"The run's last steps took {seconds / plan.step_seconds:.1f} times as long as predicted, and "
        "nothing measured where that time went. The real bottleneck may be another, such as the data set."
    )
