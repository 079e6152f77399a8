"""The search over parallel configs, device mappings and cuts together.

A *baseline* is a split that a person would make, with equal layers in each stage. No plan is slower,
unless it is simpler and within 2%.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from autostage.api.resources.job import JobSpec
from autostage.placement.candidates.candidate import Split
from autostage.placement.candidates.preference import Preference
from autostage.placement.candidates.problem import Problem
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.mapping.pools import pools_of
from autostage.placement.search import polish
from autostage.placement.search.bounds import LowerBounds
from autostage.placement.search.budget import Budget, Deadline
from autostage.placement.search.cuts import contiguous
from autostage.placement.search.cuts.equal_layers import equal_layers
from autostage.placement.search.exhaustive import ExhaustiveSearch
from autostage.placement.search.ranking import RankedOption, Ranker
from autostage.placement.search.uneven import UnevenSearch
from autostage.placement.search.variants import MANY_CONFIGS, leading_and_variants, variants_of

_FORECAST_ERROR = 1.25
"""The search for an option's cuts is skipped if its forecast exceeds the best step time by this factor."""
_LARGE_FORECAST_ERROR = 1.05
"""The same among many configs, where those that a forecast misjudges have near equals that it does not."""
_VARIANT_GAIN = 1.15
"""Another way to share tokens is tried on degrees whose forecast is within this factor of the best score."""
_VARIANT_EFFORT = 0.25
_EFFORT = 0.5e6
"""The `Budget` for the cuts of a job on 4 devices. It grows with the square root of the devices."""
_EXHAUSTIVE_EFFORT = 1.5e6
_SHORTAGE_EFFORT = 3e6
_FINALISTS = 4
_LEAN_TRIES = 5


class SearchResult(NamedTuple):
    """The splits that a joint search found, the baselines that it tried, and the best of both."""

    configs: Sequence[ParallelConfig]
    """The configs that were searched."""
    best: Split
    found: list[Split]
    baselines: list[Split]
    bound_seconds: Callable[[int], float]
    """A step time that no chain on up to so many devices can beat."""


