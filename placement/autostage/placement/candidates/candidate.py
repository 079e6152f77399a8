"""`Candidate`, a parallel config on chosen devices, and `Split`, a candidate with its cuts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from operator import add
from typing import NamedTuple

import numpy as np

from autostage.api.documents.plan import Source
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.chain import Chain, ChunkStats, CutTraffic
from autostage.placement.costs.memory import Footprint, demand_of, process_bytes, usable_bytes
from autostage.placement.costs.ranges import Amount
from autostage.placement.costs.recomputation.ladder import Rung
from autostage.placement.costs.stage_hardware import StageHardware
from autostage.placement.costs.timing import seconds_of
from autostage.placement.gradients.choice import ExchangeChoice
from autostage.placement.hardware.device import Device
from autostage.placement.hardware.link import Link
from autostage.placement.hardware.network import CostedMachine
from autostage.placement.mapping.device_mapping import DeviceMapping
from autostage.placement.schedules.pass_order import PassOrder
from autostage.placement.schedules.table import chunk_stages, order
from autostage.placement.simulation.simulator import ChunkSeconds, Contention, StageSeconds, simulate


class ChunkCost(NamedTuple):
    """The time and memory of one chunk."""

    passes: ChunkSeconds
    step: StageSeconds
    footprint: Footprint


def _worst(costs: Iterable[ChunkCost]) -> ChunkCost:
    """Returns the worst of each figure, since replicas wait for each other."""
    passes, steps, footprints = zip(*costs, strict=True)
    slowest = max(passes, key=lambda one: one.forward + one.backward)
    step, footprint = (map(max, zip(*column, strict=True)) for column in (steps, footprints))
    return ChunkCost(slowest, StageSeconds(*step), Footprint(*footprint))


@dataclass(frozen=True)
class Candidate:
    """A parallel config on a device mapping, before the model is cut. It can cost any chunk."""

    chain: Chain
    config: ParallelConfig
    mapping: DeviceMapping
    slack: tuple[int, ...] = ()
    """For each cut, how many more micro-batches the stages before it run ahead."""
    links: Mapping[str, Link] = field(default_factory=dict)
    """Links that replace those of every `StageHardware`, by field name, to show what a link costs."""
    given_order: PassOrder | None = None
    """An order of passes that replaces the schedule's, and with it says which stage has each chunk."""
    _costs: dict[tuple[int, int, int, Rung], ChunkCost] = field(default_factory=dict, init=False)
    _rung_bytes: dict[tuple[int, int, int], Amount] = field(default_factory=dict, init=False)

    @cached_property
    def stage_of(self) -> list[int]:
        if self.given_order:
            return list(self.given_order.stage_of)
        return chunk_stages(self.config.schedule, self.config.dims.stages)

    @cached_property
    def order(self) -> PassOrder:
        return self.given_order or order(
            self.config.schedule, self.config.dims.stages, self.config.microbatches, self.slack
        )

    @property
    def gradient_bytes(self) -> float:
        """The size of one rank's gradients, if the stages were even."""
        return self.chain.trainable_bytes / self.config.dims.stages

    @cached_property
    def exchange(self) -> ExchangeChoice:
        return self.mapping.exchange(self.config.exchange, self.gradient_bytes)

    @cached_property
    def stage_hardware(self) -> list[StageHardware]:
        """Each stage's device and links. Tied weights are taken to join the first stage to the last."""
        hops = [route.link for route in self.mapping.hops]
        replicas = [one.route.link for one in self.exchange.per_stage]
        groups, subgroups = self.mapping.group_links, self.mapping.subgroup_links(self.config)
        stage_hardware = [
            StageHardware(
                device,
                groups[stage],
                replicas[stage],
                hops[stage - 1],
                hops[stage],
                hops[-1],
                **vars(subgroups[stage]),
            )
            for stage, device in enumerate(self.mapping.stage_devices)
        ]
        if self.links:
            return [replace(one, **self.links) for one in stage_hardware]  # type: ignore[arg-type]
        return stage_hardware

    @cached_property
    def contention(self) -> Contention:
        mapping = self.mapping
        return Contention(
            [*(mapping.hops[stage].ports for stage in self.stage_of[:-1]), {}],
            [{}, *(mapping.hops_back[stage].ports for stage in self.stage_of[1:])],
            [one.route.ports for one in self.exchange.per_stage],
        )

    def cost(self, chunk: int, start: int, stop: int, rung: Rung) -> ChunkCost:
        key = (chunk, start, stop, rung)
        if key not in self._costs:
            hardware, config = self.stage_hardware[self.stage_of[chunk]], self.config
            stats = self.chain.stats_of_one(start, stop, hardware.device, config.micro_batch_size)
            self._costs[key] = self.cost_at(hardware, stats, rung, chunk)
        return self._costs[key]

    def cost_at(self, hardware: StageHardware, stats: ChunkStats, rung: Rung, chunk: int) -> ChunkCost:
        footprint = Footprint(*map(float, self._footprint(hardware.device, stats, rung, chunk)))
        return ChunkCost(*seconds_of(self.chain, stats, self.config, hardware, rung), footprint)

    def fitted(self, positions: Sequence[int]) -> "Split | None":
        """Returns the split at these cuts, recomputing only as much as memory calls for.

        Returns None if it cannot fit.
        """
        pinned, stages = self.config.recompute, self.config.dims.stages
        split = Split(self, list(positions), [float(bool(pinned))] * stages)
        if split.fits or pinned is not None:
            return split if split.fits else None
        lowest = [0.0] * stages
        for stage in (stage for stage, fits in enumerate(split.fits_devices) if not fits):
            if (rung := self._lowest_rung(stage, split.positions)) is None:
                return None
            lowest[stage] = rung
        split = replace(split, recompute=lowest)
        return split if split.fits else self._within_host_memory(split)

    def _lowest_rung(self, stage: int, positions: Sequence[int]) -> Rung | None:
        device, rungs = self.stage_hardware[stage].device, self.chain.rungs(self.config)
        needed = 0.0
        for chunk in (chunk for chunk, at in enumerate(self.stage_of) if at == stage):
            if (key := (chunk, positions[chunk], positions[chunk + 1])) not in self._rung_bytes:
                stats = self.chain.stats_of_one(*key[1:], device, self.config.micro_batch_size)
                self._rung_bytes[key] = self._footprint(device, stats, np.array(rungs), chunk).device_bytes
            needed = needed + self._rung_bytes[key]
        return next((rungs[at] for at in np.flatnonzero(needed <= usable_bytes(device))), None)

    def _within_host_memory(self, least: "Split") -> "Split | None":
        """The stages on a node share its memory. So all climb until they fit, and then each steps back."""
        if not any(hardware.device.is_cpu for hardware in self.stage_hardware):
            return None
        rungs = self.chain.rungs(self.config)
        if not replace(least, recompute=[rungs[-1]] * len(least.recompute)).fits:
            return None
        raised = (replace(least, recompute=[max(own, rung) for own in least.recompute]) for rung in rungs)
        split = next(one for one in raised if one.fits)
        for stage in reversed(range(len(least.recompute))):
            for rung in reversed(rungs[: rungs.index(split.recompute[stage])]):
                lower = replace(
                    split, recompute=[*split.recompute[:stage], rung, *split.recompute[stage + 1 :]]
                )
                if not lower.fits:
                    break
                split = lower
        return split

    def _footprint(self, device: Device, stats: ChunkStats, rung: Amount, chunk: int) -> Footprint:
        demand = demand_of(self.chain, stats, self.config, device, rung)
        return demand.footprint(self.order.in_flight[chunk], self.order.early[chunk])


