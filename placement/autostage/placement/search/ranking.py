"""Maps each config that could win onto nodes, and ranks the results by forecast before any cuts are tried."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from autostage.api.dims import ParallelDims
from autostage.placement.candidates.candidate import Candidate
from autostage.placement.candidates.preference import Preference
from autostage.placement.candidates.problem import Problem
from autostage.placement.config.parallel_config import OpSharing, ParallelConfig
from autostage.placement.mapping.device_mapping import DeviceMapping
from autostage.placement.mapping.pools import MachinePool
from autostage.placement.search.budget import Budget
from autostage.placement.search.forecast import Forecast, Forecaster, usual_slack

_PRUNE_FACTOR = 1.1
"""An option is skipped if its bound is this much worse than the best split so far. A baseline may be that
far off."""
_TRY_OUT_BELOW = 0.97
"""An option is cut at once, to tighten the pruning, if its forecast is below this part of the best score."""
_LAST_TRIES = 12
"""How many more sets of degrees are tried after the budget is spent, while nothing has fitted."""
_FORECAST_EFFORT = 200
_MAPPING_EFFORT = 40


@dataclass(frozen=True, slots=True)
class RankedOption:
    """A config on a mapping, with the forecast by which the search decides whether to cut it."""

    config: ParallelConfig
    pool: MachinePool
    mapping: DeviceMapping
    slack: tuple[int, ...]
    forecast: Forecast
    score: float
    pressure: float
    """Device or host memory needed over memory free. Above 1, no cuts are likely to fit."""

    def candidates(self, problem: Problem) -> Iterator[Candidate]:
        """Yields the tightest packing first, and then ones on more nodes if host memory is short."""
        mappings = []
        for margin in (1, 1.5, 3):
            if self.pool.has_host_memory(needed := margin * self.forecast.rank_host_bytes):
                mappings.append(self.mapping)
            else:
                spread = self.pool.mappings(self.config.dims, needed)
                mappings += [self.mapping] if self.mapping in spread else spread[:2]
        for mapping in dict.fromkeys(mappings or [self.mapping]):
            chain = problem.chains.of(self.config.sharing)
            same = mapping is self.mapping or not self.slack
            slack = self.slack if same else usual_slack(chain, self.config, mapping)
            yield Candidate(chain, self.config, mapping, slack)


class Ranker:
    """Produces the `RankedOption`s of a job, pruning those that cannot win."""

    def __init__(self, problem: Problem, pools: Sequence[MachinePool], preference: Preference) -> None:
        self._problem, self._pools, self._preference = problem, pools, preference

    def options(
        self,
        bounds: Mapping[ParallelConfig, float],
        budget: Budget,
        try_out: Callable[[RankedOption], float] | None,
        incumbent: float = math.inf,
        is_large: bool = False,
    ) -> list[RankedOption]:
        """Returns the options, best first.

        `try_out` gives the score that an option really reaches, against which others are pruned. The budget
        is overrun only for a few tries at a first plan. `incumbent` is the score of a plan already found.
        A large search tries larger micro-batches only for as long as they pay.
        """
        grids: dict[tuple[ParallelDims, OpSharing], list[tuple[float, ParallelConfig]]] = {}
        for config, bound in bounds.items():
            grids.setdefault((config.dims, config.sharing), []).append(
                (bound * self._preference.of_config(config), config)
            )
        waiting = sorted(grids.values(), key=lambda grid: min(bound for bound, _ in grid), reverse=True)
        options, last_tries = list[RankedOption](), _LAST_TRIES
        while waiting and last_tries:
            if options and budget.is_spent:
                if incumbent < math.inf:
                    break
                # Nothing has fitted so far, and what divides the model most needs the least memory.
                waiting.sort(key=lambda grid: (grid[0][1].dims.devices, -grid[0][1].dims.replicas))
            promising = [config for bound, config in waiting.pop() if bound <= _PRUNE_FACTOR * incumbent]
            if not promising:
                break
            new = list(self._of_dims(promising, _PRUNE_FACTOR * incumbent, budget, is_large))
            last_tries -= bool(new) and budget.is_spent
            options += new
            best = min(
                (option for option in new if option.pressure <= 1),
                key=lambda option: option.score,
                default=None,
            )
            if try_out and best and best.score < _TRY_OUT_BELOW * incumbent:
                incumbent = min(incumbent, try_out(best))
        return sorted(options, key=lambda option: (option.score, option.config.actions))

    def _of_dims(
        self, configs: list[ParallelConfig], limit: float, budget: Budget, is_large: bool
    ) -> Iterator[RankedOption]:
        """Yields the options of configs that have the same degrees, and so the same mappings."""
        dims, seen = configs[0].dims, set[object]()
        factors = [self._preference.of_config(config) for config in configs]
        exchanges = dict.fromkeys(config.exchange for config in configs)
        for pool in self._pools:
            if pool.devices < dims.devices:
                continue
            ideals = self._ideal_seconds(configs, pool)
            promising = [
                (config, factor)
                for config, factor in zip(configs, factors, strict=True)
                if ideals[config] * factor <= limit
            ]
            if not promising or pool.is_redundant(dims):
                continue
            for mapping in pool.mappings(dims):
                budget.spend(_MAPPING_EFFORT * (10 + sum(map(len, mapping.stage_machines))))
                forecaster = Forecaster(self._problem.chains.of(configs[0].sharing), mapping, exchanges)
                of_mapping, host_bytes = self._preference.of_mapping(mapping), pool.rank_host_bytes(dims)
                if (signature := (forecaster.signature, of_mapping, host_bytes)) in seen:
                    continue
                seen.add(signature)
                # The first stage holds the most activations and the last the head, so try both ways.
                backwards = mapping.in_order(range(dims.stages)[::-1]) if len(mapping.devices) > 1 else None
                fastest: dict[Hashable, float] = {}
                for config, factor in promising:
                    kind = (config.schedule, config.sharded, config.shards, config.shard_level)
                    if (before := fastest.get(kind, math.inf)) == 0:
                        continue
                    for slack in forecaster.slacks(config):
                        budget.spend(_FORECAST_EFFORT)
                        forecast = forecaster.forecast(config, slack)
                        if is_large and not slack:  # The sizes come in rising order.
                            pays = forecast.pressure <= 1 and forecast.step_seconds < before
                            fastest[kind] = forecast.step_seconds * pays
                        pressure = max(forecast.pressure, forecast.rank_host_bytes / host_bytes)
                        score = forecast.step_seconds * factor * of_mapping
                        yield RankedOption(config, pool, mapping, slack, forecast, score, pressure)
                        if backwards:
                            yield RankedOption(
                                config, pool, backwards, slack[::-1], forecast, score, pressure
                            )

    def _ideal_seconds(self, configs: list[ParallelConfig], pool: MachinePool) -> dict[ParallelConfig, float]:
        """Returns each config's step time with no traffic and no waiting."""
        dims = configs[0].dims
        chain, devices = self._problem.chains.of(configs[0].sharing), pool.first_devices(dims.devices)
        seconds = {}
        for size in {config.micro_batch_size for config in configs}:
            wholes = (
                (chain.stats_of_one(0, chain.atoms, device, size), count) for device, count in devices.items()
            )
            speed = sum(
                count / max(one.forward_seconds + one.backward_seconds, 1e-12) for one, count in wholes
            )
            seconds[size] = dims.devices_per_stage / speed
        return {config: config.microbatches * seconds[config.micro_batch_size] for config in configs}