class JointSearch:
    """Ranks configs and mappings by a forecast, cuts the best, and polishes those with the simulator."""

    def __init__(self, problem: Problem, spec: JobSpec, deadline: Deadline) -> None:
        """The deadline is overrun only to find a first plan."""
        self.problem, self.deadline = problem, deadline
        self.spec, pod_layout = spec, spec.parallelism.pod_layout
        self.preference = Preference(pod_layout)
        self._pools = pools_of(problem.cluster, pod_layout) if problem.cluster.machines else []
        self._ranker = Ranker(problem, self._pools, self.preference)

    def best(
        self, configs: Sequence[ParallelConfig], given_baselines: Sequence[Split] = ()
    ) -> SearchResult | None:
        """Returns None if nothing fits. The best split is no slower than the `given_baselines`."""
        leading, variants = leading_and_variants(configs)
        bounds, is_large = self._bounds_of(leading), len(configs) > MANY_CONFIGS
        effort = _EFFORT * math.sqrt(max((config.dims.devices for config in bounds), default=0) / 4)
        found: list[Split] = []
        baselines = list(given_baselines)
        options = self._cut_the_promising(bounds, effort, is_large, found, baselines)
        if found:
            leader = min(found, key=self.preference.score)
            limit = _VARIANT_GAIN * self.preference.score(leader)
            near = (option.config for option in options if option.score <= limit and option.pressure <= 1)
            variants = variants_of([leader.candidate.config, *near], variants)
        if later := self._bounds_of(variants):
            part = _VARIANT_EFFORT if found else 1
            options += self._cut_the_promising(later, max(effort, _EFFORT) * part, is_large, found, baselines)
        configs, bounds = [*leading, *variants], bounds | later
        found = found or [contiguous.refined(s) for s in self.lean_splits(options) if s.fits][:1]
        found += self._polished(found, baselines, effort)
        best_score = min(map(self.preference.score, found + baselines), default=math.inf)
        uneven = UnevenSearch(self.problem.chains.undivided, self.spec, self.preference)
        found += uneven.improvements(self._pools, best_score, Budget(effort, self.deadline))
        best_score = min(map(self.preference.score, found + baselines), default=math.inf)
        budget = Budget(_EXHAUSTIVE_EFFORT, self.deadline)
        found += ExhaustiveSearch(self.problem, self.preference, budget, best_score).improvements(bounds)
        if (best := self.preference.choose(found, baselines)) is None:
            return None

        def bound_seconds(devices: int) -> float:
            even = (bound for config, bound in bounds.items() if config.dims.devices <= devices)
            return min([uneven.bound_seconds(devices), *even])

        return SearchResult(configs, best, found, baselines, bound_seconds)

    def best_baseline(self, configs: Sequence[ParallelConfig]) -> Split | None:
        """Returns the best split with equal layers in each stage."""
        budget, found, score = (
            Budget(_EFFORT / 3, self.deadline),
            list[Split](),
            self.preference.baseline_score,
        )

        def cut(option: RankedOption) -> float:
            budget.spend(150 * option.config.chunks + option.config.actions)
            splits = (equal_layers(replace(one, slack=())) for one in option.candidates(self.problem))
            if split := next(filter(None, splits), None):
                found.append(split)
            return self.preference.score(split) if split else math.inf

        options = self._ranker.options(self._bounds_of(configs), Budget(_EFFORT, self.deadline), cut)
        budget.effort = _EFFORT / 3
        for option in (option for option in options if option.pressure <= 1 and not option.slack):
            if budget.effort <= 0 or (found and budget.is_spent):
                break
            if not found or option.forecast.step_seconds <= _FORECAST_ERROR * score(found[0]):
                cut(option)
                found[:] = sorted(found, key=score)[:1]
        return min(found, key=score, default=None)

    def every_option(self, configs: Sequence[ParallelConfig]) -> list[RankedOption]:
        """Returns the options whether or not they can fit, to tell a user what is short."""
        most_devices_first = {config: 1 / config.dims.devices for config in configs}
        return self._ranker.options(most_devices_first, Budget(_SHORTAGE_EFFORT, self.deadline), None)

    def lean_splits(self, options: Sequence[RankedOption]) -> Iterator[Split]:
        """Yields the splits that come nearest to fitting in memory."""
        ranked = sorted(options, key=lambda option: option.pressure)
        # A forecast errs alike for similar configs, so the best of other degrees get a turn too.
        firsts = {option.config.dims: option for option in reversed(ranked)}
        varied = sorted(firsts.values(), key=lambda option: option.pressure)
        for option in {id(one): one for one in ranked[:_LEAN_TRIES] + varied[:_LEAN_TRIES]}.values():
            fine = option.pressure <= 1 and option.config.chunks <= 8
            for candidate in option.candidates(self.problem):
                if split := contiguous.leanest(candidate, contiguous.FINE if fine else contiguous.COARSE):
                    yield split

    @cached_property
    def bounds(self) -> LowerBounds:
        return LowerBounds(self.problem)

    def _bounds_of(self, configs: Sequence[ParallelConfig]) -> dict[ParallelConfig, float]:
        return {config: bound for config in configs if (bound := self.bounds.of(config)) < math.inf}

    def _cut_the_promising(
        self,
        bounds: dict[ParallelConfig, float],
        effort: float,
        is_large: bool,
        found: list[Split],
        baselines: list[Split],
    ) -> list[RankedOption]:
        """Ranks the configs' options and returns them. It adds the splits of the best to the two lists."""
        budget, tried = Budget(effort, self.deadline), set[int]()

        def cut(option: RankedOption) -> float:
            tried.add(id(option))
            found.extend(splits := self._cut(option, baselines, budget))
            return min(map(self.preference.score, splits), default=math.inf)

        best_score = min(map(self.preference.score, found), default=math.inf)
        options = self._ranker.options(bounds, Budget(effort, self.deadline), cut, best_score, is_large)
        budget.effort = effort / 2 if is_large else max(budget.effort, effort / 2)
        best_score = min(map(self.preference.score, found), default=math.inf)
        error = _LARGE_FORECAST_ERROR if is_large else _FORECAST_ERROR
        for option in options:
            if budget.effort <= 0 or (found and budget.is_spent) or option.score > best_score * error:
                break
            if option.pressure <= 1 and id(option) not in tried:
                best_score = min(best_score, cut(option))
        return options

    def _cut(self, option: RankedOption, baselines: list[Split], budget: Budget) -> list[Split]:
        """Returns the option's best splits, and adds those with equal layers to `baselines`."""
        splits = []
        for candidate in option.candidates(self.problem):
            if not option.slack and not option.config.traits.splits_backward:
                baselines += filter(None, [equal_layers(candidate)])
            split = contiguous.fastest(candidate)
            budget.spend(contiguous.effort(candidate, recomputes=not split or any(split.recompute)))
            if split:
                splits.append(split)
                # On more nodes there may be memory enough to do without recomputation.
                if option.config.recompute or not any(split.recompute):
                    break
        return splits

    def _polished(self, found: list[Split], baselines: list[Split], effort: float) -> list[Split]:
        score = self.preference.score
        finalists = sorted(found, key=score)[:_FINALISTS]
        if (leader := self.preference.choose(found, baselines)) and all(leader is not s for s in finalists):
            finalists.append(leader)
        polished = []
        for split in finalists:
            budget = Budget(effort / _FINALISTS / 2, self.deadline)
            split = polish.with_best_stage_order(split, score, replace(budget))
            polished.append(polish.with_best_slack(polish.recut(split, score, budget), score, budget))
        for split in sorted(polished, key=score)[:1]:
            polished.append(polish.reordered(split, score, Budget(effort / _FINALISTS, self.deadline)))
        return polished
