"""Places each send and receive among a stage's passes.

On a GPU, a transfer starts only when both ends have reached it, after the passes that each has queued
before it, and two ranks take their transfers in turn. So both ends post a transfer at the moment when
the plan expects its data to be ready: the receiver before the pass that it is running then. That is
one order for all ranks, which cannot deadlock, and in which transfers overlap with passes.
"""

import re
from collections.abc import Iterator
from itertools import count, pairwise
from math import inf
from typing import NamedTuple

from autostage.api.documents.plan import PassSeconds, Plan, Source
from autostage.api.errors import UserError

_ACTION = re.compile(r"(\d+)(.)(\d+)")


class Pass(NamedTuple):
    """A forward or backward pass of one chunk on one micro-batch: a parsed `Action`."""

    chunk: int
    kind: str
    microbatch: int

    def __str__(self) -> str:
        return f"{self.chunk}{self.kind}{self.microbatch}"


class Transfer(NamedTuple):
    """A message between two chunks: values if the receiver is the later chunk, and otherwise gradients."""

    sender: int
    receiver: int
    microbatch: int

    def __str__(self) -> str:
        what = "values" if self.sender < self.receiver else "gradients"
        return f"the {what} of micro-batch {self.microbatch} from chunk {self.sender} to {self.receiver}"


Order = list[list[Pass | Transfer]]
"""Each stage's passes and transfers. A transfer is listed at both ends, or at neither within one stage."""


def passes_of(plan: Plan) -> list[list[Pass]]:
    """Returns each stage's passes, in order."""
    return [parsed(stage.actions) for stage in plan.stages]


def parsed(actions: list[str]) -> list[Pass]:
    return [Pass(int(chunk), kind, int(batch)) for chunk, kind, batch in _ACTION.findall(" ".join(actions))]


def sources_of(plan: Plan) -> list[list[Source]]:
    """Returns the chunks that each chunk reads, whether the plan is branched or a chain."""
    if plan.branched:
        return [chunk.sources for chunk in plan.chunks]
    links = [
        Source(chunk=index, output_transfer=one.output_transfer, gradient_transfer=other.gradient_transfer)
        for index, (one, other) in enumerate(pairwise(chunk.seconds for chunk in plan.chunks))
    ]
    return [[], *([link] for link in links)]


def with_transfers(plan: Plan) -> Order:
    """Returns each stage's passes with its sends and receives placed among them."""
    timed: list[list[tuple[float, int, Pass | Transfer]]] = [[] for _ in plan.stages]
    sequence = count()
    for step, stages, _, end in replay(plan):
        event = (end, next(sequence), step)
        for stage in stages:
            timed[stage].append(event)
    return [[step for _, _, step in sorted(events)] for events in timed]


def replay(
    plan: Plan, with_overheads: bool = False
) -> Iterator[tuple[Pass | Transfer, tuple[int, ...], float, float]]:
    """Plays one step with the plan's predicted times, and raises a `UserError` if it would deadlock.

    Yields each pass or transfer after those that it waits for, with the stages that take part, its start and
    its end. Both times of a transfer are the moment at which it is posted.

    `with_overheads` adds what a timeline shows and the order of transfers leaves out: the wait for sharded
    weights, the links' latency, and the queue where the chunks of a branched plan share a link.
    """
    stage_of = [chunk.stage for chunk in plan.chunks]
    durations = [_durations(chunk.seconds) for chunk in plan.chunks]
    earlier, later = ([dict[int, float]() for _ in plan.chunks] for _ in range(2))
    for reader, sources in enumerate(sources_of(plan)):
        for source in sources:
            later[source.chunk][reader] = max(source.output_transfer, 0)
            earlier[reader][source.chunk] = max(source.gradient_transfer, 0)
    nobody = [dict[int, float]()] * len(plan.chunks)
    senders = {"F": earlier, "B": later, "I": later, "W": nobody}
    receivers = {"F": later, "B": earlier, "I": earlier, "W": nobody}

    left = [passes[::-1] for passes in passes_of(plan)]
    clock = [stage.gather_seconds if with_overheads else 0.0 for stage in plan.stages]
    latency: dict[tuple[int, int], float] = {}
    for link in plan.links if with_overheads else ():
        latency[link.sender, link.receiver] = latency[link.receiver, link.sender] = link.latency_seconds
    shares_links = with_overheads and plan.branched
    arrival: dict[tuple[int, int, int], float] = {}
    busy_until: dict[tuple[int, int], float] = {}
    awake = list(range(len(left)))
    while awake:
        stage = awake.pop()
        while left[stage]:
            chunk, kind, microbatch = left[stage][-1]
            times = [arrival.get((sender, chunk, microbatch), inf) for sender in senders[kind][chunk]]
            if (start := max([clock[stage], *times])) == inf:
                break
            end = clock[stage] = start + durations[chunk][kind]
            yield left[stage].pop(), (stage,), start, end
            for receiver, seconds in receivers[kind][chunk].items():
                transfer, peer = Transfer(chunk, receiver, microbatch), stage_of[receiver]
                if peer == stage:
                    arrival[transfer] = end
                    continue
                channel = (stage, peer) if shares_links else (chunk, receiver)
                busy_until[channel] = max(end, busy_until.get(channel, 0)) + seconds
                arrival[transfer] = busy_until[channel] + latency.get((stage, peer), 0)
                awake.append(peer)
                yield transfer, (stage, peer), end, end
    if stuck := [f"stage {stage} at {passes[-1]}" for stage, passes in enumerate(left) if passes]:
        raise refusal(f"its stages would wait for each other for good ({', '.join(stuck[:4])})")


def _durations(seconds: PassSeconds) -> dict[str, float]:
    halves = {"I": seconds.backward - seconds.weight_gradients, "W": seconds.weight_gradients}
    return {k: max(v, 0) for k, v in {"F": seconds.forward, "B": seconds.backward, **halves}.items()}


def refusal(cause: str) -> UserError:
    """Returns the error for a plan that cannot run."""
    return UserError(f"the plan cannot run: {cause}; plan the job again", "InvalidPlan")
