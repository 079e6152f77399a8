"""For a small enough job, tries every mapping and cut that the lower bounds do not rule out."""

import math
from collections.abc import Iterator

from autostage.api.dims import ParallelDims
from autostage.placement.candidates.candidate import Candidate, Split
from autostage.placement.candidates.preference import Preference
from autostage.placement.candidates.problem import Problem
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.mapping.device_mapping import DeviceMapping
from autostage.placement.mapping.every_mapping import every_mapping
from autostage.placement.search.budget import Budget
from autostage.placement.search.cuts.every_cut import promising_cuts
from autostage.placement.search.forecast import slacks_for

_MAX_CUTS = 2000
_TABLE_EFFORT = 250
_CHUNK_EFFORT = 100


class ExhaustiveSearch:
    """Branch and bound over configs, mappings and cuts."""

    def __init__(self, problem: Problem, preference: Preference, budget: Budget, best_score: float) -> None:
        self._problem, self._preference, self._budget = problem, preference, budget
        self._best_score = best_score
        self._mappings: dict[ParallelDims, list[DeviceMapping] | None] = {}

    def improvements(self, bounds: dict[ParallelConfig, float]) -> Iterator[Split]:
        """Yields ever better splits, and raises the bound of each config that it searches to the end."""
        best_case = {config: bound * self._preference.of_config(config) for config, bound in bounds.items()}
        configs = sorted(
            (config for config in best_case if best_case[config] < self._best_score),
            key=best_case.__getitem__,
        )
        if not all(map(self._is_small, configs)):
            return
        for config in configs:
            if best_case[config] >= self._best_score:
                return
            proven = math.inf
            for candidate in self._candidates(config):
                factor = self._preference.of_config(config) * self._preference.of_mapping(candidate.mapping)
                self._budget.spend(_TABLE_EFFORT * config.chunks)
                for positions in promising_cuts(candidate, lambda f=factor: self._best_score / f):  # type: ignore[misc]
                    if self._budget.is_spent:
                        return
                    self._budget.spend(_CHUNK_EFFORT * config.chunks)
                    if split := candidate.fitted(positions):
                        self._budget.spend(split.effort)
                        proven = min(proven, split.step_seconds)
                        if (score := self._preference.score(split)) < self._best_score:
                            self._best_score = score
                            yield split
                if self._budget.is_spent:
                    return
                if config.chunks > 1:
                    proven = min(proven, self._best_score / factor)
            bounds[config] = max(bounds[config], proven)

    def _candidates(self, config: ParallelConfig) -> Iterator[Candidate]:
        chain = self._problem.chains.of(config.sharing)
        for mapping in self._mappings[config.dims] or ():
            yield from (
                Candidate(chain, config, mapping, slack) for slack in slacks_for(chain, config, mapping)
            )

    def _is_small(self, config: ParallelConfig) -> bool:
        if math.comb(self._problem.chains.of(config.sharing).atoms - 1, config.chunks - 1) > _MAX_CUTS:
            return False
        if config.dims not in self._mappings:
            self._mappings[config.dims] = every_mapping(
                self._problem.cluster, config.dims, self._preference.pod_layout
            )
        return self._mappings[config.dims] is not None
