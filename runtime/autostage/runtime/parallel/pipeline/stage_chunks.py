"""Builds the chunks of a rank's stage, and binds them to its weights."""

from collections.abc import Mapping, Sequence

from autostage.api.schedule.transfer_order import Pass, Transfer
from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.parallel.chunks.chunk import ChunkModule, segment_starts
from autostage.runtime.parallel.chunks.fragments import Rewrite
from autostage.runtime.parallel.chunks.recomputation import Recomputation
from autostage.runtime.parallel.chunks.stage_weights import StageWeights
from autostage.runtime.parallel.chunks.weight_copies import WeightCopies
from autostage.runtime.parallel.chunks.wiring import ChunkWiring
from autostage.runtime.parallel.engine import EngineSetup
from autostage.runtime.parallel.grad_sync.ddp import ReplicatedModule
from autostage.runtime.parallel.pipeline.stage_state import StageState
from autostage.runtime.parallel.pipeline.torch_stage import ChunkStage
from autostage.runtime.parallel.pipeline.weight_gradients import WeightGradients
from autostage.runtime.parallel.sharding.sharded_stage import ShardedStage
from autostage.runtime.parallel.sharding.shards import ShardedWeight


class StageChunks:
    """The chunks of this rank's stage, by their index in the plan."""

    def __init__(
        self,
        setup: EngineSetup,
        wiring: ChunkWiring,
        state: StageState,
        rewrites: Sequence[Rewrite],
        legal_cuts: Sequence[int],
    ) -> None:
        self._setup, self._state, parallel = setup, state, setup.parallel
        own = [index for index, chunk in enumerate(parallel.plan.chunks) if chunk.stage == parallel.stage]
        self._defers = any("W" in action for action in parallel.plan.stages[parallel.stage].actions)
        self._weight_gradients = {index: WeightGradients(wiring.dataflow, self._defers) for index in own}
        self._chunks = {index: self._chunk(wiring, index, rewrites, legal_cuts) for index in own}

    def bind(
        self, local: LocalState, shards: Mapping[str, ShardedWeight], steps: Sequence[Pass | Transfer]
    ) -> tuple[StageWeights, dict[int, ChunkStage]]:
        """Returns the weights that the chunks now read, and what runs each chunk's passes."""
        parallel, chunks, stages = self._setup.parallel, self._chunks, {}
        if parallel.plan.sharded:
            sharded = ShardedStage(local, shards, chunks, [step for step in steps if isinstance(step, Pass)])
            for index, chunk in chunks.items():
                take = self._weight_gradients[index].take_deferred
                stages[index] = ChunkStage(chunk, chunk, parallel, take, sharded.chunks[index])
            return sharded, stages
        copied = dict.fromkeys(name for chunk in chunks.values() for name in chunk.copied_names)
        weights = StageWeights(local.tensors, WeightCopies(copied, parallel.plan.streams))
        for index, chunk in chunks.items():
            chunk.bind(weights.state, wrapped := self._state.under_ddp(index))
            module = ReplicatedModule(chunk, parallel, self._setup.grad_sync) if wrapped else chunk
            stages[index] = ChunkStage(chunk, module, parallel, self._weight_gradients[index].take_deferred)
        return weights, stages

    def _chunk(
        self, wiring: ChunkWiring, index: int, rewrites: Sequence[Rewrite], legal_cuts: Sequence[int]
    ) -> ChunkModule:
        setup, parallel, plan = self._setup, self._setup.parallel, self._setup.parallel.plan
        recompute = plan.stages[parallel.stage].recompute
        # The rewrite takes linear layers out of compiled code, which pays only if they are deferred, or
        # if the code may stay eager and must then be what was planned.
        may_be_eager = not setup.speedups or setup.speedups.is_optional
        if not self._state.under_ddp(index) and (self._defers or may_be_eager):
            rewrites = [*rewrites, self._weight_gradients[index]]
        return ChunkModule(
            wiring,
            index,
            parallel.device,
            setup.spec.training.precision,
            rewrites,
            segment_starts(plan.chunks[index], legal_cuts) if recompute or plan.sharded else (),
            setup.speedups,
            Recomputation(wiring.dataflow, plan.chunks[index], parallel.device) if recompute else None,
        )
