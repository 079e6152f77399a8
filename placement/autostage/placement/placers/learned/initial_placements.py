"""Placements to start from that need no policy."""

import numpy as np

from autostage.placement.placers.learned.features import Scale
from autostage.placement.placers.learned.local_search.groups import Indices
from autostage.placement.placers.learned.local_search.task import PlacementTask

_MAX_ROUNDS = 5
_CROSSOVER_RANGE = (0.15, 0.85)
"""Where a crossover may switch parents, in fractions of the graph's work."""


def round_robin(scale: Scale, fewest_devices: int, rng: np.random.Generator) -> Indices:
    """Gives runs of groups to the devices in turn, for a few rounds, in proportion to their speed."""
    order = np.arange(len(scale.shares))[:: rng.choice((1, -1))]
    if rng.random() < 0.2:
        order = order[: rng.integers(fewest_devices, len(order) + 1)]
    order, turns = np.roll(order, rng.integers(len(order)) * rng.integers(2)), rng.random() < 0.5
    sizes = np.exp(2 * rng.random() * rng.random(rng.integers(_MAX_ROUNDS) + 1))
    owners = np.concatenate([order[:: -1 if turns and number % 2 else 1] for number in range(len(sizes))])
    ends = np.cumsum(scale.shares[owners] * np.repeat(sizes, len(order)))
    return owners[np.searchsorted(ends[:-1] / ends[-1], np.cumsum(scale.work) - scale.work / 2)]


def crossover(task: PlacementTask, head: Indices, tail: Indices, rng: np.random.Generator) -> Indices:
    """Joins the beginning of `head` to the end of `tail`, swapping equal devices to keep the loads even."""
    work, slowness = task.work_seconds[:, 0], task.work_seconds.sum(axis=0)
    cut = np.searchsorted(np.cumsum(work), work.sum() * rng.uniform(*_CROSSOVER_RANGE))
    in_head, in_tail = (
        np.lexsort((np.bincount(one[:cut], work[:cut], task.devices), slowness)) for one in (head, tail)
    )
    return np.concatenate([head[:cut], in_head[np.argsort(in_tail)][tail[cut:]]])
