"""Turns a placement into a `BranchedSplit`, by choosing its order of passes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from autostage.placement.candidates.branched_split import BranchedSplit
from autostage.placement.candidates.candidate import Candidate
from autostage.placement.placers.learned.local_search.groups import Indices
from autostage.placement.placers.learned.local_search.list_schedule import PriorityRule
from autostage.placement.placers.learned.local_search.task import PlacementTask
from autostage.placement.schedules.pass_order import B, F, I, PassOrder, W

_SPACINGS = (1.0, 0.5, 0.75, 1.5)
_NO_SLOWER = 1.001


def split_of(task: PlacementTask, placement: Indices) -> BranchedSplit:
    """Returns the split with the best order found.

    It may not fit, and it leaves out devices that got nothing.
    """
    splits = [_ordered(task, placement, rule) for rule in _rules(task, placement)]
    return min(splits, key=lambda split: (not split.fits, split.step_seconds))


def _rules(task: PlacementTask, placement: Indices) -> Iterator[PriorityRule]:
    """Yields the two best spacings, each with as few micro-batches in flight as cost no time."""
    count = task.candidate.config.microbatches

    def seconds(rule: PriorityRule) -> float:
        return float(task.seconds(placement[None], rule)[0])

    for rule in sorted((PriorityRule(count, spacing, count) for spacing in _SPACINGS), key=seconds)[:2]:
        limit, low, high = _NO_SLOWER * seconds(rule), 0, count
        while high - low > 1:
            middle = (low + high) // 2
            enough = seconds(rule._replace(max_in_flight=middle)) <= limit
            low, high = (low, middle) if enough else (middle, high)
        yield rule._replace(max_in_flight=high)


def _ordered(task: PlacementTask, placement: Indices, rule: PriorityRule) -> BranchedSplit:
    task.seconds(placement[None], rule)
    count, kinds = (
        task.chunks.of_group[len(placement) - 1] + 1,
        (F, I, W) if task.tables.weight_part else (F, B),
    )
    passes = np.zeros((count * len(kinds) * rule.microbatches, 3), dtype=np.int64)
    task.seconds(placement[None], rule, passes)
    passes[:, 1] = np.array(kinds)[passes[:, 1]]
    devices = list(dict.fromkeys(placement.tolist()))
    device_of_pass = task.chunks.device[passes[:, 0]]
    mapping = task.candidate.mapping.in_order(devices)
    candidate = Candidate(
        task.candidate.chain,
        replace(task.candidate.config, dims=mapping.dims),
        mapping,
        given_order=PassOrder([passes[device_of_pass == device] for device in devices]),
    )
    positions = task.groups.positions[task.chunks.start[: count + 1]].tolist()
    return BranchedSplit(candidate, positions, [task.recompute] * len(devices), values=task.groups.values)
