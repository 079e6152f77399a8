"""A placement with its order of passes, costed in full and judged by the simulator."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from autostage.api.documents.plan import Source
from autostage.placement.branched.groups import Indices, Values
from autostage.placement.branched.list_schedule import Rule
from autostage.placement.branched.task import Task
from autostage.placement.costs.chain import Cut, Share
from autostage.placement.costs.memory import (
    GRADIENTS_UNDER_WAY,
    Demand,
    Footprint,
    communicator_bytes,
    demand_of,
    loading_bytes,
    pair_communicator_bytes,
    process_bytes,
)
from autostage.placement.costs.timing import seconds_of, wire_seconds
from autostage.placement.search.candidate import Candidate, ChunkCost, Split
from autostage.placement.simulation.edges import branching
from autostage.placement.simulation.schedules import B, F, I, Order, W
from autostage.placement.simulation.simulator import Contention, EdgeSeconds, simulate_graph

_SPACINGS = (1.0, 0.5, 0.75, 1.5)
_NO_SLOWER = 1.001


@dataclass(frozen=True)
class OrderedCandidate(Candidate):
    """Its order is given, and with it the stage of each chunk."""

    given: Order = field(kw_only=True)

    @cached_property
    def stage_of(self) -> list[int]:
        return list(self.given.stage_of)

    @cached_property
    def order(self) -> Order:
        return self.given


@dataclass(frozen=True)
class BranchedSplit(Split):
    values: Values = field(kw_only=True)

    @cached_property
    def edges(self) -> dict[tuple[int, int], Cut]:
        stage_of = self.candidate.stage_of
        return {
            (source, reader): cut if stage_of[source] != stage_of[reader] else _total([])
            for (source, reader), cut in self._read.items()
        }

    @cached_property
    def handed(self) -> dict[tuple[int, int], Cut]:
        stage_of = self.candidate.stage_of
        return {edge: cut for edge, cut in self._read.items() if stage_of[edge[0]] == stage_of[edge[1]]}

    @cached_property
    def _read(self) -> dict[tuple[int, int], Cut]:
        reads = self.values.between(self.positions)
        sizes = self.values.sizes(reads[:, 2], self.candidate.shape.micro_batch_size)
        read: dict[tuple[int, int], list[Cut]] = {}
        for index, (reader, source, _) in enumerate(reads.tolist()):
            one = Cut(float(sizes.output_bytes[index]), float(sizes.gradient_bytes[index]), 1.0)
            read.setdefault((source, reader), []).append(one)
        return {pair: _total(cuts) for pair, cuts in read.items()}

    @cached_property
    def shares(self) -> list[Share]:
        candidate, shares = self.candidate, []
        for chunk, (start, stop) in enumerate(pairwise(self.positions)):
            device = candidate.sites[candidate.stage_of[chunk]].device
            share = candidate.chain.share_of_one(start, stop, device, candidate.shape.micro_batch_size)
            exit, entry = (
                _total([cut for pair, cut in self.edges.items() if pair[end] == chunk]) for end in (0, 1)
            )
            shares.append(replace(share, entry=entry, exit=exit))
        return shares

    @cached_property
    def _costs(self) -> list[ChunkCost]:
        """Memory is not a sum over chunks here; see `footprints`."""
        candidate, costs = self.candidate, []
        for stage, share in zip(candidate.stage_of, self.shares, strict=True):
            passes, step = seconds_of(
                candidate.chain, share, candidate.shape, candidate.sites[stage], self.recompute[stage]
            )
            passes = passes._replace(output_transfer=0.0, gradient_transfer=0.0)
            costs.append(ChunkCost(passes, step, Footprint(0.0, 0.0)))
        return costs

    @cached_property
    def footprints(self) -> list[Footprint]:
        candidate, footprints, in_flight = self.candidate, [], self.candidate.order.in_flight
        demands = [
            demand_of(
                candidate.chain, share, candidate.shape, candidate.sites[stage].device, self.recompute[stage]
            )
            for stage, share in zip(candidate.stage_of, self.shares, strict=True)
        ]
        kept = [demand.kept_bytes for demand in demands]
        for (source, _), cut in self.handed.items():
            kept[source] += cut.output_bytes + cut.gradient_bytes
        pairs = {
            frozenset(candidate.stage_of[end] for end in edge)
            for edge, cut in self.edges.items()
            if cut.output_bytes
        }
        for stage, site in enumerate(candidate.sites):
            own = [demand for demand, at in zip(demands, candidate.stage_of, strict=True) if at == stage]
            buffers = communicator_bytes(candidate.shape, site.device)
            loading = loading_bytes(candidate.chain, candidate.shape)
            early = sum(
                cut.output_bytes * max(in_flight[source] - in_flight[reader], 0)
                for (source, reader), cut in self.edges.items()
                if candidate.stage_of[reader] == stage and not site.device.is_cpu
            )
            sending = [
                GRADIENTS_UNDER_WAY * share.entry.gradient_bytes
                for share, at in zip(self.shares, candidate.stage_of, strict=True)
                if at == stage
            ]
            together = Demand(
                resident_bytes=sum(one.resident_bytes - buffers for one in own)
                + early
                + sum(sending)
                + buffers * candidate.shape.chunks / candidate.shape.stages
                + pair_communicator_bytes(sum(stage in pair for pair in pairs), site.device),
                kept_bytes=candidate.order.most_held(stage, kept),
                passing_bytes=max(one.passing_bytes - sent for one, sent in zip(own, sending, strict=True)),
                update_bytes=sum(one.update_bytes for one in own),
                staged_bytes=None
                if site.device.is_cpu
                else sum((one.staged_bytes or 0) - loading for one in own)
                + loading * candidate.shape.chunks / candidate.shape.stages,
            )
            device_bytes, host_bytes = map(float, together.footprint(1))
            footprints.append(Footprint(device_bytes, host_bytes + process_bytes(site.device)))
        return footprints

    @cached_property
    def _transfers(self) -> list[EdgeSeconds]:
        candidate, transfers = self.candidate, []
        for (source, reader), cut in self.edges.items():
            one, other = candidate.stage_of[source], candidate.stage_of[reader]
            if one == other:
                transfers.append(EdgeSeconds(0.0, 0.0, 0.0, 0.0))
                continue
            onward = candidate.links.get("exit_link", candidate.layout.hop(one, other).link)
            back = candidate.links.get("entry_link", candidate.layout.hop(other, one).link)
            output = wire_seconds(candidate.sites[one].device, onward, cut.output_bytes)
            gradient = wire_seconds(candidate.sites[other].device, back, cut.gradient_bytes)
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
        layout = self.candidate.layout
        edges, channels = branching(self.candidate.stage_of, list(self.edges))
        ports = [layout.hop(one, other).ports if one != other else {} for one, other in channels]
        contention = Contention(ports, [], [offer.route.ports for offer in self.candidate.exchange.offers])
        return simulate_graph(self.candidate.order, *self.seconds, edges, self._transfers, contention)


def split_with(cut: Split, order: Order) -> BranchedSplit:
    """The same cuts and devices, with the chunks wherever the order has them."""
    chain, shape, layout = cut.candidate.chain, cut.candidate.shape, cut.candidate.layout
    candidate = OrderedCandidate(chain, shape, layout, given=order)
    return BranchedSplit(candidate, cut.positions, cut.recompute, values=Values(chain))


def split_of(task: Task, placement: Indices) -> BranchedSplit:
    """In the best order that is found. It may not fit, and it leaves out the devices that got nothing."""
    splits = [_ordered(task, placement, rule) for rule in _rules(task, placement)]
    return min(splits, key=lambda split: (not split.fits, split.step_seconds))


def _rules(task: Task, placement: Indices) -> Iterator[Rule]:
    """The two best spacings, each with as few micro-batches under way as cost no time."""
    count = task.candidate.shape.microbatches

    def seconds(rule: Rule) -> float:
        return float(task.seconds(placement[None], rule)[0])

    for rule in sorted((Rule(count, spacing, count) for spacing in _SPACINGS), key=seconds)[:2]:
        limit, low, high = _NO_SLOWER * seconds(rule), 0, count
        while high - low > 1:
            middle = (low + high) // 2
            enough = seconds(rule._replace(most_under_way=middle)) <= limit
            low, high = (low, middle) if enough else (middle, high)
        yield rule._replace(most_under_way=high)


def _ordered(task: Task, placement: Indices, rule: Rule) -> BranchedSplit:
    task.seconds(placement[None], rule)
    count, kinds = (
        task.chunks.of_group[len(placement) - 1] + 1,
        (F, I, W) if task.tables.weight_part else (F, B),
    )
    passes = np.zeros((count * len(kinds) * rule.microbatches, 3), dtype=np.int64)
    task.seconds(placement[None], rule, passes)
    passes[:, 1] = np.array(kinds)[passes[:, 1]]
    devices = list(dict.fromkeys(placement.tolist()))
    device_of_pass = task.chunks.device[passes[:, 0]]
    candidate = OrderedCandidate(
        task.candidate.chain,
        task.candidate.shape._replace(stages=len(devices)),
        task.candidate.layout.in_order(devices),
        given=Order([passes[device_of_pass == device] for device in devices]),
    )
    positions = task.groups.positions[task.chunks.start[: count + 1]].tolist()
    return BranchedSplit(candidate, positions, [task.recompute] * len(devices), values=task.groups.values)


def _total(cuts: Sequence[Cut]) -> Cut:
    return Cut(*(sum(getattr(cut, name) for cut in cuts) for name in Cut.__slots__))