@dataclass(frozen=True)
class Split:
    """A candidate with its cuts: all the choices of a plan, with its simulated step time and its memory."""

    candidate: Candidate
    positions: list[int]
    """Where each chunk starts in the chain, and where the last one stops."""
    recompute: Sequence[Rung]
    """Each stage's rung on the chain's `Ladder`. It is 0 if the stage recomputes nothing."""
    replica_sizes: Sequence[int] = ()
    """Each replica's micro-batch size, if they differ. There is then one stage, and the config has the
    smallest size."""

    @cached_property
    def _replica_costs(self) -> dict[tuple[Device, int], ChunkCost]:
        """The cost of the whole model for each distinct device and size, if there are `replica_sizes`."""
        candidate, chain, costs = self.candidate, self.candidate.chain, {}
        replicas = zip(candidate.mapping.rank_devices(0), self.replica_sizes, strict=True)
        for device, size in dict.fromkeys(replicas):
            hardware = replace(candidate.stage_hardware[0], device=device)
            stats = chain.stats_of_one(0, chain.atoms, device, size)
            costs[device, size] = candidate.cost_at(hardware, stats, self.recompute[0], chunk=0)
        return costs

    @cached_property
    def _costs(self) -> list[ChunkCost]:
        if self.replica_sizes:
            return [_worst(self._replica_costs.values())]
        ranges = zip(self.candidate.stage_of, pairwise(self.positions), strict=True)
        return [
            self.candidate.cost(chunk, start, stop, self.recompute[stage])
            for chunk, (stage, (start, stop)) in enumerate(ranges)
        ]

    @cached_property
    def sources(self) -> list[list[Source]]:
        """The chunks that each chunk reads from. Empty for a chain; see `BranchedSplit`."""
        return []

    @cached_property
    def chunk_stats(self) -> list[ChunkStats]:
        """Each chunk's times, weights and traffic, on its own device."""
        candidate = self.candidate
        return [
            candidate.chain.stats_of_one(
                start, stop, candidate.stage_hardware[stage].device, candidate.config.micro_batch_size
            )
            for stage, (start, stop) in zip(candidate.stage_of, pairwise(self.positions), strict=True)
        ]

    @cached_property
    def edges(self) -> dict[tuple[int, int], CutTraffic]:
        """The traffic from each chunk to each chunk that reads its outputs."""
        return {(chunk, chunk + 1): stats.exit for chunk, stats in enumerate(self.chunk_stats[:-1])}

    @cached_property
    def local_edges(self) -> dict[tuple[int, int], CutTraffic]:
        """The values that pass between two chunks of one stage, and so are not sent."""
        return {}

    def on_links(self, **links: Link) -> "Split":
        """Returns the same split with some links replaced; see `Candidate.links`."""
        return replace(self, candidate=replace(self.candidate, links=links))

    @cached_property
    def footprints(self) -> list[Footprint]:
        """The memory of one rank of each stage, with its process included in `host_bytes`."""
        totals = [
            Footprint(0.0, process_bytes(hardware.device)) for hardware in self.candidate.stage_hardware
        ]
        for stage, cost in zip(self.candidate.stage_of, self._costs, strict=True):
            totals[stage] = Footprint(*(a + b for a, b in zip(totals[stage], cost.footprint, strict=True)))
        return totals

    @cached_property
    def host_bytes(self) -> dict[CostedMachine, float]:
        """The host memory that the ranks on each node need together."""
        needed: dict[CostedMachine, float] = defaultdict(float)
        for stage, footprint in zip(self.candidate.mapping.stage_machines, self.footprints, strict=True):
            for machine, ranks in stage:
                needed[machine] += ranks * footprint.host_bytes
        return needed

    @cached_property
    def fits_devices(self) -> list[bool]:
        """For each stage, whether it fits the memory of its devices."""
        if self.replica_sizes:
            costs = self._replica_costs.items()
            return [all(cost.footprint.device_bytes <= usable_bytes(device) for (device, _), cost in costs)]
        pairs = zip(self.footprints, self.candidate.stage_hardware, strict=True)
        return [footprint.device_bytes <= usable_bytes(hardware.device) for footprint, hardware in pairs]

    @cached_property
    def fits(self) -> bool:
        free = self.candidate.mapping.host_bytes
        return all(self.fits_devices) and all(need <= free(node) for node, need in self.host_bytes.items())

    @cached_property
    def seconds(self) -> tuple[list[ChunkSeconds], list[StageSeconds]]:
        stages = [StageSeconds()] * self.candidate.config.dims.stages
        for stage, cost in zip(self.candidate.stage_of, self._costs, strict=True):
            stages[stage] = StageSeconds(*map(add, stages[stage], cost.step))
        return [cost.passes for cost in self._costs], stages

    @cached_property
    def step_seconds(self) -> float:
        return simulate(self.candidate.order, *self.seconds, self.candidate.contention)

    @property
    def busy_seconds(self) -> list[float]:
        """The time of each stage's passes and update in one step."""
        chunks, stages = self.seconds
        busy = [float(stage.update) for stage in stages]
        for stage, chunk in zip(self.candidate.stage_of, chunks, strict=True):
            busy[stage] += self.candidate.config.microbatches * float(chunk.forward + chunk.backward)
        return busy

    @property
    def effort(self) -> float:
        """The work of simulating it, in the units of `Budget`."""
        candidate = self.candidate
        shared = candidate.contention.channels and candidate.config.chunks
        return 60 + 12 * candidate.config.chunks + candidate.config.actions * (0.05 + 0.012 * shared)
