"""Each stage's timeline of one step, as predicted by the plan and as measured by a run.

A plan keeps each pass's duration, but not the simulator's events. Replaying its actions gives those again,
except where transfers slow each other down on a shared port. That wait is shown before the update.
"""

from collections import Counter

from autostage.api.documents.measurements import COMMUNICATION, UPDATE, Span
from autostage.api.documents.plan import PassSeconds, Plan
from autostage.api.schedule.transfer_order import Pass, replay
from autostage.report.inputs import ReportInputs

_LEAST_SECONDS = 1e-9


def timelines_by_side(inputs: ReportInputs) -> dict[str, list[list[Span]]]:
    """Returns each stage's spans under "Predicted", and under "Measured" too if a run recorded them."""
    sides = {"Predicted": predicted_timelines(inputs.plan)}
    if inputs.measurements and any(stage.timeline for stage in inputs.measurements.stages):
        sides["Measured"] = [stage.timeline for stage in inputs.measurements.stages]
    return sides


def predicted_timelines(plan: Plan) -> list[list[Span]]:
    """Returns each stage's spans, in the form in which a run measures them. The plan must have been
    checked."""
    plan = _with_pass_seconds(plan)
    timelines = [[Span(COMMUNICATION, 0, stage.gather_seconds)] for stage in plan.stages]
    for step, (stage, *_), start, end in replay(plan, with_overheads=True):
        if isinstance(step, Pass):
            timelines[stage].append(Span(str(step), start, end))

    updates = [stage.busy_seconds for stage in plan.stages]
    for chunk in plan.chunks:
        updates[chunk.stage] -= plan.microbatches * (chunk.seconds.forward + chunk.seconds.backward)
    for timeline, planned in zip(timelines, plan.stages, strict=True):
        timeline.append(Span(COMMUNICATION, timeline[-1].stop, timeline[-1].stop + planned.exchange_seconds))
    start = max(plan.step_seconds - max(updates), *(timeline[-1].stop for timeline in timelines))
    for timeline, update in zip(timelines, updates, strict=True):
        timeline.append(Span(UPDATE, start, start + update))
    return [[span for span in spans if span.stop - span.start > _LEAST_SECONDS] for spans in timelines]


def unplaced_seconds(timelines: list[list[Span]]) -> float:
    """Returns the time of the waits that the simulator saw and the replay does not."""
    spans = [span for timeline in timelines for span in timeline]
    done = max((span.stop for span in spans if span.label != UPDATE), default=0)
    return min((span.start for span in spans if span.label == UPDATE), default=done) - done


def _with_pass_seconds(plan: Plan) -> Plan:
    """A stored plan may have only each stage's total. A third of that is then taken to be forward passes."""
    if any(chunk.seconds != PassSeconds() for chunk in plan.chunks):
        return plan
    chunks_on, chunks = Counter(chunk.stage for chunk in plan.chunks), []
    for chunk in plan.chunks:
        third = plan.stages[chunk.stage].busy_seconds / (3 * plan.microbatches * chunks_on[chunk.stage])
        seconds = PassSeconds(forward=third, backward=2 * third, weight_gradients=third)
        chunks.append(chunk.model_copy(update={"seconds": seconds}))
    return plan.model_copy(update={"chunks": chunks})
