"""Placements to start from that need no policy."""

import numpy as np

from autostage.placement.branched.groups import Indices
from autostage.placement.branched.task import Task
from autostage.placement.learned.features import Scale

_MOST_LAPS = 5
_SPLICED_BETWEEN = (0.15, 0.85)
"""Shares of the graph's work."""


def laps(scale: Scale, fewest_devices: int, rng: np.random.Generator) -> Indices:
    """The graph goes round some of the devices a few times, or to and fro, with shares by speed."""
    order = np.arange(len(scale.shares))[:: rng.choice((1, -1))]
    if rng.random() < 0.2:
        order = order[: rng.integers(fewest_devices, len(order) + 1)]
    order, turns = np.roll(order, rng.integers(len(order)) * rng.integers(2)), rng.random() < 0.5
    sizes = np.exp(2 * rng.random() * rng.random(rng.integers(_MOST_LAPS) + 1))
    owners = np.concatenate([order[:: -1 if turns and lap % 2 else 1] for lap in range(len(sizes))])
    ends = np.cumsum(scale.shares[owners] * np.repeat(sizes, len(order)))
    return owners[np.searchsorted(ends[:-1] / ends[-1], np.cumsum(scale.work) - scale.work / 2)]


def spliced(task: Task, head: Indices, tail: Indices, rng: np.random.Generator) -> Indices:
    """The beginning of one and the end of the other, whose like devices trade places to keep the loads."""
    work, slowness = task.work_seconds[:, 0], task.work_seconds.sum(axis=0)
    cut = np.searchsorted(np.cumsum(work), work.sum() * rng.uniform(*_SPLICED_BETWEEN))
    in_head, in_tail = (
        np.lexsort((np.bincount(one[:cut], work[:cut], task.devices), slowness)) for one in (head, tail)
    )
    return np.concatenate([head[:cut], in_head[np.argsort(in_tail)][tail[cut:]]])
