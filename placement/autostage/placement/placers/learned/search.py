"""Searches for a placement by successive halving.

It starts from the policy's proposals and from round-robin placements. Each round refines fewer of them for
longer, and the later rounds add crossovers of the best.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter, itemgetter

import numpy as np

from autostage.placement.placers.learned.features import features_of, scale_of
from autostage.placement.placers.learned.initial_placements import crossover, round_robin
from autostage.placement.placers.learned.local_search.groups import Indices
from autostage.placement.placers.learned.local_search.list_schedule import penalty
from autostage.placement.placers.learned.local_search.refine import FOR_SEARCH, ScoredPlacement, refined
from autostage.placement.placers.learned.local_search.task import PlacementTask
from autostage.placement.placers.learned.local_search.to_split import split_of
from autostage.placement.placers.learned.policy import Policy
from autostage.placement.search.budget import PacedBudget

_POLICY_PART = 0.06
"""The fraction of the budget that goes to the policy's proposals."""
_PROPOSALS, _ROUND_ROBINS_PER_SECOND, _CROSSOVERS_PER_SECOND = 128, 128, 48
_START_EFFORT = 60
"""The effort of making one round-robin placement or crossover."""
_HANDICAP = 0.02
_ROUNDS, _ROUNDS_BEFORE_CROSSOVER, _PARENTS = 4, 2, 12
_CROSSOVER_PART = 0.4
"""The fraction of a round that goes to crossovers."""
_FINALISTS, _FINISH = 4, 0.99
"""How many are simulated in a search of one second, and the fraction of the budget at which refining ends."""
_SIMULATION_COST = 100
"""The effort of ordering and simulating a placement, in estimates of its step."""
_FIRST_TRIES, _DEEPER = 400, 3
_TRIES_AT_ONCE, _TRIES_AT_ONCE_PER_SECOND = 2000, 20_000
"""Limits on the moves between two checks of the budget. The second is for very short searches."""
_FIRST_LOSS, _MOST_LOSS, _LAST_LOSS = 0.003, 0.008, 0.0004
_BY_SECONDS = attrgetter("step_seconds")


@lru_cache(maxsize=1)
def coarse(task: PlacementTask) -> PlacementTask:
    """Returns the task with only as many groups as the policy places."""
    return task.merged(min(24 + 7 * task.devices, 160))


def proposals(task: PlacementTask, policy: Policy, count: int, rng: np.random.Generator) -> Indices:
    """Samples placements of the task's groups from the policy, one in each row."""
    few = coarse(task)
    placements = policy.sample(few, policy.encode(features_of(few), few.groups.edges), count, rng)
    return placements[:, few.groups.holding(task.groups)]


def screened(
    task: PlacementTask, policy: Policy, count: int, rng: np.random.Generator
) -> list[ScoredPlacement]:
    """Samples `count` proposals and scores the distinct ones."""
    sampling = coarse(task).groups.count * (250 + 0.3 * count * task.devices)
    return _scored(task, proposals(task, policy, count, rng), sampling)


def best_placement(
    task: PlacementTask, policy: Policy, starts: Sequence[Indices], budget: PacedBudget, seed: int = 0
) -> Indices:
    """Returns the best placement found, which in the simulator is no slower than any of the `starts`."""
    search = _SuccessiveHalving(task, budget, np.random.default_rng(seed))
    given = _scored(task, starts, 0) if starts else []
    population = _mixed(task.devices, given, search.round_robins(), search.proposed(policy))
    opening = budget.part_spent
    for number in range(_ROUNDS):
        end = opening + (_FINISH - opening) * (number + 1) / (_ROUNDS + 1)
        if number >= _ROUNDS_BEFORE_CROSSOVER:
            population = search.with_offspring(population, end)
        population = search.refine_each(population, search.tries(number), end)
    finalists = search.with_offspring(population, _FINISH)[
        : math.ceil(_FINALISTS * math.sqrt(budget.seconds))
    ]
    best = min(map(search.simulated, finalists + given), key=itemgetter(0))
    (polished,) = search.refine_each([best[1]], math.inf, _FINISH)
    return min(best, search.simulated(polished), key=itemgetter(0))[1].placement


