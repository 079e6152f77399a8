"""The peak memory of a stage that runs the user's whole module: alone, under DDP or under FSDP."""

import re
from collections import defaultdict
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autostage.api.documents.graph import Graph, ShardingUnit
from autostage.api.documents.sharding import shard_dimension
from autostage.placement.costs.activations import ActivationLevels, OpTables, Segment, gradient_factors

Floats = NDArray[np.float64]


class GradientStorage(NamedTuple):
    """How the gradients of a backward pass are stored."""

    shards: int
    """1 unless the weights are sharded."""
    accumulate: bool
    """There are several micro-batches."""
    in_buckets: bool


class ModuleMemory:
    """Follows the live bytes op by op through the passes of the user's module, with FSDP's buffers."""

    def __init__(self, graph: Graph) -> None:
        self._units = graph.sharding_units or _units_by_name(graph)
        graph = _one_op_for_each(self._units, graph) if len(graph.ops) == 1 else graph
        self._ops = ops = OpTables(graph, tensor=1)
        self._sizes = ops.parameter_bytes
        self._trainable = self._sizes * [p.trainable for p in graph.parameters]
        self._is_cast = np.array([p.bf16_copy for p in graph.parameters], dtype=bool)
        self._unit_of = np.full(len(graph.parameters), -1)
        for index, unit in enumerate(self._units):
            self._unit_of[unit.parameters] = index
        self._in_bf16 = np.append([unit.in_bf16 for unit in self._units], False)[self._unit_of].astype(bool)
        self._gathered = self._sizes / (1 + self._in_bf16)
        self._first, self._last = np.zeros((2, len(graph.parameters)), dtype=int)
        for index, op in enumerate(graph.ops):
            self._last[op.parameters] = index
        for index, op in reversed(list(enumerate(graph.ops))):
            self._first[op.parameters] = index
        # The model's result, and what the loss makes of it, are local variables until it returns.
        self._forward = ops.forward(held_from=int(self._last.max(initial=0)))
        self._levels: dict[tuple[bool, bool, bool], ActivationLevels] = {}
        self._peaks: dict[tuple[int, GradientStorage, bool], float] = {}

    @cached_property
    def replicated_bytes(self) -> tuple[float, float]:
        """The weights that sharding leaves whole, and the trainable ones among them."""
        whole = self._unit_of < 0
        return float(self._sizes[whole].sum()), float(self._trainable[whole].sum())

    @cached_property
    def gathered_bytes(self) -> tuple[float, float]:
        """The bytes that FSDP gathers for a forward pass, and again for the backward pass."""
        sizes = self._by_unit(self._gathered)
        return float(sizes.sum()), float(sizes[[not unit.stays_gathered for unit in self._units]].sum())

    def peak_bytes(self, samples: int, gradients: GradientStorage, recompute: bool) -> float:
        """Returns the passes' peak, without the weights, the optimizer's state and DDP's buckets."""
        key = (samples, gradients, recompute)
        if key not in self._peaks:
            self._peaks[key] = self._peak_bytes(*key)
        return self._peaks[key]

    def _peak_bytes(self, samples: int, gradients: GradientStorage, recompute: bool) -> float:
        sharded, scale = gradients.shards > 1, (1, samples)
        has_copies = gradients.accumulate and not sharded
        levels = self._levels_with(sharded, has_copies, recompute)
        forward, backward = levels.forward @ scale, levels.backward @ scale + self._passing_gradients[sharded]
        rebuilding = levels.again @ scale
        if sharded:  # A weight that is not divided along its first dimension is copied once more on its way.
            dimensions = (shard_dimension(p.shape, gradients.shards) for p in self._ops.graph.parameters)
            turned = self._by_unit(self._gathered * [dimension > 0 for dimension in dimensions])
            on_entry, last = self._while(turned, self._starts, self._starts), self._stops - 1
            forward, rebuilding = forward + on_entry, rebuilding + on_entry
            backward = backward + self._while(turned, last, last) * (not recompute)
        if recompute:
            backward = np.maximum(backward, rebuilding)
        if sharded:
            forward, backward = forward + self._fsdp[0], backward + self._fsdp[1]

        own = self._trainable / np.where(self._unit_of < 0, 1, gradients.shards)
        own *= not gradients.in_buckets
        if gradients.accumulate:
            forward, backward = forward + own.sum(), backward + own.sum()
        else:
            ready = self._starts[self._unit_of] if sharded else self._first
            ready = np.where(self._unit_of < 0, self._first, ready)
            backward = backward + self._while(own, np.zeros_like(ready), ready - 1)
        copies = self._sizes[self._is_cast].sum() / 2 * has_copies
        return float(max(forward.max(), backward.max()) + copies)

    def _levels_with(self, sharded: bool, has_copies: bool, recompute: bool) -> ActivationLevels:
        key = (sharded, has_copies, recompute)
        if key not in self._levels:
            ops, graph = self._ops, self._ops.graph
            is_cast = self._is_cast & (not has_copies) & ~(self._in_bf16 & sharded)
            casts = np.zeros_like(ops.saved)
            np.add.at(casts[:, 0], self._last[is_cast], self._sizes[is_cast] / 2)
            levels = ops.levels(ops.saved + casts, self._forward + casts, self._blocks * recompute)
            # One mask serves all layers. Recomputation turns a key-value cache off, but not autocast's.
            is_mask = np.array([op.kind == "attention_mask" for op in graph.ops])
            mask = ops.outputs[is_mask].max(axis=0, initial=0)
            cached = (casts * self._in_block[:, None]).cumsum(axis=0) if recompute else graph.cached_bytes
            forward, backward = levels.forward + cached + mask, levels.backward + mask * recompute
            self._levels[key] = ActivationLevels(levels.kept, forward, backward, levels.again + mask)
        return self._levels[key]

    @cached_property
    def _passing_gradients(self) -> dict[bool, Floats]:
        """Temporary gradients at each op, unsharded and sharded.

        Autograd holds a weight's gradient until all the ops that read the weight have run.
        """
        passing = {}
        for sharded in (False, True):
            narrow, unit = self._in_bf16 & sharded, (self._unit_of >= 0) & sharded
            factors = gradient_factors(self._ops.graph, (self._is_cast & ~narrow).tolist()) / (1 + narrow)
            waiting = self._while(self._trainable / (1 + narrow), self._first, self._last - 1)
            passing[sharded] = self._ops.weight_gradients(factors) + waiting
            if sharded:
                whole = self._trainable / (1 + narrow) * unit
                passing[True] += self._while(whole, self._starts[self._unit_of], self._first - 1)
        return passing

    @cached_property
    def _fsdp(self) -> tuple[Floats, Floats]:
        """FSDP's buffers at each op, in the forward and in the backward pass.

        A unit is gathered into one buffer and copied out of it. That buffer lives until the next unit has
        been copied out. In the backward pass the next unit's is filled ahead, and the buffer that a unit's
        gradients are reduced from lives until the next unit's gradients are complete.
        """
        gathered, reduced = self._by_unit(self._gathered), self._by_unit(self._trainable)
        starts, stops = self._spans[:-1].T
        stays = np.array([unit.stays_gathered for unit in self._units], dtype=bool)
        end = len(self._forward) - 1
        whole = self._while(gathered, starts, np.where(stays, end, stops - 1))
        forward, backward = whole.copy(), whole.copy()
        entered = [unit for unit in np.lexsort((-stops, starts)).tolist() if gathered[unit]]
        for unit, following in zip(entered, [*entered[1:], None], strict=False):
            forward[starts[unit] : end + 1 if following is None else starts[following] + 1] += gathered[unit]
        left = [unit for unit in np.lexsort((-starts, stops)).tolist() if gathered[unit]]
        for unit, following in pairwise(left):
            backward[stops[unit] - 1 : stops[following]] += gathered[unit] * (not stays[unit])
        finished = [unit for unit in reversed(entered) if reduced[unit]]
        for unit, following in zip(finished, [*finished[1:], None], strict=False):
            since = starts[unit] if following is None else min(starts[following] + 1, starts[unit])
            backward[since : starts[unit]] += reduced[unit]
            # Its weights are gone by then.
            backward[starts[unit]] += max(reduced[unit] - gathered[unit], 0)
        return forward, backward

    @cached_property
    def _spans(self) -> NDArray[np.intp]:
        """For each unit, its first op and the one after its last. One more row stands for no unit."""
        ops, index = self._ops.graph.ops, {unit.path: at for at, unit in enumerate(self._units)}
        members: dict[str, list[int]] = defaultdict(list)
        for at, op in enumerate(ops):
            members[op.module].append(at)
        spans = np.array([(len(ops), 0)] * (len(self._units) + 1))
        for module, own in members.items():
            paths = [module[: dot.start()] for dot in re.finditer(r"\.|$", module)]
            for unit in (index[path] for path in paths if path and path in index):
                spans[unit] = min(spans[unit, 0], own[0]), max(spans[unit, 1], own[-1] + 1)
        spans[spans[:, 1] == 0] = 0, len(ops)
        return spans

    @property
    def _starts(self) -> NDArray[np.intp]:
        return self._spans[:, 0]

    @property
    def _stops(self) -> NDArray[np.intp]:
        return self._spans[:, 1]

    @cached_property
    def _blocks(self) -> list[Segment]:
        """The outermost units, which are also what is recomputed."""
        blocks: list[Segment] = []
        spans = (
            span
            for unit, span in zip(self._units, self._spans.tolist(), strict=False)
            if not unit.stays_gathered
        )
        for start, stop in sorted(spans, key=lambda span: (span[0], -span[1])):
            if not blocks or start >= blocks[-1][1]:
                blocks.append((start, stop))
        return blocks

    @cached_property
    def _in_block(self) -> Floats:
        starts, stops = np.array(self._blocks, dtype=int).reshape(-1, 2).T
        return self._while(np.ones(len(starts)), starts, stops - 1)

    def _by_unit(self, sizes: Floats) -> Floats:
        return np.bincount(self._unit_of + 1, sizes, len(self._units) + 1)[1:].astype(float)

    def _while(self, sizes: Floats, first: NDArray[np.intp], last: NDArray[np.intp]) -> Floats:
        """For each op, the sum of the sizes whose range of ops holds it."""
        count, first, last = len(self._forward) + 1, first[: len(sizes)], last[: len(sizes)]
        sizes = sizes * (first <= last)
        change = np.bincount(first, sizes, count) - np.bincount(last + 1, sizes, count)
        return change[:-1].cumsum()


def _units_by_name(graph: Graph) -> list[ShardingUnit]:
    """Guesses the sharding units of a graph that lists none: each numbered module, and the rest."""
    members: dict[str, list[int]] = defaultdict(list)
    for index, parameter in enumerate(graph.parameters):
        block = re.match(r"((?:.*?\.)??\d+)\.", parameter.name)
        members[block[1] if block else ""].append(index)
    return [ShardingUnit(path=path, parameters=own, stays_gathered=not path) for path, own in members.items()]


def _one_op_for_each(units: list[ShardingUnit], graph: Graph) -> Graph:
    """Divides the single op of an untraced model between its units, in proportion to their weights."""
    (whole,), ops = graph.ops, []
    total = max(sum(parameter.size_bytes for parameter in graph.parameters), 1)
    for unit in sorted(units, key=lambda unit: not unit.stays_gathered):
        part = sum(graph.parameters[index].size_bytes for index in unit.parameters) / total
        saved = tuple(round(amount * part) for amount in whole.saved_bytes)
        ops.append(
            whole.model_copy(
                update={"module": unit.path, "parameters": unit.parameters, "saved_bytes": saved}
            )
        )
    return graph.model_copy(update={"ops": ops or [whole]})
