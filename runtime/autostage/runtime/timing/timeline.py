"""Combines the stages' intervals of one step into the pipeline's timeline.

A step is timed from one all-reduce of the loss to the next, which all ranks leave together. So their times
compare without a shared clock, and each timeline begins with the update of the step before.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from autostage.api.documents.measurements import COMMUNICATION, UPDATE, Span
from autostage.api.documents.plan import Plan
from autostage.api.schedule.transfer_order import Pass, passes_of, sources_of
from autostage.runtime.timing.clock import Activity, Interval

GRADIENT_SUMS = "gradient sums"
"""Label of the wait for the gradients of weights that several stages hold."""

_MOST_COMMUNICATION_SPANS = 100


class StepTimeline(NamedTuple):
    """When one rank worked and waited in one step, as (start, stop) pairs by label."""

    work: dict[str, tuple[float, float]]
    receives: dict[str, tuple[float, float]]
    collectives: list[tuple[float, float]]
    seconds: float


def timeline_of(intervals: Sequence[Interval]) -> StepTimeline:
    stops = list(accumulate(interval.seconds for interval in intervals))
    timeline, timed = (
        StepTimeline({}, {}, [], stops[-1]),
        list(zip(intervals, [0.0, *stops], stops, strict=False)),
    )
    for (activity, label, _), start, stop in timed:
        spans = timeline.receives if activity is Activity.RECEIVE else timeline.work
        if label:
            spans[label] = spans.get(label, (start,))[0], stop
    for communicating, run in groupby(timed, lambda item: item[0].activity is Activity.COMMUNICATION):
        if communicating:
            items = list(run)
            timeline.collectives.append((items[0][1], items[-1][2]))
    timeline.collectives.sort(key=lambda span: span[0] - span[1])
    del timeline.collectives[_MOST_COMMUNICATION_SPANS:]
    return timeline


class PipelineTimelines:
    """Relates the stages' timelines by the plan's data flow. Its methods take one step's, by stage."""

    def __init__(self, plan: Plan) -> None:
        sources = [[source.chunk for source in chunk] for chunk in sources_of(plan)]
        readers = [[c for c, read in enumerate(sources) if chunk in read] for chunk in range(len(sources))]
        passes = [step for stage in passes_of(plan) for step in stage]
        senders = {(p.chunk, p.kind == "F", p.microbatch): p for p in passes if p.kind != "W"}
        self._stage_of = [chunk.stage for chunk in plan.chunks]
        self._awaited: dict[str, list[Pass]] = {
            str(step): [senders[c, forward, batch] for c in (sources if forward else readers)[chunk]]
            for (chunk, forward, batch), step in senders.items()
        }

    def transfers(self, timelines: Sequence[StepTimeline], stage: int) -> list[tuple[float, float]]:
        """Returns the parts of a stage's receives after the sender had finished: the time on the link."""
        found = []
        for label, (start, stop) in timelines[stage].receives.items():
            if label == GRADIENT_SUMS:
                made = [timeline.receives[label][0] for timeline in timelines if label in timeline.receives]
            else:
                made = [timelines[self._stage_of[p.chunk]].work[str(p)][1] for p in self._awaited[label]]
            if made and (ready := max(start, *made)) < stop:
                found.append((ready, stop))
        return found

    def spans(self, timelines: Sequence[StepTimeline]) -> list[list[Span]]:
        """Returns each stage's spans, from the wait for data to the update."""
        origin = min(
            start for timeline in timelines for label, (start, _) in timeline.work.items() if label != UPDATE
        )
        spans_by_stage = []
        for stage, timeline in enumerate(timelines):
            waits = [*timeline.collectives, *self.transfers(timelines, stage)]
            spans = []
            for label, (start, stop) in [*timeline.work.items(), *((COMMUNICATION, wait) for wait in waits)]:
                shift = (timeline.seconds if label == UPDATE else 0) - origin
                if (end := round(stop + shift, 6)) > (begin := round(max(start + shift, 0), 6)):
                    spans.append(Span(label, begin, end))
            spans_by_stage.append(sorted(spans, key=lambda span: span.start))
        return spans_by_stage
