"""Follows the gathered weights and the gradients of a sharded stage through the passes of a step."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from autostage.api.documents.sharding import SMALL_ELEMENTS, padding, shard_dimension
from autostage.api.schedule.transfer_order import Pass
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.chain import Chain, ChunkStats
from autostage.placement.costs.collectives import ring_part
from autostage.placement.costs.segment_weights import Segment, live_bytes

Levels = NDArray[np.float64]
"""Bytes at each op of a chunk."""
_Visit = tuple[int, int]
"""A chunk, and the index of one of its segments."""


class ShardedPasses:
    """The memory and the traffic of one rank's weights, where a plan shards them and runs the graph."""

    def __init__(
        self, chain: Chain, config: ParallelConfig, chunks: Mapping[int, ChunkStats], passes: Sequence[Pass]
    ) -> None:
        self._chain, self._config, self._graph = chain, config, chain.graph
        self._sizes = chain.segment_weights.sizes
        self._segments = {
            chunk: chain.segment_weights.between(chain.op_index[stats.start], chain.op_index[stats.stop])
            for chunk, stats in chunks.items()
        }
        own = {op for segments in self._segments.values() for segment in segments for op in segment.ops}
        outside = (op for index, op in enumerate(self._graph.ops) if index not in own)
        self._tied = {p for op in outside for p in op.parameters if self._graph.parameters[p].trainable}
        self._whole = {p for p in range(len(self._sizes)) if self._shards_of(p) == 1}
        self._each_pass = config.shard_level != "optimizer"
        visits = {step: self._visits(step) for step in passes}
        self._order = [visit for visit, _ in groupby(visit for own in visits.values() for visit in own)]
        self._following = _following(visits)
        self._resting: dict[tuple[int, bool], float] = {}
        self._gradients = cache(self._gradient_levels)
        self._gathered = cache(self._gathered_levels)

    @property
    def resting_bytes(self) -> float:
        """The gradients between the passes that `run` has had so far and the next."""
        return sum(self._resting.values())

    def run(self, step: Pass) -> Levels:
        """Returns the gradients during the next pass, and the weights that are gathered for it alone."""
        chunk, kind, microbatch = step
        levels = self._gathered(chunk, kind, self._following[step])
        if kind == "F":
            return levels + self.resting_bytes
        is_first, is_last = microbatch == 0, microbatch == self._config.microbatches - 1
        gradients, resting = self._gradients(chunk, kind, is_first, is_last)
        self._resting.pop((chunk, kind == "W"), None)
        levels = levels + gradients + self.resting_bytes
        self._resting[chunk, kind == "W"] = resting
        return levels

    def sent_bytes(self) -> float:
        config, everything = self._config, [s for segments in self._segments.values() for s in segments]
        if config.shard_level == "weights":
            # A segment that comes back after one other has stayed, as the one to be prefetched.
            fresh = (visit for at, visit in enumerate(self._order) if at < 2 or visit != self._order[at - 2])
            each = cache(lambda chunk, index: self._gathering_bytes([self._segments[chunk][index]]))
            total = sum(each(*visit) for visit in fresh)
        else:
            total = self._gathering_bytes(everything)
        for index in set[int]().union(*(segment.trained for segment in everything)):
            shards, size = self._shards_of(index), self._sizes[index]
            scatters = (
                config.microbatches * sum(index in s.trained for s in everything) if self._each_pass else 1
            )
            copies = config.dims.gradient_ranks // shards // (config.expert if self._is_expert(index) else 1)
            copies *= 2 if index in self._tied else 1  # Tied weights nearly always join two stages.
            total += scatters * ring_part(shards) * size + 2 * ring_part(copies) * size / shards
        return total

    def _gathering_bytes(self, segments: Sequence[Segment]) -> float:
        sizes: dict[int, float] = {}
        for index, read in (item for segment in segments for item in segment.reads.items()):
            sizes[index] = max(sizes.get(index, 0), read.gathered)
        return sum(ring_part(self._shards_of(index)) * size for index, size in sizes.items())

    def _is_expert(self, parameter: int) -> bool:
        return self._graph.parameters[parameter].stacks_experts

    def _shards_of(self, parameter: int) -> int:
        if parameter in self._tied:
            return 1
        return self._config.expert_shard_ranks if self._is_expert(parameter) else self._config.shard_ranks

    def _visits(self, step: Pass) -> list[_Visit]:
        segments = [(index, s) for index, s in enumerate(self._segments[step.chunk]) if s.reads]
        if step.kind == "F":
            return [(step.chunk, index) for index, _ in segments]
        return [(step.chunk, index) for index, s in reversed(segments) if s.has_backward and step.kind != "W"]

    def _gathered_levels(self, chunk: int, kind: str, following: tuple[_Visit, ...]) -> Levels:
        segments = self._segments[chunk]
        first = segments[0].ops.start
        levels = np.zeros(segments[-1].ops.stop - first)
        if self._config.shard_level != "weights":
            return levels
        own = self._visits(Pass(chunk, kind, 0))
        ahead = [*own, *(visit for visit in following if [visit] != own[-1:])]
        sizes = [live_bytes(self._segments[at][index], self._whole) for at, index in ahead]
        # Without weights of its own, a segment runs beside those of the one before and the next.
        levels += sum(sizes[:2]) if not own else 0
        for position, (_, index) in enumerate(own):
            ops = segments[index].ops
            onwards = slice(ops.start - first, None) if kind == "F" else slice(None, ops.stop - first)
            levels[onwards] = sum(sizes[position : position + 2])
        return levels

    def _gradient_levels(self, chunk: int, kind: str, is_first: bool, is_last: bool) -> tuple[Levels, float]:
        """Returns the levels of the gradients that this kind of pass makes, and what they take after it."""
        segments, sizes = self._segments[chunk], self._sizes
        first, passing = segments[0].ops.start, self._chain.activations.weight_gradients[True]
        makes = [{op: self._made_by(op, kind) for op in segment.ops} for segment in segments]
        trained = [set[int]().union(*made.values()) for made in makes]
        everything = set[int]().union(*trained)
        reduced = everything - self._whole if self._each_pass and not is_first else set()
        whole = set() if is_first else everything - reduced
        held = sum(sizes[p] for p in whole) + sum(sizes[p] / self._shards_of(p) for p in reduced)
        levels, leaving = np.zeros(segments[-1].ops.stop - first), 0.0
        for index in reversed(range(len(segments))):
            for op, made in reversed(makes[index].items()):
                new = sum(sizes[p] for p in made - whole)
                held, whole = held + new, whole | made if new else whole
                # An op's own are among its temporaries, unless it adds them in place.
                levels[op - first] = held + leaving - min(new, passing[op] * (kind != "W"))
            due = trained[index] - self._whole
            if not self._each_pass:
                due = due.difference(*trained[:index]) if is_last else set()
            # The reduce-scatter holds the whole gradients, and makes a shard's first term or one more.
            leaving = sum(sizes[p] * (1 + (p in reduced) / self._shards_of(p)) for p in due)
            held += sum(sizes[p] * ((p not in reduced) / self._shards_of(p) - 1) for p in due)
            whole, reduced, op = whole - due, reduced | due, segments[index].ops.start
            packing = sum(sizes[p] for p in due if self._is_packed(p))
            levels[op - first] = max(levels[op - first], held + leaving + packing - passing[op])
        return levels, held

    def _made_by(self, index: int, kind: str) -> set[int]:
        op = self._graph.ops[index]
        if not op.needs_grad or (kind != "B" and (kind == "W") != (op.deferred_input_bytes is not None)):
            return set()
        return {p for p in op.parameters if self._graph.parameters[p].trainable}

    def _is_packed(self, index: int) -> bool:
        """Whether the gradient is copied into its message."""
        parameter, shards = self._graph.parameters[index], self._shards_of(index)
        shape = list(parameter.shape)
        if shape and parameter.stacks_experts:
            shape[0] //= self._config.expert
        is_uneven = shard_dimension(shape, shards) or padding(shape, shards, 0)
        return parameter.elements < SMALL_ELEMENTS or bool(is_uneven)


def _following(visits: Mapping[Pass, list[_Visit]]) -> dict[Pass, tuple[_Visit, ...]]:
    """Returns, for each pass, the next two segments that the later passes enter."""
    following, ahead = {}, list[_Visit]()
    for step in reversed(list(visits)):
        following[step] = tuple(ahead)
        ahead = [visit for visit, _ in groupby([*visits[step][:2], *ahead])][:2]
    return following