@dataclass(frozen=True)
class _SuccessiveHalving:
    """The steps of `best_placement`, which share one budget and one random generator."""

    task: PlacementTask
    budget: PacedBudget
    rng: np.random.Generator

    def tries(self, number: int) -> float:
        """Returns the moves that each placement gets in this round. A longer search gives more."""
        return float(_FIRST_TRIES * (_DEEPER * max(self.budget.seconds, 1) ** 0.15) ** number)

    def round_robins(self) -> list[ScoredPlacement]:
        """Returns round-robin placements.

        Long chains can gain from visiting each device more than twice, which the policy seldom proposes.
        """
        scale, fewest = scale_of(self.task), min(self.task.fewest_devices, self.task.devices)
        count = math.ceil(_ROUND_ROBINS_PER_SECOND * self.budget.seconds)
        return self._charged(
            self._scored_starts([round_robin(scale, fewest, self.rng) for _ in range(count)])
        )

    def proposed(self, policy: Policy) -> list[ScoredPlacement]:
        end, population = min(self.budget.part_spent + _POLICY_PART, 1), list[ScoredPlacement]()
        while not population or self.budget.part_spent < end:
            population += self._charged(screened(self.task, policy, _PROPOSALS, self.rng))
        return population

    def with_offspring(self, population: list[ScoredPlacement], round_end: float) -> list[ScoredPlacement]:
        """Adds crossovers of the fastest placements, refined for a part of what is left of the round."""
        parents, spent = population[:_PARENTS], self.budget.part_spent
        if len(parents) < 2 or spent >= round_end:
            return population
        count = math.ceil(_CROSSOVERS_PER_SECOND * self.budget.seconds)
        pairs = (self.rng.choice(len(parents), 2, replace=False) for _ in range(count))
        children = [
            crossover(self.task, parents[a].placement, parents[b].placement, self.rng) for a, b in pairs
        ]
        unrefined = sorted(self._charged(self._scored_starts(children)), key=_BY_SECONDS)
        offspring = self.refine_each(unrefined, self.tries(1), spent + _CROSSOVER_PART * (round_end - spent))
        return sorted(population + offspring, key=_BY_SECONDS)

    def refine_each(self, starts: list[ScoredPlacement], tries: float, end: float) -> list[ScoredPlacement]:
        """Refines one after another until the fraction `end` of the budget is spent.

        Returns the refined ones, fastest first.
        """
        task, budget, population = self.task, self.budget, []
        first_loss = min(_FIRST_LOSS * (8 / task.devices) ** 2 * max(budget.seconds, 1) ** 0.3, _MOST_LOSS)
        for one in starts:
            left = tries
            while left >= 1 and budget.part_spent < end:
                loss = first_loss * (_LAST_LOSS / first_loss) ** budget.part_spent
                now = int(min(left, _TRIES_AT_ONCE, 1 + _TRIES_AT_ONCE_PER_SECOND * budget.seconds))
                one = refined(task, one.placement, now, loss, self.rng, FOR_SEARCH)
                budget.spend(one.effort)
                left -= now
            population.append(one)
            if budget.part_spent >= end:
                break
        return sorted(population, key=_BY_SECONDS)

    def simulated(self, one: ScoredPlacement) -> tuple[tuple[bool, float], ScoredPlacement]:
        """Pairs `one` with a sort key from the full simulator, which knows of lanes that share a port."""
        task, split = self.task, split_of(self.task, one.placement)
        chunks = len(split.positions) - 1
        task.seconds(one.placement[None])  # Fills `task.chunks`.
        self.budget.spend(task.effort(_SIMULATION_COST, _SIMULATION_COST * chunks))
        return (not split.fits, split.step_seconds * penalty(task.tables, task.chunks, chunks)), one

    def _scored_starts(self, placements: list[Indices]) -> list[ScoredPlacement]:
        return _scored(self.task, placements, _START_EFFORT * len(placements))

    def _charged(self, population: list[ScoredPlacement]) -> list[ScoredPlacement]:
        self.budget.spend(sum(one.effort for one in population))
        return population


def _scored(task: PlacementTask, placements: Iterable[Indices], making: float) -> list[ScoredPlacement]:
    """Scores the distinct placements, and divides the effort of `making` and scoring between them."""
    distinct = np.array(list({row.tobytes(): row for row in placements}.values()))
    runs = len(distinct) + np.count_nonzero(np.diff(distinct))
    effort = (making + task.effort(len(distinct), int(runs))) / len(distinct)
    return [
        ScoredPlacement(*pair, effort) for pair in zip(task.seconds(distinct).tolist(), distinct, strict=True)
    ]


def _mixed(devices: int, *sources: list[ScoredPlacement]) -> list[ScoredPlacement]:
    """Merges the sources, fastest first.

    For variety, a placement is ranked lower for each faster one with the same source and number of rounds.
    """
    ranked = []
    for source in sources:
        ahead = Counter[int]()
        for one in sorted(source, key=_BY_SECONDS):
            kind = round(np.count_nonzero(np.diff(one.placement)) / devices)
            ranked.append((one.step_seconds * (1 + _HANDICAP * ahead[kind]), one))
            ahead[kind] += 1
    return [one for _, one in sorted(ranked, key=itemgetter(0))]
