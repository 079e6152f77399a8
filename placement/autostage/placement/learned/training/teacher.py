"""Good placements for the policy to imitate before it practises on its own."""

import numpy as np

from autostage.placement.branched.groups import Indices
from autostage.placement.branched.refine import refined
from autostage.placement.branched.task import Task
from autostage.placement.learned.features import scale_of

_DRAFTS, _REFINED, _TRIES, _MOST_LAPS = 48, 4, 500, 4


def taught(task: Task, rng: np.random.Generator) -> tuple[float, Indices]:
    """The best one's seconds, and the two best."""
    drafts = np.array([_laps(task, rng) for _ in range(_DRAFTS)])
    results = [
        refined(task, drafts[index], _TRIES, rng) for index in task.seconds(drafts).argsort()[:_REFINED]
    ]
    results.sort(key=lambda result: result.step_seconds)
    return results[0].step_seconds, np.array([result.placement for result in results[:2]])


def _laps(task: Task, rng: np.random.Generator) -> Indices:
    """The graph goes round some of the devices a few times, or to and fro, with shares by speed."""
    scale, order = scale_of(task), np.arange(task.devices)[:: rng.choice((1, -1))]
    if rng.random() < 0.25:
        order = order[: rng.integers(task.fewest_devices, task.devices + 1)]
    order, turns = np.roll(order, rng.integers(len(order)) * rng.integers(2)), rng.random() < 0.5
    laps = [order[:: -1 if turns and lap % 2 else 1] for lap in range(rng.integers(_MOST_LAPS) + 1)]
    owners = np.concatenate(laps)
    ends = np.cumsum(scale.shares[owners])
    return owners[np.searchsorted(ends[:-1] / ends[-1], np.cumsum(scale.work) - scale.work / 2)]
