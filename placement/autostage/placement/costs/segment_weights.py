"""The weights that each segment of a sharded chunk gathers and trains."""

from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autostage.api.documents.sharding import SMALL_ELEMENTS
from autostage.placement.costs.chunk_activations import ChunkTables
from autostage.placement.costs.ranges import Amount, Index, RangeMax, running_total


class ReadBytes(NamedTuple):
    """The forms in which some ops read one weight."""

    plain: float
    rounded: float

    @property
    def gathered(self) -> float:
        """If any op needs the weight's own dtype, the bf16 copy is made from that."""
        return self.plain or self.rounded


class Segment(NamedTuple):
    """A segment's ops, and the parameters that they read."""

    ops: range
    reads: dict[int, ReadBytes]
    trained: set[int]
    has_backward: bool


class SegmentPeaks:
    """Gives the most that sharding holds beside the activations, while any range of atoms runs."""

    def __init__(self, weights: "SegmentWeights", whole: set[int], passing: NDArray[np.float64]) -> None:
        """`whole` are the parameters that are not sharded, and `passing` each op's temporary gradients."""
        graph, op_index, segments = weights.graph, weights.op_index, weights.segments
        own = np.array([live_bytes(segment, whole) for segment in segments])
        beside = np.maximum(np.append(own[1:], 0), np.append(0, own[:-1]))
        self._own = np.append(np.repeat(own, weights.atoms), 0)
        self._gathered = RangeMax(np.repeat(own + beside, weights.atoms))
        levels, leaving = np.zeros(len(graph.ops)), 0.0
        for segment in reversed(segments):
            made, waiting = 0.0, segment.trained - whole
            for index in reversed(segment.ops):
                parameters = waiting.intersection(graph.ops[index].parameters)
                new = sum(weights.sizes[parameter] for parameter in parameters)
                made, waiting = made + new, waiting - parameters if parameters else waiting
                levels[index] = leaving + made - min(new, passing[index])
            leaving = made
        self._gradients = RangeMax(np.maximum.reduceat(levels, op_index[:-1]))

    def gathered(self, start: Index, stop: Index) -> Amount:
        """Returns the weights of a segment and of the one that is prefetched."""
        return self._gathered.within(start, stop) * (stop > start)

    def at_both_ends(self, start: Index, stop: Index) -> Amount:
        """Returns the weights of a chunk's first and last segment."""
        return self._own[start] + self._own[stop - 1]

    def gradients(self, start: Index, stop: Index) -> Amount:
        """Returns the whole gradients of a segment, and of the one before, which are being reduced."""
        return self._gradients.within(start, stop) * (stop > start)


class SegmentWeights:
    """A chain's segments, as sharding sees them."""

    def __init__(self, tables: ChunkTables) -> None:
        self.graph = graph = tables.ops.graph
        self.op_index, self._starts = tables.op_index, list(tables.segment_starts)
        self.sizes: list[float] = tables.ops.parameter_bytes.tolist()
        """Each parameter's bytes on one rank of a tensor and an expert group."""
        self._passing = tables.weight_gradients[True]
        self._looked_up = {p for op in graph.ops if op.kind == "embedding" for p in op.parameters}
        self.segments = self.between(0, len(graph.ops))
        borders = np.searchsorted(self.op_index, [0, *self._starts, len(graph.ops)])
        self.atoms = np.diff(borders)
        """How many each segment has."""
        last_read = max((index for index, op in enumerate(graph.ops) if op.parameters), default=0)
        head = int(np.searchsorted(self.op_index, last_read, side="right")) - 1
        self.body = min(int(borders[:3][-1]), head), head
        """The positions after the first two segments and before the last weight. An embedding and a head lie
        outside of them, and need much memory at moments when the layers do not."""
        large = (sum(graph.parameters[p].elements >= SMALL_ELEMENTS for p in s.reads) for s in self.segments)
        self._collectives = running_total(np.repeat((1 + np.fromiter(large, float)) / self.atoms, self.atoms))
        self._peaks: dict[bool, SegmentPeaks] = {}

    def peaks(self, shards_experts: bool) -> SegmentPeaks:
        if shards_experts not in self._peaks:
            experts = {at for at, parameter in enumerate(self.graph.parameters) if parameter.stacks_experts}
            self._peaks[shards_experts] = SegmentPeaks(
                self, set() if shards_experts else experts, self._passing
            )
        return self._peaks[shards_experts]

    def collectives(self, start: Index, stop: Index) -> Amount:
        """Returns a pass's all-gathers: one for each large weight, and one for each segment's others."""
        return np.maximum(self._collectives[stop] - self._collectives[start], 1)

    def between(self, first: Index, last: Index) -> list[Segment]:
        """Returns the segments of the chunk with the ops from `first` up to `last`."""
        inner = self._starts[bisect_right(self._starts, first) : bisect_left(self._starts, last)]
        return [self._segment(range(*ends)) for ends in pairwise([first, *inner, last])]

    def _segment(self, ops: range) -> Segment:
        reads: dict[int, ReadBytes] = {}
        own = self.graph.ops[ops.start : ops.stop]
        for kind, index in ((op.kind, index) for op in own for index in op.parameters):
            parameter, size = self.graph.parameters[index], self.sizes[index]
            rounds = parameter.bf16_copy and kind != "embedding"
            # A weight in both forms is nearly always an embedding that is also the head.
            is_plain = not (rounds and (parameter.only_in_bf16 or index in self._looked_up))
            before = reads.get(index, ReadBytes(0, 0))
            reads[index] = ReadBytes(
                max(before.plain, size * is_plain), max(before.rounded, size / 2 * rounds)
            )
        backward = [op for op in own if op.needs_grad]
        trained = {p for op in backward for p in op.parameters if self.graph.parameters[p].trainable}
        return Segment(ops, reads, trained, bool(backward))


def live_bytes(segment: Segment, whole: set[int]) -> float:
    """Returns what a segment's weights take while it runs. The `whole` ones need only their bf16 copies."""
    return sum(read.rounded + read.plain * (index not in whole) for index, read in segment.reads.items())
