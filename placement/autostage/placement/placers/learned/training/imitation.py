"""The expert placements that the policy imitates before reinforcement learning begins."""

import numpy as np

from autostage.placement.placers.learned.features import scale_of
from autostage.placement.placers.learned.initial_placements import round_robin
from autostage.placement.placers.learned.local_search.refine import ScoredPlacement, refined
from autostage.placement.placers.learned.local_search.task import PlacementTask

_STARTS, _USUAL_LOSS = 48, 0.002
_REFINED, _TRIES = 4, 500
"""A longer search finds placements that have too little in common to be imitated."""


def expert_placement(task: PlacementTask, rng: np.random.Generator) -> ScoredPlacement:
    """Returns the best of a few round-robin placements after a short refinement."""
    scale = scale_of(task)
    starts = np.array([round_robin(scale, task.fewest_devices, rng) for _ in range(_STARTS)])
    best = starts[np.argsort(task.seconds(starts), kind="stable")[:_REFINED]]
    population = [refined(task, start, _TRIES, _USUAL_LOSS, rng) for start in best]
    return min(population, key=lambda one: one.step_seconds)
