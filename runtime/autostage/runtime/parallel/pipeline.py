"""The engine for plans that run the traced program: pipelines and tensor parallelism."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from autostage.api.plan_check import check
from autostage.runtime.capture.dataflow import Dataflow
from autostage.runtime.capture.lowering import attribute
from autostage.runtime.capture.program import Program
from autostage.runtime.data.batch import Batch
from autostage.runtime.masked_means import reciprocal
from autostage.runtime.measuring.clock import Activity
from autostage.runtime.model.initial_state import InitialState
from autostage.runtime.model.weights import state_tensors
from autostage.runtime.parallel.chunk import Chunk, Shape
from autostage.runtime.parallel.engine import Setup
from autostage.runtime.parallel.fragments import Rewrite
from autostage.runtime.parallel.label_counts import LabelCounter
from autostage.runtime.parallel.pipeline_evaluation import PipelineEvaluation
from autostage.runtime.parallel.replicas import replicated
from autostage.runtime.parallel.schedule import Schedule
from autostage.runtime.parallel.share import GradientSums, Share
from autostage.runtime.parallel.tensor_parallel import TensorParallel
from autostage.runtime.parallel.torch_stage import ChunkStage, Tensors
from autostage.runtime.parallel.weight_gradients import WeightGradients
from autostage.runtime.parallel.wiring import wire


class PipelineEngine:
    def __init__(self, setup: Setup, initial: InitialState) -> None:
        self._setup, self._groups, self._plan = setup, setup.groups, setup.groups.plan
        plan, groups = self._plan, self._groups
        steps = check(plan)[groups.stage]
        self.model, self.identity = initial.model, initial.identity
        self._program = program = setup.trace(self.model)
        self._dataflow = dataflow = Dataflow(program)
        self._wiring = wire(dataflow, plan)
        self._tensor = TensorParallel(dataflow, groups) if plan.tensor > 1 else None
        reads = [[program.state[node] for node in program.state_in(c.start, c.stop)] for c in plan.chunks]
        stages = {name: set[int]() for name in state_tensors(self.model)}
        for chunk, names in zip(plan.chunks, reads, strict=True):
            for name in names:
                stages[name].add(chunk.stage)
        evaluation = None
        if setup.training.eval_dataset is not None:
            evaluation = PipelineEvaluation(setup, self.model, stages, self._tensor)
        self.share = self._allocate(initial, {n: sorted(s or {0}) for n, s in stages.items()}, evaluation)

        trained = {name for node, name in program.state.items() if node in dataflow.needs_grad}
        wrapped = self._wrappable(trained, reads)
        own = [index for index, chunk in enumerate(plan.chunks) if chunk.stage == groups.stage]
        bound = {i: self._chunk(i, [name for name in reads[i] if name in wrapped]) for i in own}
        self._chunks = [chunk for chunk, _ in bound.values()]
        initial.fill(self.share)
        self._sums = GradientSums(self.share, trained - wrapped)
        built = {i: self._stage(*pair) for i, pair in bound.items()}
        self._schedule = Schedule(steps, built, self._wiring, groups)
        self._counter = LabelCounter(dataflow)
        self._evaluation = evaluation

    def rehearse(self, microbatches: list[Batch] | None) -> None:
        inputs, shapes = self._prepare(microbatches)
        self._schedule.rehearse(inputs[0] if inputs else (), shapes[0])

    def accumulate(self, microbatches: list[Batch] | None) -> float:
        plan, losses = self._plan, self._schedule.run(*self._prepare(microbatches))
        self._sums.run()
        return float(torch.stack(losses).float().mean()) / (plan.replicas * plan.tensor) if losses else 0.0

    def evaluate(self, batches: Iterator[tuple[Batch, int]] | None) -> Iterator[tuple[float, float]]:
        assert self._evaluation
        return self._evaluation.run(self.share, self._chunks, batches)

    def _prepare(self, microbatches: list[Batch] | None) -> tuple[Sequence[Tensors], list[Shape]]:
        plan, sizes = self._plan, self._program.sizes
        inputs, values = [], [sizes.values_at(plan.micro_batch_size)] * plan.microbatches
        if microbatches is not None:
            values = [sizes.values_of(batch, self._setup.layout.varying_extras) for batch in microbatches]
            scales = self._scales(microbatches, values).to(self._groups.device, torch.float32)
            inputs = [(*batch.to(self._groups.device).tensors, scales) for batch in microbatches]
        if self._setup.layout.lengths and len(plan.stages) > 1:
            header = torch.tensor(values)
            with self._groups.clock.doing(Activity.IDLE):
                dist.broadcast(header, group=self._groups.host_pipeline, group_src=0)
            values = [tuple(row) for row in header.tolist()]
        return inputs, [Shape(value) for value in values]

    def _scales(self, microbatches: list[Batch], values: list[tuple[int, ...]]) -> torch.Tensor:
        """What each masked total is multiplied by, given that micro-batches and replicas are averaged."""
        counts = torch.stack(list(map(self._counter, microbatches, values))).sum(0)
        if self._plan.replicas > 1 and self._counter.means:
            counts = counts.to(self._groups.device)
            with self._groups.clock.doing(Activity.IDLE):
                dist.all_reduce(counts, group=self._groups.replicas)
        return reciprocal(counts) * (self._plan.microbatches * self._plan.replicas)

    def _allocate(
        self, initial: InitialState, stages: dict[str, list[int]], evaluation: PipelineEvaluation | None
    ) -> Share:
        groups, tensors = self._groups, state_tensors(self.model)
        extra = evaluation.own_names if evaluation else set()
        own = [name for name in tensors if groups.stage in stages[name] or name in extra]
        splits = self._tensor.splits if self._tensor else {}
        initial.allocate([tensors[name] for name in own], splits)
        for program in (self._program, *([evaluation.program] if evaluation else [])):
            self._refresh_constants(program)
        return Share(groups, {name: tensors[name] for name in own}, stages, splits)

    def _refresh_constants(self, program: Program) -> None:
        for node, path in program.attribute_paths.items():
            program.constants[node] = attribute(self.model, path).detach()

    def _wrappable(self, trained: set[str], reads: list[list[str]]) -> set[str]:
        """The weights whose gradients DDP or FSDP exchanges. `GradientSums` takes the rest."""
        if self._plan.replicas == 1 or self._plan.schedule == "zero-bubble":
            return set()
        tensors, readers = state_tensors(self.model), Counter(name for names in reads for name in names)
        once = {name for name in trained if readers[name] == 1}
        return {name for name in once if tensors[name].ndim or not self._plan.sharded}

    def _chunk(self, index: int, wrapped: list[str]) -> tuple[Chunk, WeightGradients]:
        plan, groups = self._plan, self._groups
        recompute = plan.stages[groups.stage].recompute
        deferred = any("W" in action for action in plan.stages[groups.stage].actions)
        weight_gradients = WeightGradients(self._dataflow, deferred)
        rewrites: list[Rewrite] = [self._tensor] if self._tensor else []
        # It takes the linear layers out of compiled code, which only a schedule that defers them is worth.
        if not wrapped and not recompute and (deferred or not self._setup.speedups):
            rewrites.append(weight_gradients)
        inner_cuts = self._tensor.inner_cuts if self._tensor else set()
        chunk = Chunk(
            self._wiring,
            index,
            groups.device,
            self._setup.spec.training.precision,
            rewrites,
            [cut for cut in self._dataflow.legal_cuts if cut not in inner_cuts] if recompute else None,
            self._setup.speedups,
        )
        chunk.bind(self.share.tensors, wrapped)
        if wrapped and plan.sharded:
            fully_shard(chunk, mesh=groups.replica_mesh(), reshard_after_forward=False)
            for name, sharded in zip(wrapped, chunk.wrapped, strict=True):
                vars(sharded).update(vars(self.share.tensors[name]))  # An optimizer factory may read these.
                self.share.tensors[name] = sharded
        return chunk, weight_gradients

    def _stage(self, chunk: Chunk, weight_gradients: WeightGradients) -> ChunkStage:
        module: nn.Module = chunk
        if chunk.wrapped_names and not self._plan.sharded:
            module = replicated(chunk, self._groups)
        return ChunkStage(chunk, module, self._groups, weight_gradients.take_pending)
