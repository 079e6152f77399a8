"""Decides which weights a rank holds, what averages their gradients, and puts them on its device."""

from collections import Counter
from collections.abc import Collection

from torch import nn

from autostage.api.documents.plan import Plan
from autostage.api.resources.job import SPLIT_BACKWARD_SCHEDULES
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.sparse_gradients import sparse_weights
from autostage.runtime.capture.program import Program
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.model.deferred_init import state_tensors
from autostage.runtime.parallel.chunks.label_counts import buffers_for_counts
from autostage.runtime.parallel.model_parallel import ModelParallel
from autostage.runtime.parallel.sharding.shards import ShardedWeight, shard_weights
from autostage.runtime.weights.initial_state import InitialState


class StageState:
    """Where each of the model's weights and buffers is, under a plan that runs the graph.

    A trained weight is sharded, or under DDP, or else `summed` by `PostBackwardAllReduce`. Those three sets
    of names are the same on all ranks.
    """

    def __init__(self, model: nn.Module, dataflow: Dataflow, plan: Plan, division: ModelParallel) -> None:
        program = dataflow.program
        self._model, self._division = model, division
        self._reads = [_names_in(program, chunk.start, chunk.stop) for chunk in plan.chunks]
        self.stages = {name: set[int]() for name in state_tensors(model)}
        """The stages that read each tensor in training."""
        for chunk, names in zip(plan.chunks, self._reads, strict=True):
            for name in names:
                self.stages[name].add(chunk.stage)
        for name in buffers_for_counts(program):
            self.stages[name].add(0)
        trained = {name for node, name in program.state.items() if node in dataflow.needs_grad}
        sparse = sparse_weights(model, program)
        self._sharded = self._shardable(plan, trained) - sparse if plan.sharded else set()
        self._under_ddp = set[str]()
        if plan.dims.gradient_ranks > 1 and not (plan.sharded or plan.schedule in SPLIT_BACKWARD_SCHEDULES):
            readers = Counter(name for names in self._reads for name in names)
            self._under_ddp = (
                {name for name in trained if readers[name] == 1} - sparse - division.expert_weights
            )
        self.summed = trained - self._sharded - self._under_ddp

    def under_ddp(self, chunk: int) -> list[str]:
        return [name for name in self._reads[chunk] if name in self._under_ddp]

    def allocate(
        self, initial: InitialState, parallel: ParallelContext, extra: Collection[str]
    ) -> tuple[LocalState, dict[str, ShardedWeight]]:
        """Returns the rank's tensors, without values yet, and those that are shards.

        It holds the `extra` ones even if its stage does not train with them.
        """
        stages = {name: sorted(readers or {0}) for name, readers in self.stages.items()}
        tensors = state_tensors(self._model).items()
        own = {name: tensor for name, tensor in tensors if parallel.stage in stages[name] or name in extra}
        local = LocalState(parallel, own, stages, self._division.splits, self._division.expert_weights)
        initial.allocate([tensor for name, tensor in own.items() if name not in self._sharded], local)
        if not parallel.plan.sharded:
            return local, {}
        names = [name for name in own if name in self._sharded]
        return local, shard_weights(local, names, lambda weight: initial.allocate([weight], local))

    def _shardable(self, plan: Plan, trained: set[str]) -> set[str]:
        """Leaves out weights that several stages train, and experts that need no further division."""
        whole = {name for name in trained if len(self.stages[name]) > 1}
        if plan.shard_ranks <= plan.expert:
            whole |= self._division.expert_weights
        return {
            name for name, weight in self._model.named_parameters() if weight.ndim and weight.numel()
        } - whole


def _names_in(program: Program, start: int, stop: int) -> list[str]:
    return [program.state[node] for node in program.state_in(start, stop)]
