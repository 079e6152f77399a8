"""A split whose chunks form a graph rather than a chain."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

from autostage.api.documents.plan import Source
from autostage.placement.candidates.candidate import Candidate, ChunkCost, Split
from autostage.placement.candidates.value_reads import ValueReads
from autostage.placement.costs.chain import ChunkStats, CutTraffic
from autostage.placement.costs.memory import (
    GRADIENTS_IN_FLIGHT,
    Footprint,
    MemoryDemand,
    communicator_bytes,
    demand_of,
    loading_bytes,
    pair_communicator_bytes,
    process_bytes,
)
from autostage.placement.costs.timing import seconds_of, wire_seconds
from autostage.placement.schedules.pass_order import PassOrder
from autostage.placement.simulation.edges import branching
from autostage.placement.simulation.simulator import Contention, EdgeSeconds, simulate_graph


@dataclass(frozen=True)
class BranchedSplit(Split):
    """A split in which any chunk may send to any later one, and a stage may hold any chunks."""

    values: ValueReads = field(kw_only=True)

    @cached_property
    def edges(self) -> dict[tuple[int, int], CutTraffic]:
        stage_of = self.candidate.stage_of
        return {
            (source, reader): cut if stage_of[source] != stage_of[reader] else _total([])
            for (source, reader), cut in self._read.items()
        }

    @cached_property
    def local_edges(self) -> dict[tuple[int, int], CutTraffic]:
        stage_of = self.candidate.stage_of
        return {edge: cut for edge, cut in self._read.items() if stage_of[edge[0]] == stage_of[edge[1]]}

    @cached_property
    def _read(self) -> dict[tuple[int, int], CutTraffic]:
        reads = self.values.between(self.positions)
        sizes = self.values.sizes(reads[:, 2], self.candidate.config.micro_batch_size)
        read: dict[tuple[int, int], list[CutTraffic]] = {}
        for index, (reader, source, _) in enumerate(reads.tolist()):
            one = CutTraffic(float(sizes.output_bytes[index]), float(sizes.gradient_bytes[index]), 1.0)
            read.setdefault((source, reader), []).append(one)
        return {pair: _total(cuts) for pair, cuts in read.items()}

    @cached_property
    def chunk_stats(self) -> list[ChunkStats]:
        candidate, chunk_stats = self.candidate, []
        for chunk, (start, stop) in enumerate(pairwise(self.positions)):
            device = candidate.stage_hardware[candidate.stage_of[chunk]].device
            stats = candidate.chain.stats_of_one(start, stop, device, candidate.config.micro_batch_size)
            exit, entry = (
                _total([cut for pair, cut in self.edges.items() if pair[end] == chunk]) for end in (0, 1)
            )
            chunk_stats.append(replace(stats, entry=entry, exit=exit))
        return chunk_stats

    @cached_property
    def _costs(self) -> list[ChunkCost]:
        """Memory is not a sum over chunks here; see `footprints`."""
        candidate, costs = self.candidate, []
        for stage, stats in zip(candidate.stage_of, self.chunk_stats, strict=True):
            passes, step = seconds_of(
                candidate.chain,
                stats,
                candidate.config,
                candidate.stage_hardware[stage],
                self.recompute[stage],
            )
            passes = passes._replace(output_transfer=0.0, gradient_transfer=0.0)
            costs.append(ChunkCost(passes, step, Footprint(0.0, 0.0)))
        return costs

    @cached_property
    def footprints(self) -> list[Footprint]:
        candidate, footprints, in_flight = self.candidate, [], self.candidate.order.in_flight
        demands = [
            demand_of(
                candidate.chain,
                stats,
                candidate.config,
                candidate.stage_hardware[stage].device,
                self.recompute[stage],
            )
            for stage, stats in zip(candidate.stage_of, self.chunk_stats, strict=True)
        ]
        kept = [demand.kept_bytes for demand in demands]
        for (source, _), cut in self.local_edges.items():
            kept[source] += cut.output_bytes + cut.gradient_bytes
        pairs = {
            frozenset(candidate.stage_of[end] for end in edge)
            for edge, cut in self.edges.items()
            if cut.output_bytes
        }
        for stage, hardware in enumerate(candidate.stage_hardware):
            own = [demand for demand, at in zip(demands, candidate.stage_of, strict=True) if at == stage]
            buffers = communicator_bytes(candidate.config, hardware.device)
            loading = loading_bytes(candidate.chain, candidate.config)
            early = sum(
                cut.output_bytes * max(in_flight[source] - in_flight[reader], 0)
                for (source, reader), cut in self.edges.items()
                if candidate.stage_of[reader] == stage and not hardware.device.is_cpu
            )
            sending = [
                GRADIENTS_IN_FLIGHT * stats.entry.gradient_bytes
                for stats, at in zip(self.chunk_stats, candidate.stage_of, strict=True)
                if at == stage
            ]
            together = MemoryDemand(
                resident_bytes=sum(one.resident_bytes - buffers for one in own)
                + early
                + sum(sending)
                + buffers * candidate.config.chunks / candidate.config.dims.stages
                + pair_communicator_bytes(sum(stage in pair for pair in pairs), hardware.device),
                kept_bytes=candidate.order.most_held(stage, kept),
                passing_bytes=max(one.passing_bytes - sent for one, sent in zip(own, sending, strict=True)),
                update_bytes=sum(one.update_bytes for one in own),
                staged_bytes=None
                if hardware.device.is_cpu
                else sum((one.staged_bytes or 0) - loading for one in own)
                + loading * candidate.config.chunks / candidate.config.dims.stages,
            )
            device_bytes, host_bytes = map(float, together.footprint(1))
            footprints.append(Footprint(device_bytes, host_bytes + process_bytes(hardware.device)))
        return footprints

    @cached_property
    def _transfers(self) -> list[EdgeSeconds]:
        candidate, transfers = self.candidate, []
        for (source, reader), cut in self.edges.items():
            one, other = candidate.stage_of[source], candidate.stage_of[reader]
            if one == other:
                transfers.append(EdgeSeconds(0.0, 0.0, 0.0, 0.0))
                continue
            onward = candidate.links.get("exit_link", candidate.mapping.hop(one, other).link)
            back = candidate.links.get("entry_link", candidate.mapping.hop(other, one).link)
            output = wire_seconds(candidate.stage_hardware[one].device, onward, cut.output_bytes)
            gradient = wire_seconds(candidate.stage_hardware[other].device, back, cut.gradient_bytes)
            transfers.append(EdgeSeconds(output, gradient, onward.latency_seconds, back.latency_seconds))
        return transfers

    @cached_property
    def sources(self) -> list[list[Source]]:
        sources: list[list[Source]] = [[] for _ in self.candidate.stage_of]
        for (source, reader), seconds in zip(self.edges, self._transfers, strict=True):
            sources[reader].append(Source(chunk=source, **seconds._asdict()))
        return sources

    @cached_property
    def step_seconds(self) -> float:
        mapping = self.candidate.mapping
        edges, channels = branching(self.candidate.stage_of, list(self.edges))
        ports = [mapping.hop(one, other).ports if one != other else {} for one, other in channels]
        contention = Contention(ports, [], [one.route.ports for one in self.candidate.exchange.per_stage])
        return simulate_graph(self.candidate.order, *self.seconds, edges, self._transfers, contention)


def branched_split(cut: Split, order: PassOrder) -> BranchedSplit:
    """Returns a branched split with the same cuts and devices, and each chunk where `order` has it."""
    chain, config, mapping = cut.candidate.chain, cut.candidate.config, cut.candidate.mapping
    candidate = Candidate(chain, config, mapping, given_order=order)
    return BranchedSplit(candidate, cut.positions, cut.recompute, values=ValueReads(chain))


def _total(cuts: Sequence[CutTraffic]) -> CutTraffic:
    return CutTraffic(*(sum(getattr(cut, name) for cut in cuts) for name in CutTraffic.__slots__))
