"""A quick, optimistic estimate of a candidate, as if the model could be cut anywhere.

The search cuts the candidates with the best forecasts first.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autostage.placement.config.exchange_rules import ExchangeRules
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.chain import Chain, ChunkStats, CutTraffic
from autostage.placement.costs.closed_form import outside_passes, waiting
from autostage.placement.costs.memory import Footprint, demand_of, process_bytes, usable_bytes
from autostage.placement.costs.recomputation.ladder import Rung
from autostage.placement.costs.stage_hardware import StageHardware
from autostage.placement.costs.timing import seconds_of
from autostage.placement.hardware.device import Device
from autostage.placement.hardware.link import Link
from autostage.placement.mapping.device_mapping import DeviceMapping

_NO_CUT = CutTraffic(0.0, 0.0, 0.0)
_NOTICEABLE = 0.05
"""A cut gets slack if its round trip takes at least this part of the time of a stage's passes."""
_MAX_SLACK = 2


class Forecast(NamedTuple):
    """The estimated step time and memory of a candidate that is not cut yet."""

    step_seconds: float
    pressure: float
    """Memory needed over memory free, at its best. Above 1, no cuts are likely to fit."""
    rank_host_bytes: float


class Forecaster:
    """Forecasts the configs that share one chain and one mapping."""

    def __init__(self, chain: Chain, mapping: DeviceMapping, exchanges: Iterable[ExchangeRules] = ()) -> None:
        """`exchanges` are those of the configs that it will forecast."""
        self._chain, self._mapping = chain, mapping
        self._device = max(mapping.devices, key=lambda device: device.flops_per_second)
        sizes = [max(usable_bytes(device), 1) for device in mapping.stage_devices]
        self._mean_bytes, self._most_bytes = sum(sizes) / len(sizes), max(sizes)
        self._stats: dict[int, ChunkStats] = {}
        self._with_groups: dict[object, StageHardware] = {}
        self._speeds: dict[int, float] = {}
        self._hardware = {rules: self._hardware_for(rules) for rules in exchanges}

    @property
    def signature(self) -> Hashable:
        """Equal for mappings that get equal forecasts."""
        return frozenset(self._mapping.devices.items()), *self._hardware.values(), self._slowest_hop

    def slacks(self, config: ParallelConfig) -> list[tuple[int, ...]]:
        """Returns the slacks to try: none, and on slow links enough spare micro-batches to hide them."""
        if config.traits.spare_microbatches or not 1 < config.dims.stages < config.microbatches:
            return [()]
        stats = self._even_stats(config)
        crossing = (stats.exit.output_bytes + stats.exit.gradient_bytes) / max(_compute(stats), 1e-12)
        if crossing < _NOTICEABLE * self._slowest_hop:
            return [()]
        delays = (crossing / route.link.bytes_per_second for route in self._mapping.hops[:-1])
        return [(), tuple(min(math.ceil(delay), _MAX_SLACK) * (delay >= _NOTICEABLE) for delay in delays)]

    def forecast(self, config: ParallelConfig, slack: tuple[int, ...] = ()) -> Forecast:
        stats, traits = self._even_stats(config), config.traits
        held = self._held(config, slack)
        rung, need = self._lowest_rung(config, stats, held)
        indivisible = self._chain.weights.largest_atom / config.shard_ranks
        pressure = max(need.device_bytes / self._mean_bytes, indivisible / self._most_bytes)

        hardware = self._hardware_of(config)
        chunk, stage = seconds_of(self._chain, stats, config, hardware, rung)
        one_pass = chunk.forward + chunk.backward
        round_trip = chunk.output_transfer + chunk.gradient_transfer
        slowest = chunk.output_transfer * hardware.exit_link.bytes_per_second / self._slowest_hop
        waits = waiting(one_pass, round_trip, traits.spare_microbatches + max(slack, default=0))
        pace = max(one_pass + waits, slowest * traits.chunks_per_stage)
        filling = (config.dims.stages - 1) * (one_pass * traits.bubble + round_trip)
        # However a step is arranged, one micro-batch passes through every stage in turn.
        alone = config.dims.stages * (one_pass - chunk.weight_gradients)
        seconds = max((config.microbatches - 1) * pace + one_pass + filling, alone)
        host_bytes = float(need.host_bytes) + process_bytes(self._device)
        return Forecast(float(seconds + outside_passes(chunk, stage)), float(pressure), host_bytes)

    def _lowest_rung(self, config: ParallelConfig, stats: ChunkStats, held: float) -> tuple[Rung, Footprint]:
        """Returns the rung that a typical stage needs, and its memory if it saves all that it must or may."""
        chain, device, rung = self._chain, self._device, float(bool(config.recompute))
        need = demand_of(chain, stats, config, device, rung).footprint(held)
        is_short = need.device_bytes > self._mean_bytes
        if config.recompute is not None or not (is_short or device.is_cpu):
            return rung, need
        need = demand_of(chain, stats, config, device, 1.0).footprint(held)
        if not is_short or config.runs_module:
            return float(is_short), need
        rungs = chain.rungs(config)[1:]
        kept = chain.ladder(config).kept_bytes(np.array(rungs), stats.samples) * stats.part * held
        fitting = np.flatnonzero(need.device_bytes + kept - kept[-1] <= self._mean_bytes)
        return rungs[fitting[0] if len(fitting) else -1], need

    def _hardware_of(self, config: ParallelConfig) -> StageHardware:
        links = self._mapping.subgroup_links(config)
        if (key := (config.exchange, *links)) not in self._with_groups:
            slowest = {name: min(getattr(own, name) for own in links) for name in vars(links[0])}
            self._with_groups[key] = replace(self._hardware[config.exchange], **slowest)
        return self._with_groups[key]

    def _hardware_for(self, rules: ExchangeRules) -> StageHardware:
        stages, hops = self._mapping.dims.stages, [route.link for route in self._mapping.hops]
        hop = _mean(hops[:-1] or hops)
        tensor_link = _mean(self._mapping.group_links)
        per_stage = self._mapping.exchange(rules, self._chain.trainable_bytes / stages).per_stage
        return StageHardware(
            self._device, tensor_link, min(one.route.link for one in per_stage), hop, hop, hops[-1]
        )

    @cached_property
    def _slowest_hop(self) -> float:
        return min(route.link.bytes_per_second for route in self._mapping.hops[:-1] or self._mapping.hops)

    @staticmethod
    def _held(config: ParallelConfig, slack: tuple[int, ...]) -> float:
        """Micro-batches in flight on a typical stage. Good cuts give less to the stages that hold most."""
        if config.traits.forwards_first:
            return config.microbatches
        first = config.dims.stages + sum(slack)
        return max(min(config.microbatches, first * config.traits.typical_in_flight), 1)

    def _whole(self, config: ParallelConfig, device: Device) -> ChunkStats:
        return self._chain.stats_of_one(0, self._chain.atoms, device, config.micro_batch_size)

    def _speed(self, config: ParallelConfig) -> float:
        """Returns the speed of all stages together, in units of the fastest."""
        if config.micro_batch_size not in self._speeds:
            fastest = _compute(self._whole(config, self._device))
            self._speeds[config.micro_batch_size] = sum(
                count * (fastest / (_compute(self._whole(config, device)) or fastest) if fastest else 1)
                for device, count in self._mapping.devices.items()
            )
        return self._speeds[config.micro_batch_size]

    def _even_stats(self, config: ParallelConfig) -> ChunkStats:
        size, stages = config.micro_batch_size, config.dims.stages
        if size not in self._stats:
            whole, speed = self._whole(config, self._device), self._speed(config)
            cut = self._chain.cut(self._chain.cheap_position, size) if stages > 1 else _NO_CUT
            self._stats[size] = replace(
                whole,
                forward_seconds=whole.forward_seconds / speed,
                backward_seconds=whole.backward_seconds / speed,
                update_seconds=whole.update_seconds / speed,
                ops=whole.ops / stages,
                weight_bytes=whole.weight_bytes / stages,
                trainable_bytes=whole.trainable_bytes / stages,
                copy_bytes=whole.copy_bytes / stages,
                only_in_bf16_bytes=whole.only_in_bf16_bytes / stages,
                part=1 / stages,
                exchanges=whole.exchanges / stages,
                exchanged_bytes=whole.exchanged_bytes / stages,
                in_tensor_group=whole.in_tensor_group.times(1 / stages),
                in_context_group=whole.in_context_group.times(1 / stages),
                in_expert_group=whole.in_expert_group.times(1 / stages),
                expert_bytes=whole.expert_bytes / stages,
                expert_trainable_bytes=whole.expert_trainable_bytes / stages,
                expert_only_in_bf16_bytes=whole.expert_only_in_bf16_bytes / stages,
                partial_bytes=whole.partial_bytes / stages,
                # The stages at the ends have one cut each.
                entry=cut if stages > 2 else _NO_CUT,
                exit=cut,
            )
        return self._stats[size]


def slacks_for(chain: Chain, config: ParallelConfig, mapping: DeviceMapping) -> list[tuple[int, ...]]:
    """Returns every slack that a plan may have: none, the forecast's, and one more where that has any."""
    slacks = Forecaster(chain, mapping).slacks(config)
    return slacks + [tuple(spare + bool(spare) for spare in slack) for slack in slacks[1:]]


def usual_slack(chain: Chain, config: ParallelConfig, mapping: DeviceMapping) -> tuple[int, ...]:
    return slacks_for(chain, config, mapping)[:2][-1]


def _mean(links: list[Link]) -> Link:
    """The link that takes their mean time."""
    seconds_per_byte = sum(1 / link.bytes_per_second for link in links)
    return Link(len(links) / seconds_per_byte, sum(link.latency_seconds for link in links) / len(links))


def _compute(stats: ChunkStats) -> float:
    return float(stats.forward_seconds + stats.backward_seconds)
