"""Good placements for the policy to imitate before it practises on its own."""

import numpy as np

from autostage.placement.branched.refine import Refinement, refined
from autostage.placement.branched.task import Task
from autostage.placement.learned.drafts import laps
from autostage.placement.learned.features import scale_of

_DRAFTS, _USUAL_LOSS = 48, 0.002
_REFINED, _TRIES = 4, 500
"""A longer search finds placements that have too little in common to be imitated."""


def taught(task: Task, rng: np.random.Generator) -> Refinement:
    scale = scale_of(task)
    drafts = np.array([laps(scale, task.fewest_devices, rng) for _ in range(_DRAFTS)])
    best = drafts[np.argsort(task.seconds(drafts), kind="stable")[:_REFINED]]
    field = [refined(task, draft, _TRIES, _USUAL_LOSS, rng) for draft in best]
    return min(field, key=lambda one: one.step_seconds)
