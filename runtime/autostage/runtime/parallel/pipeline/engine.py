"""The engine for plans that run the traced program: pipelines and tensor parallelism."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist

from autostage.api.errors import UserError
from autostage.api.resources.job import SPLIT_BACKWARD_SCHEDULES
from autostage.api.schedule.plan_check import check
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.sparse_gradients import sparse_weights
from autostage.runtime.capture.export.lowering import attribute
from autostage.runtime.capture.program import Program
from autostage.runtime.cuda.devices import send_to
from autostage.runtime.data.batch import Batch
from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.distributed.weight_hooks import WeightHooks
from autostage.runtime.model.deferred_init import state_tensors
from autostage.runtime.parallel.chunks.chunk import ChunkModule, MicroBatchSizes, segment_starts
from autostage.runtime.parallel.chunks.fragments import Rewrite
from autostage.runtime.parallel.chunks.label_counts import LabelCounter, buffers_for_counts
from autostage.runtime.parallel.chunks.recomputation import Recomputation
from autostage.runtime.parallel.chunks.sharded_stage import ShardedStage
from autostage.runtime.parallel.chunks.stage_weights import StageWeights
from autostage.runtime.parallel.chunks.weight_copies import WeightCopies
from autostage.runtime.parallel.chunks.wiring import wire
from autostage.runtime.parallel.engine import EngineSetup
from autostage.runtime.parallel.grad_sync.ddp import ReplicatedModule
from autostage.runtime.parallel.grad_sync.post_backward import PostBackwardAllReduce
from autostage.runtime.parallel.model_parallel import ModelParallel
from autostage.runtime.parallel.named_values import ValueLog, finished_values, pass_of_terms
from autostage.runtime.parallel.pipeline.evaluation import PipelineEvaluation
from autostage.runtime.parallel.pipeline.program_division import ProgramDivision
from autostage.runtime.parallel.pipeline.runner import ScheduleRunner
from autostage.runtime.parallel.pipeline.torch_stage import ChunkStage, Tensors
from autostage.runtime.parallel.pipeline.weight_gradients import WeightGradients
from autostage.runtime.timing.clock import Activity
from autostage.runtime.tracer.callback_guard import CallbackGuard
from autostage.runtime.tracer.graph_constants import GraphConstants
from autostage.runtime.weights.initial_state import InitialState


class PipelineEngine:
    """The `Engine` for plans that run chunks of the traced graph. It holds only its stage's weights."""

    def __init__(self, setup: EngineSetup, initial: InitialState) -> None:
        self._setup, self._parallel, self._plan = setup, setup.parallel, setup.parallel.plan
        plan, parallel = self._plan, self._parallel
        steps = check(plan)[parallel.stage]
        self.model, self.identity = initial.model, initial.identity
        CallbackGuard(setup.training, self.model)
        self._program = program = setup.trace(self.model)
        self._dataflow = dataflow = Dataflow(program)
        self._model_parallel = ModelParallel(dataflow, parallel)
        self._wiring = wire(dataflow, plan)
        reads = [[program.state[node] for node in program.state_in(c.start, c.stop)] for c in plan.chunks]
        stages = {name: set[int]() for name in state_tensors(self.model)}
        for chunk, names in zip(plan.chunks, reads, strict=True):
            for name in names:
                stages[name].add(chunk.stage)
        for name in buffers_for_counts(program):
            stages[name].add(0)
        evaluation = None
        if setup.training.eval_dataset is not None:
            evaluation = PipelineEvaluation(setup, self.model, stages, self._model_parallel)
        self.local = self._local_state({n: sorted(s or {0}) for n, s in stages.items()}, evaluation)

        trained = {name for node, name in program.state.items() if node in dataflow.needs_grad}
        exchanged = self._synced_by_ddp_or_sharding(trained, reads, stages) - sparse_weights(
            self.model, program
        )
        exchanged -= self._model_parallel.expert_weights
        sharded, splits = None, self.local
        to_shard = [name for name in self.local.tensors if name in exchanged] if plan.sharded else []
        initial.allocate([t for name, t in self.local.tensors.items() if name not in to_shard], splits)
        if plan.sharded:
            sharded = ShardedStage(self.local, to_shard, trained, lambda t: initial.allocate([t], splits))
        for traced in (program, *([evaluation.program] if evaluation else [])):
            self._refresh_constants(traced)
        initial.fill(self.local)
        self._constants = GraphConstants(setup.training, self.model)
        self._post_backward = PostBackwardAllReduce(self.local, setup.grad_sync, trained - exchanged)
        self._hooks = WeightHooks(self.model, self.local, setup.spec.training)
        self._counter = LabelCounter(dataflow, self.model)
        self._division = ProgramDivision(setup, self.model, dataflow, self.local.tensors)
        own = [index for index, chunk in enumerate(plan.chunks) if chunk.stage == parallel.stage]
        wrapped = {i: [name for name in reads[i] if name in exchanged and not sharded] for i in own}
        chunks = {i: self._chunk(i, under_ddp=bool(wrapped[i])) for i in own}
        self._weights = self._stage_weights([chunk for chunk, _ in chunks.values()], sharded, exchanged)
        built = {i: self._stage(*chunks[i], wrapped[i]) for i in own}
        self._schedule = ScheduleRunner(steps, built, self._wiring, parallel)
        self._evaluation = evaluation
        self._log = ValueLog(parallel, True, partial(finished_values, program.values))
        self.evaluation_log = ValueLog(
            parallel, False, partial(finished_values, evaluation.program.values if evaluation else None)
        )

    def warm_up(self, microbatches: list[Batch] | None) -> None:
        inputs, shapes = self._prepare(microbatches)
        with self._weights.step(reduces=False):
            self._schedule.warm_up(inputs, shapes[0])

    def accumulate(self, microbatches: list[Batch] | None) -> torch.Tensor:
        self._require_constants()
        plan, prepared = self._plan, self._prepare(microbatches)
        with self._hooks.step():
            with self._division.step(), self._weights.step():
                losses = self._schedule.run(*prepared)
            self._post_backward.run()
        self._log.clear()
        for index, terms in enumerate(self._schedule.terms if self._program.values.formulas else ()):
            terms, sizes = self._division.unscaled(terms), prepared[1][index].values
            self._log.add(index, pass_of_terms(self._program.values, terms, plan.micro_batch_size, sizes))
        if not losses:
            return torch.zeros((), device=self._parallel.device)
        return torch.stack(losses).float().mean() / plan.dims.devices_per_stage

    @property
    def has_named_values(self) -> bool:
        return bool(self._program.values.formulas)

    def take_named_values(self) -> dict[str, float]:
        return self._log.finish(self._log.gather())

    def evaluate(self, batches: Iterator[tuple[Batch, int]] | None) -> Iterator[tuple[float, float]]:
        assert self._evaluation
        self._require_constants()
        state = self._weights.for_evaluation(self._evaluation.only_in_bf16)
        return self._evaluation.run(state, batches, self.evaluation_log)

    def _require_constants(self) -> None:
        if variable := self._constants.first_changed():
            raise UserError(
                f"`{variable.name:.100}` has changed, and this plan runs a traced graph, which holds its "
                "first value; pin parallelism.stages, tensor and replicas to 1",
                "CannotSplit",
            )

    def _prepare(
        self, microbatches: list[Batch] | None
    ) -> tuple[Callable[[int], Tensors], list[MicroBatchSizes]]:
        plan, sizes, device = self._plan, self._program.sizes, self._parallel.device
        values = [sizes.values_at(plan.micro_batch_size)] * plan.microbatches
        if microbatches is not None:
            values = [sizes.values_of(batch, self._setup.layout.varying_extras) for batch in microbatches]
            scales = self._scales(microbatches, values)
        if (self._setup.layout.lengths or sizes.facts) and self._parallel.dims.stages > 1:
            header = torch.tensor(values)
            with self._parallel.clock.doing(Activity.IDLE):
                dist.broadcast(header, group=self._parallel.host_pipeline_group, group_src=0)
            values = [tuple(row) for row in header.tolist()]

        def inputs(index: int) -> Tensors:
            assert microbatches
            return (*microbatches[index].to(device).tensors, scales[index])

        return inputs, [MicroBatchSizes(value) for value in values]

    def _scales(self, microbatches: list[Batch], values: list[tuple[int, ...]]) -> torch.Tensor:
        """Returns the factors that turn each micro-batch's masked sums into its term of the batch's means.

        They allow for the later averaging over all passes.
        """
        plan, own = self._plan, torch.stack(list(map(self._counter, microbatches, values)))
        if self._setup.spec.training.micro_batch_size:
            return send_to(self._counter.reciprocals(own).float(), self._parallel.device)
        counts = send_to(own.sum(0), self._parallel.device)
        if plan.replicas > 1 and self._counter.means:
            with self._parallel.clock.doing(Activity.IDLE):
                dist.all_reduce(counts, group=self._parallel.replica_group)
        return (
            (self._counter.reciprocals(counts) * (plan.microbatches * plan.replicas)).float().expand_as(own)
        )

    def _local_state(self, stages: dict[str, list[int]], evaluation: PipelineEvaluation | None) -> LocalState:
        parallel, tensors = self._parallel, state_tensors(self.model)
        extra = evaluation.own_names if evaluation else set()
        own = [name for name in tensors if parallel.stage in stages[name] or name in extra]
        splits = self._model_parallel.splits
        return LocalState(
            parallel,
            {name: tensors[name] for name in own},
            stages,
            splits,
            self._model_parallel.expert_weights,
        )

    def _refresh_constants(self, program: Program) -> None:
        for node, path in program.attribute_paths.items():
            program.constants[node] = attribute(self.model, path).detach()

    def _synced_by_ddp_or_sharding(
        self, trained: set[str], reads: list[list[str]], stages: dict[str, set[int]]
    ) -> set[str]:
        """The weights that DDP or sharding manages. `PostBackwardAllReduce` takes the other trained ones."""
        if self._plan.sharded:
            weights = self.model.named_parameters()
            return {name for name, weight in weights if len(stages[name]) == 1 and weight.ndim}
        if self._plan.dims.gradient_ranks == 1 or self._plan.schedule in SPLIT_BACKWARD_SCHEDULES:
            return set()
        readers = Counter(name for names in reads for name in names)
        return {name for name in trained if readers[name] == 1}

    def _chunk(self, index: int, under_ddp: bool) -> tuple[ChunkModule, WeightGradients]:
        plan, parallel = self._plan, self._parallel
        recompute = plan.stages[parallel.stage].recompute
        deferred = any("W" in action for action in plan.stages[parallel.stage].actions)
        weight_gradients = WeightGradients(self._dataflow, deferred)
        rewrites: list[Rewrite] = [*self._division.rewrites, *self._model_parallel.rewrites]
        # The rewrite takes linear layers out of compiled code, which pays only if they are deferred.
        if not under_ddp and not recompute and (deferred or not self._setup.speedups):
            rewrites.append(weight_gradients)
        inner_cuts = self._model_parallel.inner_cuts
        legal_cuts = (cut for cut in self._dataflow.legal_cuts if cut not in inner_cuts)
        chunk = ChunkModule(
            self._wiring,
            index,
            parallel.device,
            self._setup.spec.training.precision,
            rewrites,
            segment_starts(plan.chunks[index], legal_cuts) if recompute else (),
            self._setup.speedups,
            Recomputation(self._dataflow, plan.chunks[index], parallel.device) if recompute else None,
        )
        return chunk, weight_gradients

    def _stage_weights(
        self, chunks: list[ChunkModule], sharded: ShardedStage | None, exchanged: set[str]
    ) -> StageWeights:
        state = self._program.state
        only_in_bf16 = {name for node, name in state.items() if node in self._dataflow.only_in_bf16}
        gathered = only_in_bf16 & exchanged if sharded else set()
        copied = dict.fromkeys(
            name for chunk in chunks for name in chunk.copied_names if name not in gathered
        )
        return StageWeights(self.local.tensors, WeightCopies(copied, self._plan.streams), sharded, gathered)

    def _stage(self, chunk: ChunkModule, weight_gradients: WeightGradients, wrapped: list[str]) -> ChunkStage:
        chunk.bind(self._weights.state, wrapped)
        module = ReplicatedModule(chunk, self._parallel, self._setup.grad_sync) if wrapped else chunk
        return ChunkStage(chunk, module, self._parallel, weight_gradients.take_pending)
