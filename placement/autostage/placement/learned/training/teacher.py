"""Good placements for the policy to imitate before it practises on its own."""

import numpy as np

from autostage.placement.branched.groups import Indices
from autostage.placement.branched.refine import Refinement, refined
from autostage.placement.branched.task import Task
from autostage.placement.learned.features import Scale, scale_of

_DRAFTS, _MOST_LAPS, _USUAL_LOSS = 48, 5, 0.002
_REFINED, _TRIES = 4, 500
"""A longer search finds placements that have too little in common to be imitated."""


def taught(task: Task, rng: np.random.Generator) -> Refinement:
    scale = scale_of(task)
    drafts = np.array([_laps(scale, task.fewest_devices, rng) for _ in range(_DRAFTS)])
    best = drafts[np.argsort(task.seconds(drafts), kind="stable")[:_REFINED]]
    field = [refined(task, draft, _TRIES, _USUAL_LOSS, rng) for draft in best]
    return min(field, key=lambda one: one.step_seconds)


def _laps(scale: Scale, fewest_devices: int, rng: np.random.Generator) -> Indices:
    """The graph goes round some of the devices a few times, or to and fro, with shares by speed."""
    order = np.arange(len(scale.shares))[:: rng.choice((1, -1))]
    if rng.random() < 0.2:
        order = order[: rng.integers(fewest_devices, len(order) + 1)]
    order, turns = np.roll(order, rng.integers(len(order)) * rng.integers(2)), rng.random() < 0.5
    sizes = np.exp(2 * rng.random() * rng.random(rng.integers(_MOST_LAPS) + 1))
    owners = np.concatenate([order[:: -1 if turns and lap % 2 else 1] for lap in range(len(sizes))])
    ends = np.cumsum(scale.shares[owners] * np.repeat(sizes, len(order)))
    return owners[np.searchsorted(ends[:-1] / ends[-1], np.cumsum(scale.work) - scale.work / 2)]
