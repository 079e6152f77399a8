"""A stage whose weights are sharded, at one of three levels.

optimizer   The weights are gathered once in a step, and whole gradients accumulate until their last term.
gradients   As before, but each backward pass reduce-scatters its gradients, segment by segment.
weights     As before, but each pass also gathers each segment, and frees it afterwards.

FSDP2 follows calls of modules, which a chunk does not have. It also copies all weights and gradients through
flat buffers, and takes one dtype for each group of weights.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise

from autostage.api.schedule.transfer_order import Pass
from autostage.runtime.capture.program import Program
from autostage.runtime.cuda.nccl import copy_from_first
from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.parallel.chunks.chunk import ChunkModule
from autostage.runtime.parallel.chunks.stage_weights import StageWeights
from autostage.runtime.parallel.chunks.weight_copies import WeightCopies
from autostage.runtime.parallel.sharding.gathering import Gathering, SegmentGather, WeightTable
from autostage.runtime.parallel.sharding.reduction import GradientReduction
from autostage.runtime.parallel.sharding.sharded_chunk import ShardedChunk
from autostage.runtime.parallel.sharding.shards import ShardedWeight


class ShardedStage(StageWeights):
    """Gathers a stage's weights for its passes, and leaves the mean gradients in the shards."""

    def __init__(
        self,
        local: LocalState,
        shards: Mapping[str, ShardedWeight],
        chunks: Mapping[int, ChunkModule],
        passes: Sequence[Pass],
    ) -> None:
        """`passes` are those of this rank in one step, in their order."""
        super().__init__(local.tensors, WeightCopies(()))
        self._parallel = parallel = local.parallel
        self._shards, self._by_segment = shards, parallel.plan.shard_level == "weights"
        copies = {shard: parallel.copy_group(local.ranks_per_copy(name)) for name, shard in shards.items()}
        # The copies start equal even if the factory drew from a generator that nothing seeds.
        for shard, group in copies.items():
            if group.size() > 1:
                copy_from_first(shard.values, group)
        self._gathering = Gathering(parallel, self._by_segment)
        self._reduction = GradientReduction(parallel, copies, parallel.plan.shard_level != "optimizer")
        self.chunks = self._follow(chunks, trains=True)
        self._parameters = set(local.parameters)
        self._reads = [set(reads.names) for chunk in chunks.values() for reads in chunk.reads]
        first = (self.chunks[chunk] for chunk, kind, microbatch in passes if (kind, microbatch) == ("F", 0))
        self._forward_order = [segment for chunk in first for segment in chunk.segments]
        self._order: list[SegmentGather] = []
        self._terms = Counter[ShardedWeight]()
        for chunk, kind, _ in passes:
            segments = self.chunks[chunk].segments
            if kind == "F":
                self._order += segments
            elif kind != "W":
                self._order += [segment for segment in reversed(segments) if segment.has_backward]
                self._terms.update(weight.shard for segment in segments for weight in segment.trained)

    @contextmanager
    def step(self) -> Iterator[None]:
        with self._reduction.step(self._terms), self._gathering.over(self._order):
            yield

    def warming_up(self) -> AbstractContextManager[None]:
        return self._gathering.over(self._forward_order, repeats=True)

    def evaluating(self, chunks: Mapping[int, ChunkModule]) -> AbstractContextManager[None]:
        followed = self._follow(chunks, trains=False).values()
        return self._gathering.over((s for chunk in followed for s in chunk.segments), repeats=True)

    def evaluation_cuts(self, program: Program, span: range, possible: Iterable[int]) -> list[int]:
        """Starts a segment wherever the weights read so far are no longer those of one in training."""
        cuts, read = [], set[str]()
        inner = sorted(cut for cut in possible if span.start < cut < span.stop)
        for start, stop in pairwise([span.start, *inner, span.stop]):
            names = {program.state[node] for node in program.state_in(start, stop)} & self._parameters
            if read and not names <= read and not any(read | names <= known for known in self._reads):
                cuts.append(start)
                read = set()
            read |= names
        return cuts

    def _follow(self, chunks: Mapping[int, ChunkModule], trains: bool) -> dict[int, ShardedChunk]:
        """Binds the chunks. At the level `weights`, segments that read one weight each gather their own."""
        everything = [] if self._by_segment else [reads for chunk in chunks.values() for reads in chunk.reads]
        shared, followed = WeightTable(everything, self._shards, self.state, trains), {}
        for index, chunk in chunks.items():
            segments = [
                SegmentGather(
                    reads,
                    WeightTable([reads], self._shards, self.state, trains) if self._by_segment else shared,
                )
                for reads in chunk.reads
            ]
            followed[index] = ShardedChunk(segments, self._gathering, self._reduction, self._parallel)
            chunk.bind(self.state, source=followed[index])
        return followed
