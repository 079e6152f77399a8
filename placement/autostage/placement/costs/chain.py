"""The graph as a chain of atoms: runs of ops that no legal cut divides.

Position i is the cut before atom i. A chunk is the atoms between two positions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from autostage.api.documents.graph import Graph, Op
from autostage.api.documents.profile import Profile
from autostage.placement.config.parallel_config import OpSharing, ParallelConfig, RecomputePins
from autostage.placement.costs.activations import OpTables
from autostage.placement.costs.chunk_activations import ChunkTables
from autostage.placement.costs.exchanges import (
    Exchanges,
    context_table,
    expert_table,
    partial_weights,
    tensor_table,
)
from autostage.placement.costs.local_graph import local_graph
from autostage.placement.costs.module_memory import ModuleMemory
from autostage.placement.costs.ops import OpTimes, scaled_column
from autostage.placement.costs.parameter_bytes import ParameterBytes
from autostage.placement.costs.ranges import Amount, Index, running_total
from autostage.placement.costs.recomputation.ladder import Ladder, Rung
from autostage.placement.costs.recomputation.op_roles import OpRoles
from autostage.placement.costs.segment_weights import SegmentWeights
from autostage.placement.hardware.device import Device

_REFERENCES = ("inputs", "after", "overwrites")
_NO_EXCHANGES = Exchanges()


@dataclass(slots=True)
class CutTraffic:
    """The bytes and tensors that cross a cut for one micro-batch."""

    output_bytes: Amount
    gradient_bytes: Amount
    tensors: Amount


@dataclass(slots=True)
class ChunkStats:
    """A chunk's compute times, weights and traffic on one rank. Times and traffic are for one micro-batch."""

    start: Index
    stop: Index
    samples: int
    forward_seconds: Amount
    backward_seconds: Amount
    update_seconds: Amount
    """The optimizer's step, before any sharding."""
    ops: Amount
    weight_bytes: Amount
    trainable_bytes: Amount
    tied_bytes: Amount
    """Trainable weights that another chunk reads too."""
    copy_bytes: Amount
    """The weights' bf16 copies."""
    only_in_bf16_bytes: Amount
    """The copies of those weights that no op reads in any other form."""
    entry: CutTraffic
    exit: CutTraffic
    in_tensor_group: Exchanges = _NO_EXCHANGES
    in_context_group: Exchanges = _NO_EXCHANGES
    in_expert_group: Exchanges = _NO_EXCHANGES
    expert_bytes: Amount = 0.0
    """The part of `weight_bytes` that expert parallelism gives to this rank alone in its group."""
    expert_trainable_bytes: Amount = 0.0
    expert_only_in_bf16_bytes: Amount = 0.0
    partial_bytes: Amount = 0.0
    """The weights whose gradients a tensor group adds up once a step, under sequence parallelism."""
    exchanges: Amount = 0.0
    exchanged_bytes: Amount = 0.0
    """Sent between replicas whose samples are coupled."""
    part: float = 1.0
    """Below 1 in a forecast, whose chunk is this fraction of the atoms from `start` to `stop`."""


_Amounts = TypeVar("_Amounts", CutTraffic, ChunkStats)


def _works(op: Op) -> bool:
    return op.kind != "input" and (any(op.flops) or any(op.bytes_moved))


