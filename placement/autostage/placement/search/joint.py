"""The search over shapes, devices and cuts together."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from autostage.api.resources.job import JobSpec
from autostage.placement.search import polish
from autostage.placement.search.bounds import Bounds
from autostage.placement.search.budget import Budget, Deadline
from autostage.placement.search.candidate import Split
from autostage.placement.search.cuts import contiguous
from autostage.placement.search.cuts.equal_layers import equal_layers
from autostage.placement.search.exhaustive import Exhaustive
from autostage.placement.search.leads import Lead, Scout
from autostage.placement.search.preference import Preference
from autostage.placement.search.problem import Problem
from autostage.placement.search.shapes import Shape
from autostage.placement.search.uneven import UnevenSearch
from autostage.placement.seating.pools import pools_of
from autostage.placement.simulation.schedules import TRAITS

_FORECAST_ERROR = 1.25
_EFFORT = 0.5e6
"""For the cuts of a job on 4 devices. It grows with the square root of the devices."""
_EXHAUSTIVE_EFFORT = 1.5e6
_SHORTAGE_EFFORT = 3e6
_FINALISTS = 4
_LEAN_TRIES = 5


class Findings(NamedTuple):
    best: Split
    found: list[Split]
    by_hand: list[Split]
    bound_seconds: Callable[[int], float]
    """A step time that no chain on up to so many devices can beat."""


class Search:
    def __init__(self, problem: Problem, spec: JobSpec, deadline: Deadline) -> None:
        """The deadline is overrun only to find a first plan."""
        self.problem, self.deadline = problem, deadline
        self._spec, pod_layout = spec, spec.parallelism.pod_layout
        self.preference = Preference(pod_layout)
        self._pools = pools_of(problem.cluster, pod_layout) if problem.cluster.machines else []
        self._scout = Scout(problem, self._pools, self.preference)

    def best(self, shapes: Sequence[Shape], rivals: Sequence[Split] = ()) -> Findings | None:
        """It is no slower than the `rivals`."""
        bounds = self._bounds_of(shapes)
        effort = _EFFORT * math.sqrt(max((shape.devices for shape in bounds), default=0) / 4)
        found: list[Split] = []
        by_hand = list(rivals)
        budget, tried = Budget(effort, self.deadline), set[int]()

        def cut(lead: Lead) -> float:
            tried.add(id(lead))
            splits = self._cut(lead, by_hand, budget)
            found.extend(splits)
            return min(map(self.preference.score, splits), default=math.inf)

        leads = self._scout.leads(bounds, Budget(effort, self.deadline), cut)
        budget.effort = max(budget.effort, effort / 2)
        best_score = min(map(self.preference.score, found), default=math.inf)
        for lead in leads:
            if budget.effort <= 0 or (found and budget.is_spent) or lead.score > best_score * _FORECAST_ERROR:
                break
            if lead.pressure <= 1 and id(lead) not in tried:
                best_score = min(best_score, cut(lead))
        found = found or [contiguous.refined(s) for s in self.lean_splits(leads) if s.fits][:1]
        found += self._polished(found, by_hand, effort)
        best_score = min(map(self.preference.score, found + by_hand), default=math.inf)
        uneven = UnevenSearch(self.problem.chains[1], self._spec, self.preference)
        found += uneven.improvements(self._pools, best_score, Budget(effort, self.deadline))
        best_score = min(map(self.preference.score, found + by_hand), default=math.inf)
        budget = Budget(_EXHAUSTIVE_EFFORT, self.deadline)
        found += Exhaustive(self.problem, self.preference, budget, best_score).improvements(bounds)
        if (best := self.preference.choose(found, by_hand)) is None:
            return None

        def bound_seconds(devices: int) -> float:
            even = (bound for shape, bound in bounds.items() if shape.devices <= devices)
            return min([uneven.bound_seconds(devices), *even])

        return Findings(best, found, by_hand, bound_seconds)

    def best_by_hand(self, shapes: Sequence[Shape]) -> Split | None:
        """With equal layers in each stage."""
        budget, found, score = (
            Budget(_EFFORT / 3, self.deadline),
            list[Split](),
            self.preference.rival_score,
        )

        def cut(lead: Lead) -> float:
            budget.spend(150 * lead.shape.chunks + lead.shape.actions)
            splits = (equal_layers(replace(one, slack=())) for one in lead.candidates(self.problem))
            if split := next(filter(None, splits), None):
                found.append(split)
            return self.preference.score(split) if split else math.inf

        leads = self._scout.leads(self._bounds_of(shapes), Budget(_EFFORT, self.deadline), cut)
        budget.effort = _EFFORT / 3
        for lead in (lead for lead in leads if lead.pressure <= 1 and not lead.slack):
            if budget.effort <= 0 or (found and budget.is_spent):
                break
            if not found or lead.forecast.step_seconds <= _FORECAST_ERROR * score(found[0]):
                cut(lead)
                found[:] = sorted(found, key=score)[:1]
        return min(found, key=score, default=None)

    def every_lead(self, shapes: Sequence[Shape]) -> list[Lead]:
        """Those that cannot fit too, to tell a user what is short."""
        most_devices_first = {shape: 1 / shape.devices for shape in shapes}
        return self._scout.leads(most_devices_first, Budget(_SHORTAGE_EFFORT, self.deadline), None)

    def lean_splits(self, leads: Sequence[Lead]) -> Iterator[Split]:
        """The splits that come nearest to fitting."""
        ranked = sorted(leads, key=lambda lead: lead.pressure)
        # A forecast errs alike for like shapes, so the best of other degrees get a turn too.
        firsts = {lead.shape[:3]: lead for lead in reversed(ranked)}
        varied = sorted(firsts.values(), key=lambda lead: lead.pressure)
        for lead in {id(one): one for one in ranked[:_LEAN_TRIES] + varied[:_LEAN_TRIES]}.values():
            fine = lead.pressure <= 1 and lead.shape.chunks <= 8
            for candidate in lead.candidates(self.problem):
                if split := contiguous.leanest(candidate, contiguous.FINE if fine else contiguous.COARSE):
                    yield split

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds(self.problem)

    def _bounds_of(self, shapes: Sequence[Shape]) -> dict[Shape, float]:
        return {shape: bound for shape in shapes if (bound := self.bounds.of(shape)) < math.inf}

    def _cut(self, lead: Lead, by_hand: list[Split], budget: Budget) -> list[Split]:
        """Its best cuts. What a person would make of it is added to `by_hand`."""
        splits = []
        for candidate in lead.candidates(self.problem):
            budget.spend(contiguous.effort(candidate))
            if not lead.slack and not TRAITS[lead.shape.schedule].splits_backward:
                by_hand += filter(None, [equal_layers(candidate)])
            if split := contiguous.fastest(candidate):
                splits.append(split)
                # On more nodes there may be memory enough to do without recomputation.
                if lead.shape.recompute or not any(split.recompute):
                    break
        return splits

    def _polished(self, found: list[Split], by_hand: list[Split], effort: float) -> list[Split]:
        score = self.preference.score
        finalists = sorted(found, key=score)[:_FINALISTS]
        if (leader := self.preference.choose(found, by_hand)) and all(leader is not s for s in finalists):
            finalists.append(leader)
        polished = []
        for split in finalists:
            budget = Budget(effort / _FINALISTS / 2, self.deadline)
            split = polish.reseated(split, score, replace(budget))
            polished.append(polish.with_best_slack(polish.recut(split, score, budget), score, budget))
        for split in sorted(polished, key=score)[:1]:
            polished.append(polish.reordered(split, score, Budget(effort / _FINALISTS, self.deadline)))
        return polished
