"""Many of the policy's proposals, of which ever fewer are refined ever longer."""

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter

import numpy as np

from autostage.placement.branched.groups import Indices
from autostage.placement.branched.refine import Refinement, refined
from autostage.placement.branched.task import Task
from autostage.placement.learned.features import features_of
from autostage.placement.learned.policy import Policy
from autostage.placement.search.budget import Allowance

_PROPOSING = 0.15
"""The part of the search that goes to the policy."""
_PROPOSALS, _HEATS = 128, 4
_FIRST_TRIES, _DEEPER, _TRIES_AT_ONCE = 400, 4, 2000
_FIRST_LOSS, _MOST_LOSS, _LAST_LOSS = 0.002, 0.008, 0.0005
_BY_SECONDS = attrgetter("step_seconds")


@lru_cache(maxsize=1)
def coarse(task: Task) -> Task:
    """With as many groups as the policy places."""
    return task.merged(min(24 + 7 * task.devices, 160))


def proposals(task: Task, policy: Policy, count: int, rng: np.random.Generator) -> Indices:
    """A row for each placement of the task's groups."""
    few = coarse(task)
    placements = policy.sample(few, policy.encode(features_of(few), few.groups.edges), count, rng)
    return placements[:, few.groups.holding(task.groups)]


def screened(task: Task, policy: Policy, count: int, rng: np.random.Generator) -> list[Refinement]:
    """The distinct ones among so many proposals, each with its part of the effort."""
    distinct = np.array(list({row.tobytes(): row for row in proposals(task, policy, count, rng)}.values()))
    sampling = coarse(task).groups.count * (250 + 0.3 * count * task.devices)
    runs = len(distinct) + np.count_nonzero(np.diff(distinct))
    effort = (sampling + task.effort(len(distinct), int(runs))) / len(distinct)
    return [Refinement(*pair, effort) for pair in zip(task.seconds(distinct).tolist(), distinct, strict=True)]


def best_placement(
    task: Task, policy: Policy, starts: Sequence[Indices], allowance: Allowance, seed: int = 0
) -> Indices:
    """No slower than any of the `starts`."""
    rng = np.random.default_rng(seed)
    field = [Refinement(float(task.seconds(start[None])[0]), start, 0) for start in starts]
    while len(field) == len(starts) or allowance.part_spent < _PROPOSING:
        proposed = screened(task, policy, _PROPOSALS, rng)
        allowance.spend(sum(one.effort for one in proposed))
        field += proposed
    first_loss = min(_FIRST_LOSS * (8 / task.devices) ** 2 * max(allowance.seconds, 1) ** 0.3, _MOST_LOSS)
    for heat in range(1, _HEATS + 1):
        end = _PROPOSING + (1 - _PROPOSING) * heat / _HEATS
        # A longer search goes both wider and deeper.
        tries = _FIRST_TRIES * (_DEEPER * max(allowance.seconds, 1) ** 0.15) ** (heat - 1)
        entrants, field = sorted(field, key=_BY_SECONDS), []
        for entrant in entrants:
            left = math.inf if heat == _HEATS else tries
            while left >= 1 and allowance.part_spent < end:
                loss = first_loss * (_LAST_LOSS / first_loss) ** allowance.part_spent
                entrant = refined(task, entrant.placement, int(min(left, _TRIES_AT_ONCE)), loss, rng)
                allowance.spend(entrant.effort)
                left -= _TRIES_AT_ONCE
            field.append(entrant)
            if allowance.part_spent >= end:
                break
    return min(field, key=_BY_SECONDS).placement
