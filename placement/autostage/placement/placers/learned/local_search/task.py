"""The learned placer's task: to choose a device for each group. A *placement* is an array of such devices."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations

import numpy as np
from numpy.typing import NDArray

from autostage.placement.candidates.candidate import Candidate, Split
from autostage.placement.config.parallel_config import MAX_ACTIONS
from autostage.placement.costs.chain import ChunkStats, CutTraffic
from autostage.placement.costs.memory import communicator_bytes, demand_of, process_bytes, usable_bytes
from autostage.placement.costs.ranges import running_total
from autostage.placement.costs.recomputation.ladder import Rung
from autostage.placement.costs.timing import WEIGHT_GRADIENT_PART, copying, seconds_of, wire_seconds
from autostage.placement.jit import Kernel
from autostage.placement.placers.learned.local_search import chunking, list_schedule
from autostage.placement.placers.learned.local_search.chunking import (
    BACKWARD,
    FORWARD,
    Array,
    ChunkArrays,
    CostTables,
    cost,
    divide,
)
from autostage.placement.placers.learned.local_search.groups import Indices, OpGroups
from autostage.placement.placers.learned.local_search.list_schedule import PriorityRule, penalty, play

Floats = NDArray[np.float64]

NO_PASSES = np.zeros((0, 3), dtype=np.int64)
_NO_CUT = CutTraffic(0.0, 0.0, 0.0)
_MOST_CHUNKS = 256
_PLAYED_MICROBATCHES = 16


def _estimate_all(
    tables: CostTables,
    placements: Array,
    chunks: ChunkArrays,
    rule: PriorityRule,
    passes: Array,
    seconds: Array,
) -> None:
    for index in range(len(placements)):
        count = divide(tables, placements[index], chunks)
        cost(tables, chunks, count)
        seconds[index] = play(tables, chunks, count, rule, passes) * penalty(tables, chunks, count)


_estimate = Kernel(_estimate_all, *list_schedule.HELPERS, allocates=False)


@dataclass(frozen=True, eq=False)
class PlacementTask:
    """Groups of ops and the devices to place them on, with a fast estimate of any placement's step time."""

    groups: OpGroups
    candidate: Candidate
    """Its stages are the devices."""
    recompute: Rung = 0
    fewest_devices: int = 1

    @property
    def devices(self) -> int:
        return self.candidate.config.dims.stages

    def merged(self, most: int, kept: tuple[int, ...] = ()) -> "PlacementTask":
        """Returns the task with at most so many groups, and borders at the `kept` positions."""
        device, samples = self.candidate.stage_hardware[0].device, self.candidate.config.micro_batch_size
        return replace(self, groups=self.groups.merged(most, device, samples, kept))

    def placement_of(self, split: Split) -> Indices:
        """Returns the placement of a split on the same devices, whose cuts are borders of groups."""
        chunks = np.searchsorted(split.positions, self.groups.positions[:-1], side="right") - 1
        return np.array(split.candidate.stage_of, dtype=np.int64)[chunks]

    @cached_property
    def work_seconds(self) -> Floats:
        """The time of each group's passes for one micro-batch, on each device."""
        totals = self.tables.totals
        return np.ascontiguousarray(np.diff(totals[:, :, FORWARD] + totals[:, :, BACKWARD]).T)

    @cached_property
    def rule(self) -> PriorityRule:
        """The list scheduler's settings during a search, which schedules only the first micro-batches."""
        played = min(self.candidate.config.microbatches, max(_PLAYED_MICROBATCHES, 2 * self.devices))
        return PriorityRule(played, 1.0, played)

    @cached_property
    def chunks(self) -> ChunkArrays:
        return chunking.scratch_for(self.tables)

    @property
    def steps_per_placement(self) -> int:
        """The work of estimating one placement, as a `Kernel` counts it."""
        return 300 * self.devices * self.rule.microbatches + 3 * (self.groups.count + len(self.tables.reads))

    def effort(self, placements: int, chunks: int) -> float:
        """Returns the `Budget` effort of costing so many placements and scheduling so many chunks."""
        passes = chunks * self.rule.microbatches * (3 if self.tables.weight_part else 2)
        return 0.075 * passes + placements * (3 + 0.02 * (self.groups.count + len(self.tables.reads)))

    def seconds(
        self, placements: Indices, rule: PriorityRule | None = None, passes: Indices = NO_PASSES
    ) -> Floats:
        """Estimates the step time of each row of `placements`. `chunks` is left with the last one's."""
        rows, seconds = np.ascontiguousarray(placements, dtype=np.int64), np.zeros(len(placements))
        _estimate(
            len(rows) * self.steps_per_placement,
            self.tables,
            rows,
            self.chunks,
            rule or self.rule,
            passes,
            seconds,
        )
        return seconds

    @cached_property
    def tables(self) -> CostTables:
        config, device, reads = (
            self.candidate.config,
            self.candidate.stage_hardware[0].device,
            self.groups.reads,
        )
        totals, overhead, room_bytes = map(
            np.array, zip(*map(self._costs_on, range(self.devices)), strict=True)
        )
        sent, value = np.unique(reads[:, 1:], axis=0, return_inverse=True)
        sizes = self.groups.values.sizes(sent[:, 1], config.micro_batch_size)
        values = np.broadcast_arrays(sizes.output_bytes, sizes.gradient_bytes, *copying(device, sizes))
        readers, senders, follows = reads[:, 0], reads[:, 1], self.groups.follows
        hints = ~follows[readers, senders + 1], ~follows[readers - 1, senders]
        splits = config.traits.splits_backward
        return CostTables(
            totals,
            overhead,
            room_bytes,
            np.ascontiguousarray(np.column_stack([readers, senders, value.ravel(), *hints]), dtype=np.int64),
            np.ascontiguousarray(np.column_stack(values), dtype=float),
            *self._links(),
            weight_part=WEIGHT_GRADIENT_PART * splits,
            microbatches=config.microbatches,
            buffers=config.microbatches
            if device.is_cpu or config.traits.forwards_first
            else min(config.microbatches, self.devices + 1),
            forward_first=config.traits.forwards_first,
            fewest_devices=self.fewest_devices,
            most_chunks=min(_MOST_CHUNKS, max(MAX_ACTIONS // ((2 + splits) * config.microbatches), 1)),
        )

    def _costs_on(self, stage: int) -> tuple[Floats, Floats, float]:
        """Returns the groups' running costs without overhead, an empty chunk's costs, and the free bytes."""
        chain, config, mapping = self.candidate.chain, self.candidate.config, self.candidate.mapping
        hardware, positions = self.candidate.stage_hardware[stage], self.groups.positions

        def stats(start: Indices, stop: Indices) -> ChunkStats:
            whole = chain.stats(start, stop, hardware.device, config.micro_batch_size)
            return replace(whole, entry=_NO_CUT, exit=_NO_CUT)

        starts, stops = np.append(positions[:-1], 0), np.append(positions[1:], 0)
        each = stats(starts, stops)
        passes, step = seconds_of(chain, each, config, hardware, self.recompute)
        demand = demand_of(chain, each, config, hardware.device, False)
        # What recomputation saves depends on a chunk's length, so take it to be a device's even part.
        borders = np.linspace(0, chain.atoms, self.devices + 1).astype(np.int64)
        parts = stats(borders[:-1], borders[1:])
        typical = demand_of(chain, parts, config, hardware.device, self.recompute)
        plain = demand_of(chain, parts, config, hardware.device, False)
        buffers = communicator_bytes(config, hardware.device)
        columns = np.broadcast_arrays(
            passes.forward,
            passes.backward,
            step.after + step.overlapped,
            step.update,
            demand.resident_bytes - buffers,
            demand.kept_bytes * typical.kept_bytes.sum() / max(plain.kept_bytes.sum(), 1),
            demand.update_bytes,
            (chain.holding[stops] > chain.holding[starts]) & np.append(self.groups.follows[-1], False),
            chain.training[stops] - chain.training[starts],
        )
        *costs, empty = np.column_stack(columns).astype(float)
        room = usable_bytes(hardware.device)
        if hardware.device.is_cpu:
            per_rank = (
                mapping.host_bytes(node) / mapping.ranks_on[node] for node, _ in mapping.stage_machines[stage]
            )
            room = min(room, min(per_rank) - process_bytes(hardware.device))
        room -= buffers + np.median(typical.passing_bytes)
        return running_total(np.maximum(costs - empty, 0)), empty, max(float(room), 1.0)

    def _links(self) -> tuple[Floats, Floats, Indices]:
        count, mapping = self.devices, self.candidate.mapping
        seconds_per_byte, latency = np.zeros((count, count)), np.zeros((count, count))
        lane, lanes = np.zeros((count, count), dtype=np.int64), dict[Hashable, int]()
        for pair in permutations(range(count), 2):
            link, ports = mapping.hop(*pair)
            seconds_per_byte[pair] = wire_seconds(mapping.stage_devices[pair[0]], link, 1.0)
            latency[pair] = link.latency_seconds
            filled = frozenset(port for port, part in ports.items() if part > 0.5)
            lane[pair] = lanes.setdefault(filled or pair, len(lanes))
        return seconds_per_byte, latency, lane
