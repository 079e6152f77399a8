"""Places each send and receive among a stage's passes.

On a GPU, a transfer starts only when both ends have reached it, after the passes that each has queued
before it, and two ranks take their transfers in turn. So both ends post a transfer at the moment when
the plan expects its data to be ready: the receiver before the pass that it is running then. That is
one order for all ranks, which cannot deadlock, and in which transfers overlap with passes.
"""

import re
from collections.abc import Iterator
from itertools import count, pairwise
from typing import NamedTuple

from autostage.api.documents.plan import PassSeconds, Plan, Source
from autostage.api.errors import UserError

_ACTION = re.compile(r"(\d+)(.)(\d+)")


class Pass(NamedTuple):
    """An `Action`, taken apart."""

    chunk: int
    kind: str
    microbatch: int

    def __str__(self) -> str:
        return f"{self.chunk}{self.kind}{self.microbatch}"


class Transfer(NamedTuple):
    """What one chunk has for another: values if the receiver is the later one, and else gradients."""

    sender: int
    receiver: int
    microbatch: int

    def __str__(self) -> str:
        what = "values" if self.sender < self.receiver else "gradients"
        return f"the {what} of micro-batch {self.microbatch} from chunk {self.sender} to {self.receiver}"


Order = list[list[Pass | Transfer]]
"""For each stage. A transfer is in the lists of both ends, and in none if they are the same stage."""


def passes_of(plan: Plan) -> list[list[Pass]]:
    return [
        [Pass(int(chunk), kind, int(batch)) for chunk, kind, batch in _ACTION.findall(" ".join(s.actions))]
        for s in plan.stages
    ]


def sources_of(plan: Plan) -> list[list[Source]]:
    """For each chunk, of a chain too."""
    if plan.branched:
        return [chunk.sources for chunk in plan.chunks]
    links = [
        Source(chunk=index, output_transfer=one.output_transfer, gradient_transfer=other.gradient_transfer)
        for index, (one, other) in enumerate(pairwise(chunk.seconds for chunk in plan.chunks))
    ]
    return [[], *([link] for link in links)]


def with_transfers(plan: Plan) -> Order:
    timed: list[list[tuple[float, int, Pass | Transfer]]] = [[] for _ in plan.stages]
    sequence = count()
    for end, step, stages in _played(plan):
        event = (end, next(sequence), step)
        for stage in stages:
            timed[stage].append(event)
    return [[step for _, _, step in sorted(events)] for events in timed]


def _played(plan: Plan) -> Iterator[tuple[float, Pass | Transfer, tuple[int, ...]]]:
    """Each step after those that it waits for, with its moment and the stages that take it."""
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
    clock, awake = [0.0] * len(left), list(range(len(left)))
    arrival: dict[tuple[int, int, int], float] = {}
    while awake:
        stage = awake.pop()
        while left[stage]:
            chunk, kind, microbatch = left[stage][-1]
            times = [arrival.get((sender, chunk, microbatch), -1) for sender in senders[kind][chunk]]
            if -1 in times:
                break
            end = clock[stage] = max([clock[stage], *times]) + durations[chunk][kind]
            yield end, left[stage].pop(), (stage,)
            for receiver, seconds in receivers[kind][chunk].items():
                transfer, peer = Transfer(chunk, receiver, microbatch), stage_of[receiver]
                if peer == stage:
                    arrival[transfer] = end
                    continue
                arrival[transfer] = max(end, arrival.get((chunk, receiver, microbatch - 1), 0)) + seconds
                awake.append(peer)
                yield end, transfer, (stage, peer)
    if stuck := [f"stage {stage} at {passes[-1]}" for stage, passes in enumerate(left) if passes]:
        raise refusal(f"its stages would wait for each other for good ({', '.join(stuck[:4])})")


def _durations(seconds: PassSeconds) -> dict[str, float]:
    halves = {"I": seconds.backward - seconds.weight_gradients, "W": seconds.weight_gradients}
    return {k: max(v, 0) for k, v in {"F": seconds.forward, "B": seconds.backward, **halves}.items()}


def refusal(cause: str) -> UserError:
    return UserError(f"the plan cannot run: {cause}; plan the job again", "InvalidPlan")
