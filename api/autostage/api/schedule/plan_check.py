"""Proves that a plan's ranks do all their work and cannot deadlock.

The proof uses none of the times from which `transfer_order` made the order. It assumes the worst: a rank
blocks at each send and each receive until its peer has reached the same transfer. NCCL does that while it
makes a pair's communicator, and otherwise lets ranks run ahead, which cannot add a deadlock. Collectives add
none either: they join ranks of one stage, which all take the same steps.
"""

from collections import defaultdict

from autostage.api.documents.plan import Plan
from autostage.api.resources.job import SPLIT_BACKWARD_SCHEDULES
from autostage.api.schedule.transfer_order import (
    Order,
    Pass,
    Transfer,
    passes_of,
    refusal,
    sources_of,
    with_transfers,
)

_FOLLOWS = {"B": "F", "I": "F", "W": "I"}


def check(plan: Plan, order: Order | None = None) -> Order:
    """Returns the order that it proved, by default the one that ranks follow, or raises a `UserError`."""
    _check_chunks(plan)
    passes = passes_of(plan)
    _check_passes(plan, passes)
    order = with_transfers(plan) if order is None else order
    if [[step for step in steps if isinstance(step, Pass)] for steps in order] != passes:
        raise refusal("the order has other passes than the stages' actions")
    _check_data(plan, order)
    transfers = [[step for step in steps if isinstance(step, Transfer)] for steps in order]
    _check_pairs(plan, transfers)
    _check_progress(plan, transfers)
    return order


def _check_chunks(plan: Plan) -> None:
    if not plan.chunks or plan.chunks[0].stage != 0:
        raise refusal("its first chunk is not on stage 0, which reads the data")
    if plan.branched and plan.sharded:
        raise refusal("it is both branched and sharded")
    start = 0
    for index, chunk in enumerate(plan.chunks):
        if not 0 <= chunk.stage < len(plan.stages):
            raise refusal(f"chunk {index} is on stage {chunk.stage}, which does not exist")
        if chunk.start != start or chunk.stop <= start:
            raise refusal(f"chunk {index} does not go on from op {start}")
        sources, start = [source.chunk for source in chunk.sources], chunk.stop
        if len(set(sources)) < len(sources) or not all(0 <= source < index for source in sources):
            raise refusal(f"the sources of chunk {index} are not distinct earlier chunks")


def _check_passes(plan: Plan, passes: list[list[Pass]]) -> None:
    """Checks that each pass runs once, on its chunk's stage, in rising order, and after the pass it needs."""
    done = [dict.fromkeys("FBIW", 0) for _ in plan.chunks]
    for stage, own in enumerate(passes):
        for one in own:
            chunk, kind, microbatch = one
            if chunk >= len(plan.chunks) or plan.chunks[chunk].stage != stage:
                raise refusal(f"stage {stage} runs {one}, but does not hold chunk {chunk}")
            counts = done[chunk]
            if microbatch != counts[kind]:
                raise refusal(f"stage {stage} runs {one} where {Pass(chunk, kind, counts[kind])} is due")
            if kind != "F" and microbatch >= counts[_FOLLOWS[kind]]:
                raise refusal(f"stage {stage} runs {one} before {Pass(chunk, _FOLLOWS[kind], microbatch)}")
            counts[kind] += 1
    for chunk, counts in enumerate(done):
        kinds = "FIW" if counts["I"] and plan.schedule in SPLIT_BACKWARD_SCHEDULES else "FB"
        for kind, found in counts.items():
            if found != (due := plan.microbatches * (kind in kinds)):
                raise refusal(f"chunk {chunk} has {found} passes of kind {kind}, not {due}")


def _check_data(plan: Plan, order: Order) -> None:
    """Checks that on each stage every message is made or received once, and then used or sent once."""
    sources = [[source.chunk for source in own] for own in sources_of(plan)]
    readers: list[list[int]] = [[] for _ in sources]
    for reader, own in enumerate(sources):
        for source in own:
            readers[source].append(reader)
    for stage, steps in enumerate(order):
        held: set[tuple[int, int, int]] = set()
        mine = {index for index, chunk in enumerate(plan.chunks) if chunk.stage == stage}
        for step in steps:
            if isinstance(step, Transfer):
                if (step.sender in mine) == (step.receiver in mine):
                    raise refusal(f"stage {stage} posts {step}, but does not hold just one of the two")
                if step.sender in mine and step not in held:
                    raise refusal(f"stage {stage} sends {step} without having them")
                if step.receiver in mine and step in held:
                    raise refusal(f"stage {stage} receives {step} twice")
                held ^= {step}
            elif step.kind != "W":
                chunk, kind, microbatch = step
                senders, receivers = (sources, readers) if kind == "F" else (readers, sources)
                for sender in senders[chunk]:
                    if (message := (sender, chunk, microbatch)) not in held:
                        raise refusal(f"stage {stage} runs {step} without {Transfer(*message)}")
                    held.remove(message)
                held.update([(chunk, receiver, microbatch) for receiver in receivers[chunk]])
        if held:
            raise refusal(f"stage {stage} is left with {Transfer(*min(held))}")


def _check_pairs(plan: Plan, transfers: list[list[Transfer]]) -> None:
    """Checks that two stages post the transfers between them in the same order, since messages have no
    tags."""
    stage_of = [chunk.stage for chunk in plan.chunks]
    posted: dict[tuple[int, int], list[Transfer]] = defaultdict(list)
    for stage, own in enumerate(transfers):
        for transfer in own:
            posted[stage, stage_of[transfer.sender] + stage_of[transfer.receiver] - stage].append(transfer)
    for (stage, peer), here in posted.items():
        if here != posted.get((peer, stage)):
            raise refusal(f"stages {stage} and {peer} post their transfers in different orders")


def _check_progress(plan: Plan, transfers: list[list[Transfer]]) -> None:
    """Checks that all transfers finish even if each blocks both of its ends."""
    stage_of = [chunk.stage for chunk in plan.chunks]
    left, awake = [own[::-1] for own in transfers], list(range(len(transfers)))
    while awake:
        if own := left[awake.pop()]:
            one, other = stage_of[own[-1].sender], stage_of[own[-1].receiver]
            if left[one][-1] == left[other][-1]:
                del left[one][-1], left[other][-1]
                awake += (one, other)
    if stuck := [f"stage {stage} at {own[-1]}" for stage, own in enumerate(left) if own]:
        raise refusal(f"its transfers would deadlock ({', '.join(stuck[:4])})")
