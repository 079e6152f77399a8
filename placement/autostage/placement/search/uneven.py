"""Data parallelism in which faster devices take more samples, and the batch need not divide evenly."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice, product

from autostage.api.dims import ParallelDims, divisors
from autostage.api.resources.job import JobSpec
from autostage.placement.candidates.candidate import Candidate, Split
from autostage.placement.candidates.preference import Preference
from autostage.placement.config.degrees import pinned_dims
from autostage.placement.config.exchange_rules import RING, ExchangeRules
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.chain import Chain
from autostage.placement.costs.memory import demand_of, usable_bytes
from autostage.placement.hardware.device import Device
from autostage.placement.mapping.device_mapping import DeviceMapping
from autostage.placement.mapping.pools import MachinePool
from autostage.placement.search.budget import Budget
from autostage.placement.search.config_grid import (
    division_of,
    pinned_recompute,
    recompute_pins,
    shards_evenly,
)

_MICROBATCH_CHOICES = 3
_MAX_MICROBATCHES = 4096
_EFFORT = 600


class UnevenSearch:
    """Searches one-stage plans whose replicas take different numbers of samples."""

    def __init__(self, chain: Chain, spec: JobSpec, preference: Preference) -> None:
        self._chain, self._spec, self._preference = chain, spec, preference
        self._batch = spec.training.global_batch_size
        graph = chain.graph
        self._rules = ExchangeRules.of_job(spec)
        self._smallest = graph.min_micro_batch_size
        self._largest = cache(self._largest_that_fits)
        self._ideals: list[tuple[int, float]] = []

    def improvements(
        self, pools: Sequence[MachinePool], best_score: float, budget: Budget
    ) -> Iterator[Split]:
        """Yields ever better splits."""
        if not self._is_allowed():
            return
        fewest, most = (
            max(self._spec.devices.min, 2),
            min(self._spec.max_devices, self._batch // self._smallest),
        )
        choices = [(pool, count) for pool in pools for count in pool.whole_node_counts(fewest, most)]
        ideals = [self._ideal_seconds(pool.first_devices(count)) for pool, count in choices]
        for ideal, (pool, count) in sorted(zip(ideals, choices, strict=True), key=lambda entry: entry[0]):
            config = ParallelConfig(ParallelDims(replicas=count), 1, self._batch, "1f1b", False, None)
            if len(pool.first_devices(count)) == 1 and self._batch % count == 0:
                continue
            self._ideals.append((count, ideal))
            if ideal * self._preference.of_config(config) >= best_score or budget.is_spent:
                continue
            for mapping in pool.mappings_of_one_stage(config.dims):
                for split in self._splits(mapping, count, budget):
                    if (score := self._preference.score(split)) < best_score:
                        best_score = score
                        yield split

    def bound_seconds(self, devices: int) -> float:
        """Returns a lower bound for the splits on at most so many devices that `improvements` considered."""
        return min((ideal for count, ideal in self._ideals if count <= devices), default=math.inf)

    def _is_allowed(self) -> bool:
        graph, pins = self._chain.graph, self._spec.parallelism
        sized = self._spec.training.micro_batch_size or graph.coupling_reason or pins.replicas
        split = pinned_dims(pins).splits_model or pins.schedule not in (None, "1f1b")
        runs_graph = graph.division.rewritten or graph.fused or (pins.expert or 1) > 1 or pins.sequence
        is_plain = not (pins.shards or pins.shard_level or pins.offload or any(recompute_pins(pins)))
        return graph.uneven_replicas and is_plain and not (sized or split or runs_graph)

    def _seconds(self, device: Device, size: int) -> float:
        return max(float(self._chain.seconds(device, size)[-1].sum()), 1e-12)

    def _ideal_seconds(self, devices: Counter[Device]) -> float:
        return 1 / sum(count / self._seconds(device, self._batch) for device, count in devices.items())

    def _splits(self, mapping: DeviceMapping, replicas: int, budget: Budget) -> Iterator[Split]:
        pins, devices = self._spec.parallelism, mapping.rank_devices(0)
        can_shard = not self._chain.graph.whole_weights_reason and self._rules.may_shard
        can_shard = can_shard and shards_evenly(self._chain.graph, replicas)
        counts = [
            m for m in divisors(self._batch) if pins.microbatches in (None, m) and m <= _MAX_MICROBATCHES
        ]
        for sharded, recompute in product((False, True) if can_shard else (False,), (False, True)):
            if pins.sharded not in (None, sharded) or pinned_recompute(pins) not in (None, recompute):
                continue
            budget.spend(_EFFORT * len(set(devices)))
            limits = {device: self._largest(device, replicas, sharded, recompute) for device in set(devices)}
            room = sum(limits[device] for device in devices) * (min(limits.values()) >= self._smallest)
            fitting = (m for m in counts if self._smallest * replicas <= self._batch // m <= room)
            for microbatches in islice(fitting, _MICROBATCH_CHOICES):
                budget.spend(_EFFORT * len(limits) + 5 * replicas)
                sizes = self._replica_sizes(self._batch // microbatches, devices, limits)
                config = self._config(replicas, microbatches, min(sizes), sharded)
                split = Split(
                    Candidate(self._chain, config, mapping), [0, self._chain.atoms], [float(recompute)], sizes
                )
                if len(set(sizes)) > 1 and split.fits:
                    yield split

    def _config(self, replicas: int, microbatches: int, size: int, sharded: bool) -> ParallelConfig:
        recompute, rules = pinned_recompute(self._spec.parallelism), RING if sharded else self._rules
        division = division_of(self._chain.graph, self._spec, size)
        return ParallelConfig(
            ParallelDims(replicas=replicas), microbatches, size, "1f1b", sharded, recompute, rules, division
        )

    def _largest_that_fits(self, device: Device, replicas: int, sharded: bool, recompute: bool) -> int:
        chain, config = self._chain, self._config(replicas, 1, 1, sharded)

        def is_too_large(size: int) -> bool:
            demand = demand_of(
                chain, chain.stats_of_one(0, chain.atoms, device, size), config, device, recompute
            )
            return bool(demand.footprint(1).device_bytes > usable_bytes(device))

        return bisect_left(range(1, self._batch + 1), True, key=is_too_large)

    def _replica_sizes(self, samples: int, devices: list[Device], limits: dict[Device, int]) -> list[int]:
        """Divides `samples` between the replicas, within `limits`, so that the slowest ends soonest."""
        low, typical = self._smallest, max(2 * samples // len(devices), self._smallest + 1)
        first = {device: self._seconds(device, low) for device in limits}
        slope = {d: max((self._seconds(d, typical) - first[d]) / (typical - low), 1e-15) for d in limits}

        def within(seconds: float) -> dict[Device, int]:
            return {d: min(low + int(max(seconds - first[d], 0) / slope[d]), limits[d]) for d in limits}

        early, late = 0.0, 2 * max(first[device] + slope[device] * samples for device in limits)
        counts = Counter(devices)
        for _ in range(60):
            middle = (early + late) / 2
            enough = sum(size * counts[device] for device, size in within(middle).items()) >= samples
            early, late = (early, middle) if enough else (middle, late)
        fewer, more = within(early), within(late)
        missing, sizes = samples - sum(fewer[device] for device in devices), []
        for device in devices:
            extra = min(more[device] - fewer[device], missing)
            sizes.append(fewer[device] + extra)
            missing -= extra
        return sizes
