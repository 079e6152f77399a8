"""A shape on chosen devices, and what any cuts of it would cost. Every placer is judged through this."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, product
from operator import add
from typing import NamedTuple

from autostage.api.documents.plan import Source
from autostage.placement.costs.chain import Chain, Cut, Share
from autostage.placement.costs.memory import Footprint, demand_of, process_bytes, usable_bytes
from autostage.placement.costs.timing import Site, seconds_of
from autostage.placement.gradients.choice import Choice
from autostage.placement.hardware.link import Link
from autostage.placement.hardware.network import Machine
from autostage.placement.search.shapes import Shape
from autostage.placement.seating.layouts import Layout
from autostage.placement.simulation.schedules import Order, chunk_stages, order
from autostage.placement.simulation.simulator import ChunkSeconds, Contention, StageSeconds, simulate

_MAX_STAGES_FOR_ALL_RECOMPUTATIONS = 4


class ChunkCost(NamedTuple):
    passes: ChunkSeconds
    step: StageSeconds
    footprint: Footprint


@dataclass(frozen=True)
class Candidate:
    chain: Chain
    shape: Shape
    layout: Layout
    slack: tuple[int, ...] = ()
    """As in `schedules.order`."""
    links: Mapping[str, Link] = field(default_factory=dict)
    """They replace those of every `Site`, to show what a link costs."""
    _costs: dict[tuple[int, int, int, bool], ChunkCost] = field(default_factory=dict, init=False)

    @cached_property
    def stage_of(self) -> list[int]:
        return chunk_stages(self.shape.schedule, self.shape.stages)

    @cached_property
    def order(self) -> Order:
        return order(self.shape.schedule, self.shape.stages, self.shape.microbatches, self.slack)

    @property
    def gradient_bytes(self) -> float:
        """Of a rank, if the stages were even."""
        return self.chain.trainable_bytes / self.shape.stages

    @cached_property
    def exchange(self) -> Choice:
        return self.layout.exchange(self.shape.exchange, self.gradient_bytes)

    @cached_property
    def sites(self) -> list[Site]:
        """For each stage. Tied weights nearly always join the first stage to the last."""
        hops = [route.link for route in self.layout.hops]
        replicas = [offer.route.link for offer in self.exchange.offers]
        sites = [
            Site(group.device, group.tensor_link, replicas[stage], hops[stage - 1], hops[stage], hops[-1])
            for stage, group in enumerate(self.layout.groups)
        ]
        return [replace(site, **self.links) for site in sites] if self.links else sites  # type: ignore[arg-type]

    @cached_property
    def contention(self) -> Contention:
        layout = self.layout
        return Contention(
            [*(layout.hops[stage].ports for stage in self.stage_of[:-1]), {}],
            [{}, *(layout.hops_back[stage].ports for stage in self.stage_of[1:])],
            [offer.route.ports for offer in self.exchange.offers],
        )

    def cost(self, chunk: int, start: int, stop: int, recompute: bool) -> ChunkCost:
        key = (chunk, start, stop, recompute)
        if key not in self._costs:
            site, shape = self.sites[self.stage_of[chunk]], self.shape
            share = self.chain.share_of_one(start, stop, site.device, shape.micro_batch_size)
            self._costs[key] = self.cost_at(site, share, recompute, chunk)
        return self._costs[key]

    def cost_at(self, site: Site, share: Share, recompute: bool, chunk: int) -> ChunkCost:
        demand = demand_of(self.chain, share, self.shape, site.device, recompute)
        footprint = Footprint(
            *map(float, demand.footprint(self.order.in_flight[chunk], self.order.early[chunk]))
        )
        return ChunkCost(*seconds_of(self.chain, share, self.shape, site, recompute), footprint)

    def fitted(self, positions: Sequence[int]) -> "Split | None":
        """With recomputation only where memory calls for it. None if these cuts cannot fit."""
        pinned, stages = self.shape.recompute, self.shape.stages
        split = Split(self, list(positions), [bool(pinned)] * stages)
        if split.fits or pinned is not None:
            return split if split.fits else None
        split = Split(self, split.positions, [not fits for fits in split.fits_devices])
        if split.fits or not all(split.fits_devices):
            return split if split.fits else None
        # The stages on a node share its memory, so any of them may be the one to save some.
        few = stages <= _MAX_STAGES_FOR_ALL_RECOMPUTATIONS
        choices = product((False, True), repeat=stages) if few else [(True,) * stages]
        splits = (Split(self, split.positions, list(choice)) for choice in choices)
        return min((one for one in splits if one.fits), key=lambda one: one.step_seconds, default=None)


@dataclass(frozen=True)
class Split:
    candidate: Candidate
    positions: list[int]
    """Where each chunk starts in the chain, and where the last one stops."""
    recompute: list[bool]
    """For each stage."""
    replica_sizes: Sequence[int] = ()
    """Each replica's micro-batch size, if they differ; see `UnevenSplit`."""

    @cached_property
    def _costs(self) -> list[ChunkCost]:
        ranges = zip(self.candidate.stage_of, pairwise(self.positions), strict=True)
        return [
            self.candidate.cost(chunk, start, stop, self.recompute[stage])
            for chunk, (stage, (start, stop)) in enumerate(ranges)
        ]

    @cached_property
    def sources(self) -> list[list[Source]]:
        """For each chunk, unless they form a chain; see `BranchedSplit`."""
        return []

    @cached_property
    def shares(self) -> list[Share]:
        """For each chunk."""
        candidate = self.candidate
        return [
            candidate.chain.share_of_one(
                start, stop, candidate.sites[stage].device, candidate.shape.micro_batch_size
            )
            for stage, (start, stop) in zip(candidate.stage_of, pairwise(self.positions), strict=True)
        ]

    @cached_property
    def edges(self) -> dict[tuple[int, int], Cut]:
        """What is sent from a chunk to one that reads it."""
        return {(chunk, chunk + 1): share.exit for chunk, share in enumerate(self.shares[:-1])}

    @cached_property
    def handed(self) -> dict[tuple[int, int], Cut]:
        """What a chunk hands to another of its own stage, which is not sent."""
        return {}

    def on_links(self, **links: Link) -> "Split":
        return replace(self, candidate=replace(self.candidate, links=links))

    @cached_property
    def footprints(self) -> list[Footprint]:
        """For a rank of each stage, its process included in `host_bytes`."""
        totals = [Footprint(0.0, process_bytes(site.device)) for site in self.candidate.sites]
        for stage, cost in zip(self.candidate.stage_of, self._costs, strict=True):
            totals[stage] = Footprint(*(a + b for a, b in zip(totals[stage], cost.footprint, strict=True)))
        return totals

    @cached_property
    def host_bytes(self) -> dict[Machine, float]:
        """What the ranks on each node need together."""
        needed: dict[Machine, float] = defaultdict(float)
        for stage, footprint in zip(self.candidate.layout.seating, self.footprints, strict=True):
            for machine, ranks in stage:
                needed[machine] += ranks * footprint.host_bytes
        return needed

    @cached_property
    def fits_devices(self) -> list[bool]:
        pairs = zip(self.footprints, self.candidate.sites, strict=True)
        return [footprint.device_bytes <= usable_bytes(site.device) for footprint, site in pairs]

    @cached_property
    def fits(self) -> bool:
        free = self.candidate.layout.host_bytes
        return all(self.fits_devices) and all(need <= free(node) for node, need in self.host_bytes.items())

    @cached_property
    def seconds(self) -> tuple[list[ChunkSeconds], list[StageSeconds]]:
        stages = [StageSeconds()] * self.candidate.shape.stages
        for stage, cost in zip(self.candidate.stage_of, self._costs, strict=True):
            stages[stage] = StageSeconds(*map(add, stages[stage], cost.step))
        return [cost.passes for cost in self._costs], stages

    @cached_property
    def step_seconds(self) -> float:
        return simulate(self.candidate.order, *self.seconds, self.candidate.contention)

    @property
    def busy_seconds(self) -> list[float]:
        """Each stage's passes and update."""
        chunks, stages = self.seconds
        busy = [float(stage.update) for stage in stages]
        for stage, chunk in zip(self.candidate.stage_of, chunks, strict=True):
            busy[stage] += self.candidate.shape.microbatches * float(chunk.forward + chunk.backward)
        return busy

    @property
    def effort(self) -> float:
        """What its simulation costs, in the units of `Budget`."""
        candidate = self.candidate
        shared = candidate.contention.channels and candidate.shape.chunks
        return 60 + 12 * candidate.shape.chunks + candidate.shape.actions * (0.05 + 0.012 * shared)
