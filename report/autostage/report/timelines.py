"""One step as the plan predicts it, in the form in which a run measures one.

A plan keeps each pass's duration, but not the simulator's events. Playing its actions again gives those,
except where transfers slow each other down on a shared port. That wait then lies before the update.
"""

from collections import defaultdict
from collections.abc import Iterator

from autostage.api.documents.measurements import COMMUNICATION, UPDATE, Span
from autostage.api.documents.plan import PassSeconds, Plan
from autostage.api.schedule.transfer_order import passes_of, sources_of

_LEAST_SECONDS = 1e-9


def predicted_timelines(plan: Plan) -> list[list[Span]]:
    """For each stage."""
    seconds = _pass_seconds(plan)
    timelines = [[Span(COMMUNICATION, 0, stage.gather_seconds)] for stage in plan.stages]
    for stage, span in _passes(plan, seconds):
        timelines[stage].append(span)

    updates = [stage.busy_seconds for stage in plan.stages]
    for chunk, own in zip(plan.chunks, seconds, strict=True):
        updates[chunk.stage] -= plan.microbatches * (own.forward + own.backward)
    for timeline, planned in zip(timelines, plan.stages, strict=True):
        timeline.append(Span(COMMUNICATION, timeline[-1].stop, timeline[-1].stop + planned.exchange_seconds))
    start = max(plan.step_seconds - max(updates), *(timeline[-1].stop for timeline in timelines))
    for timeline, update in zip(timelines, updates, strict=True):
        timeline.append(Span(UPDATE, start, start + update))
    return [[span for span in spans if span.stop - span.start > _LEAST_SECONDS] for spans in timelines]


def unplaced_seconds(timelines: list[list[Span]]) -> float:
    """The waits that the simulator saw and the replay does not."""
    spans = [span for timeline in timelines for span in timeline]
    done = max((span.stop for span in spans if span.label != UPDATE), default=0)
    return min((span.start for span in spans if span.label == UPDATE), default=done) - done


def _pass_seconds(plan: Plan) -> list[PassSeconds]:
    """The oldest plans have only each stage's total, which is then shared out in the usual proportion."""
    if any(chunk.seconds != PassSeconds() for chunk in plan.chunks):
        return [chunk.seconds for chunk in plan.chunks]
    stage_of = [chunk.stage for chunk in plan.chunks]
    thirds = (plan.stages[at].busy_seconds / (3 * plan.microbatches * stage_of.count(at)) for at in stage_of)
    return [PassSeconds(forward=third, backward=2 * third, weight_gradients=third) for third in thirds]


def _passes(plan: Plan, seconds: list[PassSeconds]) -> Iterator[tuple[int, Span]]:
    """The plan must have passed its check, which rules out a deadlock."""
    stage_of = [chunk.stage for chunk in plan.chunks]
    latency = {frozenset((link.sender, link.receiver)): link.latency_seconds for link in plan.links}
    earlier, later = ([dict[int, float]() for _ in plan.chunks] for _ in range(2))
    for reader, sources in enumerate(sources_of(plan)):
        for source in sources:
            later[source.chunk][reader] = source.output_transfer
            earlier[reader][source.chunk] = source.gradient_transfer

    left = [passes[::-1] for passes in passes_of(plan)]
    clocks, awake = [stage.gather_seconds for stage in plan.stages], list(range(len(left)))
    arrivals: dict[tuple[int, int, int], float] = {}
    busy_until: dict[tuple[int, int], float] = defaultdict(float)
    while awake:
        stage = awake.pop()
        while left[stage]:
            chunk, kind, microbatch = left[stage][-1]
            senders, receivers = (earlier, later) if kind == "F" else (later, earlier)
            awaited = [(sender, chunk, microbatch) for sender in senders[chunk] if kind != "W"]
            if not all(message in arrivals for message in awaited):
                break
            start = max([clocks[stage], *map(arrivals.pop, awaited)])
            stop = clocks[stage] = start + _duration(seconds[chunk], kind)
            yield stage, Span(str(left[stage].pop()), start, stop)
            for receiver, transfer in receivers[chunk].items() if kind != "W" else ():
                peer = stage_of[receiver]
                channel = (stage, peer) if plan.branched else (chunk, receiver)
                busy_until[channel] = max(stop, busy_until[channel]) + transfer
                delay = latency.get(frozenset((stage, peer)), 0)
                arrivals[chunk, receiver, microbatch] = busy_until[channel] + delay
                awake.append(peer)


def _duration(seconds: PassSeconds, kind: str) -> float:
    halves = {"I": seconds.backward - seconds.weight_gradients, "W": seconds.weight_gradients}
    return max({"F": seconds.forward, "B": seconds.backward, **halves}[kind], 0)
