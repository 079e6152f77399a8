"""Improves a good split with the simulator as the judge: the order of its stages, its ops and its cuts."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations

from autostage.placement.candidates.candidate import Split
from autostage.placement.search.budget import Budget
from autostage.placement.search.cuts import contiguous
from autostage.placement.search.forecast import slacks_for, usual_slack
from autostage.placement.search.reordering.op_order import better_order

_GAIN, _REORDERING_GAIN = 0.9995, 0.99
"""A change is kept if it brings the score below this part of what it was."""
_CHUNK_EFFORT = 100

Score = Callable[[Split], float]


def with_best_stage_order(split: Split, score: Score, budget: Budget) -> Split:
    """Tries reversing runs of stages, and cuts again each time. It matters where their devices differ."""
    tried = {tuple(split.candidate.stage_hardware)}
    while True:
        for stages in _orders(split.candidate.config.dims.stages):
            if budget.is_spent:
                return split
            budget.spend(20 * len(stages))
            candidate = replace(split.candidate, mapping=split.candidate.mapping.in_order(stages))
            if (pattern := tuple(candidate.stage_hardware)) in tried:
                continue
            tried.add(pattern)
            budget.spend(contiguous.effort(candidate, any(split.recompute)))
            if candidate.slack:
                slack = usual_slack(candidate.chain, candidate.config, candidate.mapping)
                candidate = replace(candidate, slack=slack)
            if (other := contiguous.fastest(candidate)) and score(other) < _GAIN * score(split):
                split = other
                break
        else:
            return split


def with_best_slack(split: Split, score: Score, budget: Budget) -> Split:
    candidate = split.candidate
    for slack in slacks_for(candidate.chain, candidate.config, candidate.mapping):
        if slack != candidate.slack and not budget.deadline.has_passed():
            other = replace(candidate, slack=slack).fitted(split.positions)
            split = other if other and score(other) < _GAIN * score(split) else split
    return split


def reordered(split: Split, score: Score, budget: Budget) -> Split:
    """Tries another order of the ops, which may have better cuts where the graph branches."""
    candidate = split.candidate
    chain, config = candidate.chain, candidate.config
    if config.chunks == 1 or chain.op_order or budget.deadline.has_passed():
        return split
    devices = [candidate.stage_hardware[stage].device for stage in candidate.stage_of]
    rate = min(hardware.exit_link.bytes_per_second for hardware in candidate.stage_hardware[:-1])
    order = better_order(
        chain.graph, chain.tensor, chain.op_index, devices, config.micro_batch_size, rate, chain.op_times
    )
    if order and (other := contiguous.fastest(replace(candidate, chain=chain.reordered(order)))):
        other = recut(other, score, budget)
        if score(other) < _REORDERING_GAIN * score(split):
            return other
    return split


def recut(split: Split, score: Score, budget: Budget) -> Split:
    """Moves single cuts while the simulated step gets shorter.

    The dynamic programme evens out loads, but cannot see which stage the others really wait for.
    """
    candidate = split.candidate
    chain, chunks = candidate.chain, candidate.config.chunks
    if chunks > 2 and not budget.deadline.has_passed():
        budget.spend(contiguous.effort(candidate, any(split.recompute)))
        split = min(split, contiguous.refined(split), key=score)
    best = score(split)
    reach = max(chain.atoms // chunks // 2, 1)
    while chunks > 1 and reach:
        improved = False
        for cut in range(1, chunks):
            for position in chain.nearby_cuts(split.positions[cut], reach):
                if budget.is_spent:
                    return split
                before, after = split.positions[:cut], split.positions[cut + 1 :]
                if not before[-1] < position < after[0]:
                    continue
                if not chain.working[before[-1]] < chain.working[position] < chain.working[after[0]]:
                    continue
                budget.spend(2 * _CHUNK_EFFORT + split.effort)
                if (other := candidate.fitted([*before, position, *after])) and score(other) < _GAIN * best:
                    split, best, improved = other, score(other), True
        reach = reach if improved else reach // 2
    return split


def _orders(stages: int) -> Iterator[list[int]]:
    """Yields orders with one run reversed. Long runs at an end, with the embedding or head, come first."""
    runs = sorted(combinations(range(stages + 1), 2), key=lambda r: (r[0] > 0 and r[1] < stages, r[0] - r[1]))
    for start, stop in runs:
        if stop - start > 1:
            yield [*range(start), *reversed(range(start, stop)), *range(stop, stages)]
