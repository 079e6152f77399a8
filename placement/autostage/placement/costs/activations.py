"""The activations and gradients that are live at each op of one micro-batch's passes, on one rank.

A table has a row for each op, and a column each for the fixed bytes and for those of a sample.
"""

from collections.abc import Sequence
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autostage.api.documents.graph import Graph, Op
from autostage.placement.costs.ops import scaled_column

Table = NDArray[np.float64]
Segment = tuple[int, int]
"""The ops from the first up to, not including, the second. They are recomputed together."""

_ADDS_IN_PLACE = ("linear", "addmm")


class BackwardMode(Enum):
    """How a chunk's backward pass is run."""

    AUTOGRAD = auto()
    DIRECT = auto()
    """Linear layers add their weights' gradients in place."""
    SPLIT = auto()
    """As `DIRECT`, in a pass of its own."""


class ActivationLevels(NamedTuple):
    """The live bytes at each op, if all the ops before it are in the same chunk."""

    kept: Table
    """Saved for the backward pass, once the forward pass has gone past the op."""
    forward: Table
    backward: Table
    again: Table
    """While the op is recomputed."""


class OpTables:
    """Each op's outputs, saved tensors and scratch memory, on one rank of a tensor group."""

    def __init__(self, graph: Graph, tensor: int) -> None:
        self.graph, ops = graph, graph.ops
        self._reads = np.array([(s, i) for i, op in enumerate(ops) for s in op.inputs], int).reshape(-1, 2)
        sources, readers = self._reads.T
        blocks = np.array([-1 if op.tensor_block is None or tensor == 1 else op.tensor_block for op in ops])
        self._part = np.where(blocks < 0, 1, 1 / tensor)[:, None]
        # A block's rows give whole outputs, and its columns read whole inputs.
        is_row = (blocks >= 0) & ~np.isin(np.arange(len(ops)), sources[blocks[sources] == blocks[readers]])
        has_weights = np.array([bool(op.parameters) for op in ops])
        is_column = (blocks >= 0) & has_weights & ~is_row
        self._is_view = np.array(list(map(is_view, ops)))
        self._needs_grad = np.array([op.needs_grad for op in ops])[:, None]
        self.outputs = self.column("output_bytes") * np.where(is_row[:, None], 1, self._part)
        self._last_reader = np.arange(len(ops))
        np.maximum.at(self._last_reader, sources, readers)

        is_first = ~self._shares_a_cast(is_column)[:, None]
        whole = self.column("undivided_saved_bytes")
        self.saved = (self.column("saved_bytes") - whole).clip(0) * self._part + whole * is_first
        deferred_inputs = np.array([op.deferred_input_bytes or (0, 0) for op in ops], dtype=float)
        defers = np.array([op.deferred_input_bytes is not None for op in ops])[:, None]
        self.deferred = (
            deferred_inputs * np.where(is_column[:, None], is_first, self._part) + self.outputs
        ) * defers
        """What waits for the weights' gradients. Where a graph does not say, it is all that is saved."""
        self.deferred = self.deferred if defers.any() else self.saved

        # An all-reduce works on a copy.
        self._forward_scratch = self.column("forward_scratch_bytes") * np.where(
            is_column[:, None], 1, self._part
        )
        self._forward_scratch += self.outputs * is_row[:, None]
        self._backward_scratch = self.column("backward_scratch_bytes") * np.where(
            is_column[:, None], 2, self._part
        )
        self.parameter_bytes = np.array(
            [p.size_bytes / (tensor if p.tensor_sharded else 1) for p in graph.parameters]
        )

    @cached_property
    def gradients_after(self) -> Table:
        """The gradients of the values that are live after each op."""
        return self._live(self.outputs * self._needs_grad, self._last_reader)

    @cached_property
    def backward(self) -> Table:
        """What an op's backward pass needs beside what is saved, and beside its weights' gradients."""
        sources, readers = self._reads.T
        made = np.zeros_like(self.outputs)
        np.add.at(made, readers, (self.outputs * self._needs_grad)[sources])
        return (self.gradients_after + made + self._backward_scratch) * self._needs_grad

    def forward(self, held_from: int | None = None) -> Table:
        """What an op's forward pass needs beside what is saved.

        Values from op `held_from` on live to the end.
        """
        owner, last = list(range(len(self.outputs))), self._last_reader.copy()
        for index in np.flatnonzero(self._is_view).tolist():
            owner[index] = owner[(self.graph.ops[index].inputs or [index])[0]]
        np.maximum.at(last, owner, self._last_reader)
        if held_from is not None:
            last[held_from:] = len(last) - 1
        return self._live(self.outputs * ~self._is_view[:, None], last + 1) + self._forward_scratch

    def weight_gradients(self, factors: NDArray[np.float64], in_place: bool = False) -> NDArray[np.float64]:
        """For each op, its parameters' gradients before they are added up, as `factors` of their bytes."""
        sizes = (self.parameter_bytes * factors * [p.trainable for p in self.graph.parameters]).tolist()
        made = np.zeros(len(self.outputs))
        for index, op in enumerate(self.graph.ops):
            if op.parameters and op.needs_grad:
                made[index] = sum(sizes[parameter] for parameter in op.parameters)
                if in_place and op.kind in _ADDS_IN_PLACE and op.deferred_input_bytes is not None:
                    made[index] -= max(sizes[parameter] for parameter in op.parameters)
        return np.maximum(made - self._widened_experts[:, 1], 0)

    def freed_before_widening(self, samples: int) -> NDArray[np.float64]:
        """For fused experts, the scratch memory whose place their weights' gradients take in fp32."""
        return np.minimum(self._backward_scratch @ (1, samples), self._widened_experts[:, 0])

    @cached_property
    def _widened_experts(self) -> NDArray[np.float64]:
        """For each op, the largest fp32 gradient of its stacked weights, and the rest. They come in turn."""
        is_widened = [p.stacks_experts and p.bf16_copy and p.trainable for p in self.graph.parameters]
        sizes, table = self.parameter_bytes * is_widened, np.zeros_like(self.outputs)
        for index, op in enumerate(self.graph.ops):
            if op.routed_bytes:
                own = sizes[op.parameters]
                table[index] = own.max(), own.sum() - own.max()
        return table

    def levels(self, saved: Table, forward: Table, segments: Sequence[Segment] = ()) -> ActivationLevels:
        """Returns the levels if all the ops of `segments` are recomputed."""
        kept, rebuilt, waiting = saved.copy(), np.zeros_like(saved), np.zeros_like(saved)
        for start, stop in segments:
            kept[start:stop], rebuilt[start:stop] = 0, saved[start:stop].cumsum(axis=0)
            waiting[start:stop] = self.gradients_after[stop - 1]
        total = (kept + self._borders(segments)).cumsum(axis=0)
        again = total + rebuilt - saved + forward + waiting
        return ActivationLevels(total, total - kept + forward, total + rebuilt + self.backward, again)

    def _borders(self, segments: Sequence[Segment]) -> Table:
        """At each segment's first op, the live values that no earlier segment has kept."""
        starts = np.array([*(start for start, _ in segments), len(self.outputs)])
        following = starts[np.searchsorted(starts, np.arange(len(self.outputs)), side="right")]
        crosses, borders = self._last_reader >= following, np.zeros_like(self.outputs)
        np.add.at(borders, following[crosses], self.outputs[crosses])
        return borders

    @cached_property
    def live_after(self) -> Table:
        """The values that are live after each op."""
        return self._live(self.outputs, self._last_reader)

    def _live(self, values: Table, last: NDArray[np.intp]) -> Table:
        """For each op, the values made by it or before it whose `last` is after it."""
        change = np.concatenate([values, np.zeros((1, 2))])
        np.subtract.at(change, last, values)
        return change[:-1].cumsum(axis=0).clip(0)

    def _shares_a_cast(self, is_column: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Marks the column-parallel ops that reuse the bf16 input that their block has already cast."""
        ops, seen, shares = self.graph.ops, set[tuple[int | None, int]](), np.zeros_like(is_column)
        for index in np.flatnonzero(is_column).tolist():
            for source in (source for source in ops[index].inputs if ops[source].sent_bytes):
                shares[index] = (ops[index].tensor_block, source) in seen
                seen.add((ops[index].tensor_block, source))
        return shares

    def column(self, name: str) -> Table:
        return scaled_column(self.graph.ops, name)


def gradient_factors(graph: Graph, is_cast: Sequence[bool]) -> NDArray[np.float64]:
    """Returns the size of each weight's temporary gradient, as a multiple of the weight's.

    A cast weight's gradient comes in bf16 and is then widened. A view's gradient is counted with the view.
    """
    factors = np.where(is_cast, 1.5, 1.0)
    viewed = {parameter for op in graph.ops if is_view(op) for parameter in op.parameters}
    for parameter in viewed:
        factors[parameter] -= 1
    return factors


def is_view(op: Op) -> bool:
    return op.kind != "input" and not any(op.bytes_moved) and not any(op.flops)
