"""The activations of one micro-batch in any chunk of a chain, for the plans that run the graph."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autostage.placement.costs.activations import (
    ActivationLevels,
    BackwardMode,
    OpTables,
    Table,
    gradient_factors,
)
from autostage.placement.costs.ranges import Amount, Index, RangeMax, running_total
from autostage.placement.costs.recomputation.ladder import EVERY_RUNG, Ladder, Rung
from autostage.placement.costs.segments import segment_starts


class Activations(NamedTuple):
    """The activation bytes of one micro-batch in a chunk, apart from what crosses the chunk's two ends."""

    kept_bytes: Amount
    """From its forward to its backward pass."""
    deferred_bytes: Amount
    """From the first half of a split backward pass to the second."""
    peak_bytes: Amount


class ChunkActivations:
    """Gives the `Activations` of any range of a chain's atoms, at one micro-batch size and some rungs."""

    def __init__(
        self,
        tables: "ChunkTables",
        samples: int,
        backward: BackwardMode,
        rungs: Sequence[tuple[ActivationLevels, Table]],
    ) -> None:
        """`rungs` are as `Ladder.levels` gives them. The methods' `row` is an index into them."""
        self._op_index, scale = tables.op_index, np.array([1.0, samples])
        kept, self._forward, back, again, borders = (
            np.array([table @ scale for table in column])
            for column in zip(*((*levels, borders) for levels, borders in rungs), strict=True)
        )
        self._kept = np.pad(kept, ((0, 0), (1, 0)))
        # A chunk's inputs are counted with its ends.
        self._before = self._kept + np.pad(borders, ((0, 0), (0, 1)))
        self._deferred = running_total(tables.ops.deferred @ scale * (backward is BackwardMode.SPLIT))
        passing = tables.weight_gradients[backward is not BackwardMode.AUTOGRAD]
        passing = passing - tables.ops.freed_before_widening(samples)
        self._backward = np.maximum(back + passing, again) - self._deferred[1:]
        self._atoms = len(self._op_index) - 1
        self._peaks = [
            RangeMax(np.maximum.reduceat(level, self._op_index[:-1], axis=1).ravel(), self._atoms)
            for level in (
                (self._forward, self._backward)
                if backward is BackwardMode.SPLIT
                else (np.maximum(self._forward, self._backward),)
            )
        ]
        self._known: dict[tuple[int, int], Activations] = {}

    def of(self, start: Index, stop: Index, row: Index = 0) -> Activations:
        if not (isinstance(start, int) and isinstance(stop, int) and isinstance(row, int) and not row):
            return self._of(start, stop, row)
        if (start, stop) not in self._known:
            self._known[start, stop] = Activations(*map(float, self._of(start, stop, 0)))
        return self._known[start, stop]

    def at_each_op(self, start: int, stop: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The levels of the forward and of the backward pass, between two positions."""
        first, last = self._op_index[start], self._op_index[stop]
        forward, backward = self._forward[0, first:last], self._backward[0, first:last] + self._deferred[last]
        return forward - self._before[0, first], backward - self._before[0, first]

    def _of(self, start: Index, stop: Index, row: Index) -> Activations:
        first, last, offset = self._op_index[start], self._op_index[stop], row * self._atoms
        before = self._before[row, first]
        kept = np.maximum(self._kept[row, last] - before, 0)
        peak = self._peaks[0].within(start, stop, offset)
        if len(self._peaks) > 1:
            peak = np.maximum(peak, self._peaks[1].within(start, stop, offset) + self._deferred[last])
        peak = np.maximum(peak - before, kept) * (stop > start)
        return Activations(kept, self._deferred[last] - self._deferred[first], peak)


class ChunkTables:
    """A chain's activation tables."""

    def __init__(self, ops: OpTables, op_index: NDArray[np.intp]) -> None:
        self.ops, self.op_index = ops, op_index
        self.segment_starts = segment_starts(
            ops.graph, op_index[1:-1], ops.saved.sum(axis=1), ops.live_after.sum(axis=1)
        )
        nothing = np.zeros_like(ops.saved)
        self._plain = ops.levels(ops.saved, ops.forward())._replace(again=nothing), nothing
        factors = gradient_factors(ops.graph, [p.bf16_copy for p in ops.graph.parameters])
        self.weight_gradients = [ops.weight_gradients(factors, in_place) for in_place in (False, True)]
        self._sized: dict[object, ChunkActivations] = {}

    def at(
        self, samples: int, backward: BackwardMode, ladder: Ladder | None = None, rung: Rung | None = None
    ) -> ChunkActivations:
        """Without a `ladder` nothing is recomputed. With one but no `rung`, there is a row for every rung."""
        if (key := (samples, backward, ladder, rung)) not in self._sized:
            rungs = EVERY_RUNG if rung is None else (rung,)
            levels = list(map(ladder.levels, rungs)) if ladder else [self._plain]
            self._sized[key] = ChunkActivations(self, samples, backward, levels)
        return self._sized[key]

    def gradients_made(self, start: int, stop: int, apart: bool) -> NDArray[np.float64]:
        """For each op between two positions, the weights' gradients that exist at its first backward pass.

        With `apart`, those that a split backward pass defers are left out.
        """
        graph, first, last = self.ops.graph, self.op_index[start], self.op_index[stop]
        made, seen = np.zeros(last - first), set[int]()
        for index in reversed(range(first, last)):
            op = graph.ops[index]
            if op.parameters and not (apart and op.deferred_input_bytes is not None):
                new = [p for p in set(op.parameters) - seen if graph.parameters[p].trainable]
                made[index - first] = self.ops.parameter_bytes[new].sum()
                seen.update(new)
        # An op's own are among its temporaries, unless it adds them in place.
        passing = self.weight_gradients[True][first:last]
        return made[::-1].cumsum()[::-1] - np.minimum(made, passing)