class Chain:
    """A graph's atoms, with running totals that give any chunk's `ChunkStats` in constant time.

    There is one for each `OpSharing`, which decides the legal cuts and each rank's part of an op.
    """

    def __init__(self, whole: Graph, sharing: OpSharing, profiles: Sequence[Profile] = ()) -> None:
        graph, tensor = local_graph(whole, sharing), sharing.tensor
        self.whole, self.graph = whole, graph
        """The graph as it was traced, and as one rank runs it but for the tensor degree."""
        self.sharing, self.tensor, self._profiles = sharing, tensor, profiles
        self.op_order: list[int] = []
        """`Plan.op_order`, if `graph` is not in its traced order."""
        ops = graph.ops
        self._block_ends = self._find_blocks() if tensor > 1 else {}
        self.op_index = self._legal_positions()
        """The first op after each position."""
        self.atoms = len(self.op_index) - 1
        self._part = np.array([1 if op.tensor_block is None else 1 / tensor for op in ops])[:, None]

        atom_of = (np.searchsorted(self.op_index, np.arange(len(ops)), side="right") - 1).tolist()
        read_at: list[set[int]] = [set() for _ in graph.parameters]
        for atom, op in zip(atom_of, ops, strict=True):
            for parameter in op.parameters:
                read_at[parameter].add(atom)
        readers = [sorted(atoms) or [0] for atoms in read_at]
        sizes = [p.size_bytes / (tensor if p.tensor_sharded else 1) for p in graph.parameters]
        trainable = [size * p.trainable for size, p in zip(sizes, graph.parameters, strict=True)]
        self.weights = ParameterBytes(readers, sizes, self.atoms)
        self.trainable = ParameterBytes(readers, trainable, self.atoms)
        self.trainable_bytes = float(sum(trainable))
        self.largest_parameter_bytes = max((p.size_bytes for p in graph.parameters), default=0)
        self._copies, self._only_in_bf16 = (
            ParameterBytes(
                readers,
                [size / 2 * getattr(p, flag) for size, p in zip(sizes, graph.parameters, strict=True)],
                self.atoms,
            )
            for flag in ("bf16_copy", "only_in_bf16")
        )
        partial = list(np.multiply(sizes, partial_weights(graph, sharing)))
        self._partial = ParameterBytes(readers, partial, self.atoms) if any(partial) else None
        self._experts: list[ParameterBytes] = []
        if sharing.expert > 1:
            experts = np.array(sizes) * [p.stacks_experts for p in graph.parameters]
            parts = np.array([(1, p.trainable, p.only_in_bf16 / 2) for p in graph.parameters]).T
            self._experts = [ParameterBytes(readers, list(experts * part), self.atoms) for part in parts]

        trains = [any(graph.parameters[index].trainable for index in op.parameters) for op in ops]
        self.working = self._count_atoms([_works(op) or train for op, train in zip(ops, trains, strict=True)])
        """How many atoms before each position do real work."""
        self.training = self._count_atoms(trains)
        """How many read a trainable parameter."""
        self.holding = self._count_atoms([bool(op.parameters) for op in ops])
        """How many read any parameter."""

        self.op_times = OpTimes(graph, tensor, profiles, whole)
        self._outputs = scaled_column(ops, "cut_bytes")
        self._needs_grad = np.array([op.needs_grad for op in ops], dtype=float)
        self._batch = self._outputs[[op.kind == "input" for op in ops]].sum(axis=0)
        self._find_crossings()
        ends = {index: last for index, (_, last) in self._block_ends.items()}
        self.exchange_tables = (
            tensor_table(graph, sharing, ends),
            context_table(graph, sharing),
            expert_table(graph, sharing),
        )
        """What each op sends in its tensor, context and expert group."""
        self._in_groups = [self._totals(table) if table.any() else None for table in self.exchange_tables]
        self._exchanged = self._totals(
            np.array([(op.exchanges, op.exchanged_bytes) for op in ops], dtype=float)
        )
        self._seconds: dict[tuple[Device, int], NDArray[np.float64]] = {}
        self._stats: dict[tuple[int, int, Device, int], ChunkStats] = {}
        self._stats_tables: dict[tuple[bool, bool, Device, int], ChunkStats] = {}
        self._attention_parts: dict[Device, float] = {}
        self._ladders: dict[RecomputePins, Ladder] = {}
        self._shortlists: dict[int, NDArray[np.intp]] = {}

    @property
    def max_chunks(self) -> int:
        return max(int(self.working[-1]), 1)

    @cached_property
    def activations(self) -> ChunkTables:
        return ChunkTables(OpTables(self.graph, self.tensor), self.op_index)

    @cached_property
    def module(self) -> ModuleMemory:
        return ModuleMemory(self.graph)

    def batch_bytes(self, stats: ChunkStats) -> Amount:
        """Returns the size of one micro-batch's input, which only the first chunk holds."""
        return (self._batch[0] + stats.samples * self._batch[1]) * (stats.start == 0)

    def segment_starts(self, start: int, stop: int) -> list[int]:
        """The ops between two positions at which a segment starts."""
        first, last = self.op_index[start], self.op_index[stop]
        return [index for index in self.activations.segment_starts if first < index < last]

    @cached_property
    def segment_weights(self) -> SegmentWeights:
        return SegmentWeights(self.activations)

    def ladder(self, config: ParallelConfig) -> Ladder:
        if (pins := config.recompute_pins) not in self._ladders:
            self._ladders[pins] = Ladder(
                self.activations.ops, self._roles, self.activations.segment_starts, pins
            )
        return self._ladders[pins]

    def rungs(self, config: ParallelConfig) -> tuple[Rung, ...]:
        """The rungs that a stage may take, from the lowest. The user's module recomputes all or nothing."""
        if config.recompute is not None:
            return (float(config.recompute),)
        return (0.0, 1.0) if config.runs_module else self.ladder(config).rungs

    @cached_property
    def _roles(self) -> OpRoles:
        return OpRoles(self.whole, self.activations.ops, self._part, self.exchange_tables)

    @cached_property
    def cheap_position(self) -> int:
        """A position with as little traffic as a good split can hope for at most of its cuts."""
        inner = np.argsort(self._crossing[1:-1].sum(axis=1), kind="stable") + 1
        return int(inner[len(inner) // 10]) if len(inner) else 0

    def reordered(self, op_order: Sequence[int]) -> "Chain":
        chain = Chain(reordered(self.whole, list(op_order)), self.sharing, self._profiles)
        chain.op_order = list(op_order)
        return chain

    def nearby_cuts(self, position: int, reach: int) -> list[int]:
        """On either side, the position with the least traffic between half of `reach` and `reach` away."""
        distances = np.arange(reach // 2 + 1, reach + 1)
        sides = (np.clip(position + sign * distances, 0, self.atoms) for sign in (-1, 1))
        return [int(side[self._crossing[side].sum(axis=1).argmin()]) for side in sides]

    def cut(self, position: Index, samples: int) -> CutTraffic:
        return CutTraffic(
            _scale(self._crossing, position, samples),
            _scale(self._returning, position, samples),
            self._crossing_tensors[position],
        )

    def stats_of_one(self, start: int, stop: int, device: Device, samples: int) -> ChunkStats:
        """Like `stats`, for a single chunk: cached, and in plain floats, which are faster than numpy's."""
        key = (start, stop, device, samples)
        if key not in self._stats:
            stats = self.stats(int(start), int(stop), device, samples)
            stats.entry, stats.exit = _in_floats(stats.entry), _in_floats(stats.exit)
            self._stats[key] = _in_floats(stats)
        return self._stats[key]

    def stats_table(self, first: bool, last: bool, device: Device, samples: int) -> ChunkStats:
        """Returns `stats` for every start and stop. The first chunk has one start, and the last one stop."""
        key = (first, last, device, samples)
        if key not in self._stats_tables:
            everywhere = np.arange(self.atoms + 1)
            starts, stops = everywhere[:1] if first else everywhere, everywhere[-1:] if last else everywhere
            self._stats_tables[key] = self.stats(starts[:, None], stops, device, samples)
        return self._stats_tables[key]

    def stats(self, start: Index, stop: Index, device: Device, samples: int) -> ChunkStats:
        def exchanges(totals: NDArray[np.float64] | None) -> Exchanges:
            if totals is None:
                return _NO_EXCHANGES
            sent = np.moveaxis(totals[stop] - totals[start], -1, 0)
            return Exchanges(sent[0], sent[1] + samples * sent[2], sent[3], sent[4] + samples * sent[5])

        in_tensor_group, in_context_group, in_expert_group = map(exchanges, self._in_groups)
        experts = [table.within(start, stop) for table in self._experts] or [0.0] * 3
        seconds = self.seconds(device, samples)
        trainable_bytes = self.trainable.within(start, stop)
        return ChunkStats(
            start=start,
            stop=stop,
            samples=samples,
            forward_seconds=seconds[stop, 0] - seconds[start, 0],
            backward_seconds=seconds[stop, 1] - seconds[start, 1],
            update_seconds=trainable_bytes * self.op_times.update_seconds_per_byte(device),
            ops=self.op_index[stop] - self.op_index[start],
            weight_bytes=self.weights.within(start, stop),
            trainable_bytes=trainable_bytes,
            tied_bytes=self.trainable.also_outside(start, stop),
            copy_bytes=self._copies.within(start, stop),
            only_in_bf16_bytes=self._only_in_bf16.within(start, stop),
            in_tensor_group=in_tensor_group,
            in_context_group=in_context_group,
            in_expert_group=in_expert_group,
            expert_bytes=experts[0],
            expert_trainable_bytes=experts[1],
            expert_only_in_bf16_bytes=experts[2],
            partial_bytes=self._partial.within(start, stop) if self._partial else 0.0,
            entry=self.cut(start, samples),
            exit=self.cut(stop, samples),
            exchanges=self._exchanged[stop, 0] - self._exchanged[start, 0],
            exchanged_bytes=self._exchanged[stop, 1] - self._exchanged[start, 1],
        )

    def seconds(self, device: Device, samples: int) -> NDArray[np.float64]:
        """Forward and backward time of all the atoms before each position."""
        if (device, samples) not in self._seconds:
            self._seconds[device, samples] = self._totals(self.op_times.seconds(device, samples))
        return self._seconds[device, samples]

    def attention_part(self, device: Device) -> float:
        """Returns the part of the ops' time that attention takes."""
        if device not in self._attention_parts:
            seconds = self.op_times.seconds(device, 1).sum(axis=1)
            attends = [op.attention is not None for op in self.graph.ops]
            self._attention_parts[device] = float(seconds[attends].sum() / max(seconds.sum(), 1e-12))
        return self._attention_parts[device]

    def shortlist(self, count: int) -> NDArray[np.intp]:
        """About `count` positions, spread over work and weights, each the cheapest cut of its stretch."""
        positions = np.arange(self.atoms + 1)
        if self.atoms <= count:
            return positions
        if count not in self._shortlists:
            measures = (
                self._totals(scaled_column(self.graph.ops, "flops")[:, 1] * self._part[:, 0]),
                self.weights.within(0, positions),
                self.working,
            )
            progress = np.mean([measure / max(measure[-1], 1) for measure in measures], axis=0)
            stretch = (progress * count).astype(int)
            ranked = np.lexsort((self._crossing.sum(axis=1), stretch))
            cheapest = ranked[np.unique(stretch[ranked], return_index=True)[1]]
            self._shortlists[count] = np.union1d(cheapest, [0, self.atoms])
        return self._shortlists[count]

    def _find_blocks(self) -> dict[int, tuple[int, int]]:
        ends: dict[int, tuple[int, int]] = {}
        for index, op in enumerate(self.graph.ops):
            if op.tensor_block is not None:
                ends[op.tensor_block] = (ends.get(op.tensor_block, (index,))[0], index)
        return ends

    def _legal_positions(self) -> NDArray[np.intp]:
        legal = np.array([op.cut_after and not self.graph.whole_reason for op in self.graph.ops])
        for first, last in self._block_ends.values():
            legal[first:last] = False
        legal[-1] = True
        return np.concatenate([[0], np.flatnonzero(legal) + 1])

    def _find_crossings(self) -> None:
        ops = self.graph.ops
        last_reader = np.arange(len(ops))
        for index, op in enumerate(ops):
            for source in op.inputs:
                last_reader[source] = index

        def live(values: NDArray[np.float64]) -> NDArray[np.float64]:
            change = values.copy()
            np.subtract.at(change, last_reader, values)
            return np.maximum(self._totals(change), 0)

        self._crossing = live(self._outputs)
        self._returning = live(self._outputs * self._needs_grad[:, None])
        self._crossing_tensors = live(np.ones(len(ops)))

    def _totals(self, per_op: NDArray[Any]) -> NDArray[np.float64]:
        return running_total(per_op)[self.op_index]

    def _count_atoms(self, per_op: list[bool]) -> NDArray[np.float64]:
        return running_total(np.diff(self._totals(np.array(per_op))) > 0)


def reordered(graph: Graph, order: Sequence[int]) -> Graph:
    """Returns the graph with `graph.ops[order[i]]` as op i.

    The fingerprint stays that of the traced order.
    """
    position = np.argsort(order).tolist()
    ops = [
        op.model_copy(update={name: [position[i] for i in getattr(op, name)] for name in _REFERENCES})
        for op in map(graph.ops.__getitem__, order)
    ]
    return graph.model_copy(update={"ops": ops})


def _in_floats(amounts: _Amounts) -> _Amounts:
    values = {field.name: getattr(amounts, field.name) for field in fields(amounts)}
    floats: dict[str, Any] = {
        k: float(v) for k, v in values.items() if isinstance(v, np.generic | np.ndarray)
    }
    floats |= {k: Exchanges(*map(float, v)) for k, v in values.items() if isinstance(v, Exchanges)}
    return replace(amounts, **floats)


def _scale(table: NDArray[np.float64], rows: Index, samples: int) -> Amount:
    return table[rows, 0] + samples * table[rows, 1]


class Chains:
    """A graph's chains, built on first use. Degrees that divide the ops alike share one."""

    def __init__(self, graph: Graph, profiles: Sequence[Profile] = ()) -> None:
        self.graph, self._profiles = graph, profiles
        self._built: dict[OpSharing, Chain] = {}

    def of(self, sharing: OpSharing) -> Chain:
        if sharing not in self._built:
            self._built[sharing] = Chain(self.graph, sharing, self._profiles)
        return self._built[sharing]

    def max_chunks(self, tensor: int) -> int:
        """The legal cuts depend only on whether blocks are divided."""
        return self.of(OpSharing(tensor=min(tensor, 2))).max_chunks

    @property
    def undivided(self) -> Chain:
        """The chain in which one rank computes the whole of each op."""
        return self.of(OpSharing())
