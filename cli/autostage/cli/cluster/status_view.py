"""Lays out a job's status for the terminal.

Text from a tenant is escaped and passed as `Text`, so that it is never read as markup.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from autostage.api.dims import ParallelDims
from autostage.api.documents.measurements import Measurements
from autostage.api.documents.plan import Plan
from autostage.api.encoding.units import format_bytes, format_count, format_rate, format_seconds
from autostage.api.errors import UserError
from autostage.api.resources.status import JobStatus, PlanSummary
from autostage.cli.cluster.first_failure import first_failure
from autostage.cli.cluster.job import ClusterJob
from autostage.cli.terminal.escaping import printable
from autostage.cli.terminal.plan_table import describe_dims
from autostage.operator.core.objects import Object, dig, is_deleted, name_of
from autostage.operator.lifecycle.pod_states import failure_of, has_started, has_succeeded, obstacle_of
from autostage.report import diagnosis

_Row = tuple[str, str]

_COLOURS = {"Running": "green", "Succeeded": "green", "Failed": "red"}
_SILENT_SECONDS = 60


def status_view(job: ClusterJob, now: datetime) -> Group:
    status, pods = job.status, job.pods()
    plan = measurements = None
    unreadable = []
    try:
        plan = job.plan()
        measurements = job.measurements()
    except UserError as error:  # The rest is still worth showing.
        unreadable.append(("Warning", error.message))
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold", no_wrap=True)
    facts.add_column(overflow="fold")
    for label, words in (
        *_state(status, now),
        *_progress(job, measurements, now),
        *_plan(status, plan, measurements),
        *_history(job, pods, now),
        *(("Warning", warning) for warning in status.warnings or []),
        *unreadable,
    ):
        facts.add_row(label, _text(words))
    phase = (status.phase or "New", _COLOURS.get(status.phase or "", "yellow"))
    parts: list[RenderableType] = [Text.assemble(f"{job.namespace}/{job.name}: ", phase, style="bold"), facts]
    if plan:
        parts += ["", _stages(plan, measurements)]
    if status.plan and (status.holds("Admitted") or status.finished):
        parts += ["", _pods(status.plan, pods)]
    return Group(*parts)


def _state(status: JobStatus, now: datetime) -> Iterator[_Row]:
    message, admitted = status.message or "", status.condition("Admitted")
    if status.phase is None:
        yield "Waits for", "the operator; if that lasts, check that it runs and watches this namespace"
    elif status.phase == "Waiting" and admitted:
        yield "Why it waits", f"{admitted.reason}: {message}"
        yield "Waiting for", _duration((now - admitted.last_transition_time).total_seconds())
    elif failed := status.condition("Failed"):
        yield "Why it failed", f"{failed.reason}: {message}"
    else:
        yield "State", message
    if status.retry_time and status.retry_time > now:
        yield "Next attempt", f"in {_duration((status.retry_time - now).total_seconds())}"
    if status.start_time and status.completion_time:
        took = _duration((status.completion_time - status.start_time).total_seconds())
        yield "Ended", f"{_ago(status.completion_time, now)}, after {took}"
    if status.queue:
        yield "Queue", status.queue


def _progress(job: ClusterJob, measurements: Measurements | None, now: datetime) -> Iterator[_Row]:
    # Read raw, because a job that failed for its spec has a status too.
    status, progress = job.status, job.status.progress
    if not (steps := status.steps or job.raw["spec"]["training"].get("steps")):
        return
    if progress:
        evaluated = "" if progress.eval_loss is None else f", eval loss {progress.eval_loss:.4g}"
        done = f"step {progress.step:,} of {steps:,} ({100 * progress.step // steps}%)"
        yield "Progress", f"{done}, loss {progress.loss:.4g}{evaluated}"
    if status.plan is None or not (status.holds("Admitted") or status.finished):
        return
    current = progress if progress and progress.attempt in (None, status.attempt) else None
    measured = measurements.step_seconds if measurements else current and current.step_seconds
    predicted = f"predicted {format_seconds(status.plan.step_seconds)}"
    if measured:
        yield "Step time", f"{format_seconds(measured)} ({predicted}){_rates(measurements)}"
    else:
        yield "Step time", predicted
    if status.finished:
        return
    # Without an output folder, each attempt starts from nothing.
    resumed = current or (progress if status.applied and status.applied.output else None)
    left = max(steps - (resumed.step if resumed else 0), 0) * (measured or status.plan.step_seconds)
    yield "Time left", f"about {_duration(left)}" + ("" if measured else " of training, as predicted")
    deadline = job.raw["spec"].get("activeDeadlineSeconds")
    if deadline and status.start_time:
        allowed = deadline - (now - status.start_time).total_seconds()
        if allowed < left:
            yield "Warning", f"activeDeadlineSeconds ends the job first, in {_duration(allowed)}; raise it"
    reported = job.reported_at() if current and measured else None
    if reported and measured and (now - reported).total_seconds() > max(_SILENT_SECONDS, 3 * measured):
        yield "Warning", f"the last report was {_ago(reported, now)}; the job evaluates, saves or hangs"


def _rates(measurements: Measurements | None) -> str:
    if measurements is None:
        return ""
    ratio = measurements.peak_flops_ratio
    samples = format_rate(measurements.samples_per_second)
    if ratio is None:
        return f", {samples} samples/s"
    return f", {samples} samples/s, {'under 0.1%' if ratio < 0.001 else f'{ratio:.1%}'} of peak FLOP/s"


def _plan(status: JobStatus, plan: Plan | None, measurements: Measurements | None) -> Iterator[_Row]:
    if (summary := status.plan) is None:
        return
    dims = ParallelDims(*(getattr(summary, degree) for degree in ParallelDims._fields))
    degrees = describe_dims(dims, summary.schedule, summary.sharded, summary.expert)
    devices = format_count(summary.devices, "GPU" if plan and plan.device_type == "gpu" else "device")
    shape = f"{degrees} on {devices} of {format_count(len(summary.devices_by_node), 'node')}"
    yield "Plan" if status.holds("Admitted") or status.finished else "Last plan", shape
    if plan and summary.exchange and not summary.sharded:
        slower = summary.step_seconds_without_slots
        without = f"; a step is predicted to take {format_seconds(slower)} without" if slower else ""
        yield "Gradients", plan.exchange.in_words + without
    if plan:
        found = diagnosis.measured(plan, measurements) if measurements else diagnosis.predicted(plan)
        basis = "measured" if measurements else "predicted"
        yield "Bottleneck", f"{found.cause} ({basis}). {found.finding} {found.advice}"
    yield from (("Note", note) for note in summary.notes or [])


def _history(job: ClusterJob, pods: Sequence[Object], now: datetime) -> Iterator[_Row]:
    status, scheduling = job.status, job.status.scheduling
    if status.attempt or status.restarts:
        limit = job.raw["spec"].get("backoffLimit")
        counted = f" ({format_count(status.failures, 'failure')}; backoffLimit is {limit})"
        stops = {"resize": scheduling.resizes, "preemption": scheduling.preemptions}
        others = "".join(f", and {format_count(count, kind)}" for kind, count in stops.items() if count)
        yield "Restarts", f"{status.restarts}{counted if status.failures else ''}{others}"
    if failure := first_failure(status, pods):
        told = failure.message in (status.message or "")
        cause = f" in pod {failure.pod}" if told else f": {failure.message}"
        yield "Last failure", f"{failure.reason}, {_ago(failure.time, now)}{cause}"
        yield "", f"see `autostage logs {job.name} -n {job.namespace}`"


def _stages(plan: Plan, measurements: Measurements | None) -> Table:
    table = _table(f"{'Measured' if measurements else 'Predicted'}, for one step:")
    table.add_column("Stage", justify="right", no_wrap=True)
    table.add_column("Layers", overflow="fold")
    for heading in ("Compute", *(("Links", "Idle", "Input") if measurements else ()), "Memory"):
        table.add_column(heading, justify="right", no_wrap=True)
    for index, stage in enumerate(plan.stages):
        times, memory = [stage.compute_seconds or stage.busy_seconds], stage.peak_memory_bytes
        if measurements:
            own = measurements.stages[index]
            times = [own.compute_seconds, own.communication_seconds, own.idle_seconds, own.data_wait_seconds]
            ranks = plan.dims.ranks_of_stage(index)
            memory = max(measurements.memory_bytes[ranks.start : ranks.stop], default=0)
        table.add_row(str(index), _text(stage.layers), *map(format_seconds, times), format_bytes(memory))
    return table


def _pods(plan: PlanSummary, pods: Sequence[Object]) -> Table:
    found = {name_of(pod): pod for pod in pods}
    table = _table()
    for heading in ("Pod", "Stages", "Devices", "Node", "State"):
        table.add_column(heading, overflow="fold")
    for member in plan.pods:
        stages = ", ".join(map(str, member.stages or [member.stage]))
        cells = member.name, stages, str(member.devices), member.node, _pod_state(found.get(member.name))
        table.add_row(*map(_text, cells))
    for name, node in ((one.name, one.node) for one in plan.aggregators or []):
        table.add_row(*map(_text, (name, "aggregator", "", node, _pod_state(found.get(name)))))
    return table


def _pod_state(pod: Object | None) -> str:
    if pod is None:
        return "Deleted"
    if has_succeeded(pod):
        return "Succeeded"
    if is_deleted(pod):
        return "Stopping"
    if trouble := failure_of(name_of(pod), pod) or obstacle_of(pod):
        return trouble.reason
    return "Running" if has_started(pod) else "Starting" if dig(pod, "spec", "nodeName") else "Pending"


def _table(title: str | None = None) -> Table:
    return Table(
        title=title,
        title_justify="left",
        title_style="none",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        show_edge=False,
        collapse_padding=True,
    )


def _text(words: str) -> Text:
    return Text(printable(words))


def _ago(moment: datetime, now: datetime) -> str:
    return f"{_duration((now - moment).total_seconds())} ago"


def _duration(seconds: float) -> str:
    """Formats a duration in its two largest units."""
    minutes, seconds = divmod(round(min(max(seconds, 0), 1e10)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return (
        f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
    )
