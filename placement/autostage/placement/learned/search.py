"""The policy's proposals and plain laps, of which ever fewer are refined ever longer, and spliced."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter, itemgetter

import numpy as np

from autostage.placement.branched.groups import Indices
from autostage.placement.branched.list_schedule import faults
from autostage.placement.branched.refine import KEEN, Refinement, refined
from autostage.placement.branched.split import split_of
from autostage.placement.branched.task import Task
from autostage.placement.learned.drafts import laps, spliced
from autostage.placement.learned.features import features_of, scale_of
from autostage.placement.learned.policy import Policy
from autostage.placement.search.budget import Allowance

_PROPOSING = 0.06
"""The part of the search that goes to the policy."""
_PROPOSALS, _LAPS_A_SECOND, _SPLICES_A_SECOND = 128, 128, 48
_DRAFTING = 60
"""The effort of making laps or a splice."""
_HANDICAP = 0.02
_HEATS, _HEATS_BEFORE_SPLICING, _PARENTS = 4, 2, 12
_SPLICING = 0.4
"""The part of a heat that goes to splices."""
_FINALISTS, _FINISH = 4, 0.99
"""How many go to the simulator in a search of a second, and the part after which only its verdict is left."""
_SIMULATED = 100
"""What ordering and simulating a placement takes, in plays of its step."""
_FIRST_TRIES, _DEEPER = 400, 3
_TRIES_AT_ONCE, _TRIES_AT_ONCE_A_SECOND = 2000, 20_000
"""The second keeps a very short search from overrunning."""
_FIRST_LOSS, _MOST_LOSS, _LAST_LOSS = 0.003, 0.008, 0.0004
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
    sampling = coarse(task).groups.count * (250 + 0.3 * count * task.devices)
    return _judged(task, proposals(task, policy, count, rng), sampling)


def best_placement(
    task: Task, policy: Policy, starts: Sequence[Indices], allowance: Allowance, seed: int = 0
) -> Indices:
    """In the simulator, no slower than any of the `starts`."""
    race = _Race(task, allowance, np.random.default_rng(seed))
    given = _judged(task, starts, 0) if starts else []
    field = _mixed(task.devices, given, race.lapped(), race.proposed(policy))
    opening = allowance.part_spent
    for heat in range(_HEATS):
        end = opening + (_FINISH - opening) * (heat + 1) / (_HEATS + 1)
        if heat >= _HEATS_BEFORE_SPLICING:
            field = race.with_offspring(field, end)
        field = race.heat(field, race.tries(heat), end)
    finalists = race.with_offspring(field, _FINISH)[: math.ceil(_FINALISTS * math.sqrt(allowance.seconds))]
    leader = min(map(race.verdict, finalists + given), key=itemgetter(0))
    (polished,) = race.heat([leader[1]], math.inf, _FINISH)
    return min(leader, race.verdict(polished), key=itemgetter(0))[1].placement


@dataclass(frozen=True)
class _Race:
    task: Task
    allowance: Allowance
    rng: np.random.Generator

    def tries(self, heat: int) -> float:
        """A longer search goes both wider and deeper."""
        return float(_FIRST_TRIES * (_DEEPER * max(self.allowance.seconds, 1) ** 0.15) ** heat)

    def lapped(self) -> list[Refinement]:
        """The policy seldom goes round the devices more than twice, which a long chain can repay."""
        scale, fewest = scale_of(self.task), min(self.task.fewest_devices, self.task.devices)
        count = math.ceil(_LAPS_A_SECOND * self.allowance.seconds)
        return self._paid(self._drafted([laps(scale, fewest, self.rng) for _ in range(count)]))

    def proposed(self, policy: Policy) -> list[Refinement]:
        end, field = min(self.allowance.part_spent + _PROPOSING, 1), list[Refinement]()
        while not field or self.allowance.part_spent < end:
            field += self._paid(screened(self.task, policy, _PROPOSALS, self.rng))
        return field

    def with_offspring(self, field: list[Refinement], heat_end: float) -> list[Refinement]:
        """Adds splices of the fastest, refined for a part of what is left of the heat."""
        parents, spent = field[:_PARENTS], self.allowance.part_spent
        if len(parents) < 2 or spent >= heat_end:
            return field
        count = math.ceil(_SPLICES_A_SECOND * self.allowance.seconds)
        pairs = (self.rng.choice(len(parents), 2, replace=False) for _ in range(count))
        splices = [spliced(self.task, parents[a].placement, parents[b].placement, self.rng) for a, b in pairs]
        drafts = sorted(self._paid(self._drafted(splices)), key=_BY_SECONDS)
        offspring = self.heat(drafts, self.tries(1), spent + _SPLICING * (heat_end - spent))
        return sorted(field + offspring, key=_BY_SECONDS)

    def heat(self, entrants: list[Refinement], tries: float, end: float) -> list[Refinement]:
        """Refines one after another until `end` of the allowance is spent. Returns those, fastest first."""
        task, allowance, field = self.task, self.allowance, []
        first_loss = min(_FIRST_LOSS * (8 / task.devices) ** 2 * max(allowance.seconds, 1) ** 0.3, _MOST_LOSS)
        for entrant in entrants:
            left = tries
            while left >= 1 and allowance.part_spent < end:
                loss = first_loss * (_LAST_LOSS / first_loss) ** allowance.part_spent
                now = int(min(left, _TRIES_AT_ONCE, 1 + _TRIES_AT_ONCE_A_SECOND * allowance.seconds))
                entrant = refined(task, entrant.placement, now, loss, self.rng, KEEN)
                allowance.spend(entrant.effort)
                left -= now
            field.append(entrant)
            if allowance.part_spent >= end:
                break
        return sorted(field, key=_BY_SECONDS)

    def verdict(self, one: Refinement) -> tuple[tuple[bool, float], Refinement]:
        """The simulator's, with the lowest best. Unlike the search, it knows of lanes that share a port."""
        task, split = self.task, split_of(self.task, one.placement)
        chunks = len(split.positions) - 1
        task.seconds(one.placement[None])  # Fills `task.chunks`.
        self.allowance.spend(task.effort(_SIMULATED, _SIMULATED * chunks))
        return (not split.fits, split.step_seconds * faults(task.tables, task.chunks, chunks)), one

    def _drafted(self, placements: list[Indices]) -> list[Refinement]:
        return _judged(self.task, placements, _DRAFTING * len(placements))

    def _paid(self, field: list[Refinement]) -> list[Refinement]:
        self.allowance.spend(sum(one.effort for one in field))
        return field


def _judged(task: Task, placements: Iterable[Indices], making: float) -> list[Refinement]:
    """The distinct ones, each with its part of the effort of `making` and judging them."""
    distinct = np.array(list({row.tobytes(): row for row in placements}.values()))
    runs = len(distinct) + np.count_nonzero(np.diff(distinct))
    effort = (making + task.effort(len(distinct), int(runs))) / len(distinct)
    return [Refinement(*pair, effort) for pair in zip(task.seconds(distinct).tolist(), distinct, strict=True)]


def _mixed(devices: int, *sources: list[Refinement]) -> list[Refinement]:
    """Fastest first, but with a handicap for each faster one of the same source and number of laps."""
    ranked = []
    for source in sources:
        ahead = Counter[int]()
        for one in sorted(source, key=_BY_SECONDS):
            kind = round(np.count_nonzero(np.diff(one.placement)) / devices)
            ranked.append((one.step_seconds * (1 + _HANDICAP * ahead[kind]), one))
            ahead[kind] += 1
    return [one for _, one in sorted(ranked, key=itemgetter(0))]
