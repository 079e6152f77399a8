"""The engine for plans that run the traced program, on one stage or several."""

from collections.abc import Iterator
from functools import partial

import torch

from autostage.api.errors import UserError
from autostage.api.schedule.plan_check import check
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.export.lowering import attribute
from autostage.runtime.capture.program import Program
from autostage.runtime.data.batch import Batch
from autostage.runtime.distributed.weight_hooks import WeightHooks
from autostage.runtime.parallel.chunks.wiring import wire
from autostage.runtime.parallel.engine import EngineSetup
from autostage.runtime.parallel.grad_sync.post_backward import PostBackwardAllReduce
from autostage.runtime.parallel.model_parallel import ModelParallel
from autostage.runtime.parallel.named_values import ValueLog, finished_values, pass_of_terms
from autostage.runtime.parallel.pipeline.evaluation import PipelineEvaluation
from autostage.runtime.parallel.pipeline.program_division import ProgramDivision
from autostage.runtime.parallel.pipeline.runner import ScheduleRunner
from autostage.runtime.parallel.pipeline.stage_chunks import StageChunks
from autostage.runtime.parallel.pipeline.stage_state import StageState
from autostage.runtime.parallel.pipeline.step_inputs import StepInputs
from autostage.runtime.tracer.callback_guard import CallbackGuard
from autostage.runtime.tracer.graph_constants import GraphConstants
from autostage.runtime.weights.initial_state import InitialState


class PipelineEngine:
    """The `Engine` for plans that run chunks of the traced graph. It holds only its stage's weights."""

    def __init__(self, setup: EngineSetup, initial: InitialState) -> None:
        self._parallel, self._plan = setup.parallel, setup.parallel.plan
        plan, parallel = self._plan, self._parallel
        steps = check(plan)[parallel.stage]
        self.model, self.identity = initial.model, initial.identity
        CallbackGuard(setup.training, self.model)
        self._program = program = setup.trace(self.model)
        dataflow = Dataflow(program)
        self._model_parallel = model_parallel = ModelParallel(dataflow, parallel)
        wiring = wire(dataflow, plan)
        state = StageState(self.model, dataflow, plan, model_parallel)
        evaluation = None
        if setup.training.eval_dataset is not None:
            evaluation = PipelineEvaluation(setup, self.model, state.stages, model_parallel)
        self.local, shards = state.allocate(initial, parallel, evaluation.own_names if evaluation else ())
        for traced in (program, *([evaluation.program] if evaluation else [])):
            self._refresh_constants(traced)
        initial.fill(self.local)

        self._constants = GraphConstants(setup.training, self.model)
        self._post_backward = PostBackwardAllReduce(self.local, setup.grad_sync, state.summed)
        self._hooks = WeightHooks(self.model, self.local, setup.spec.training)
        self._inputs = StepInputs(setup, dataflow, self.model)
        self._division = ProgramDivision(setup, self.model, dataflow, self.local.tensors)
        rewrites = [*self._division.rewrites, *model_parallel.rewrites]
        cuts = [cut for cut in dataflow.legal_cuts if cut not in model_parallel.inner_cuts]
        self._weights, stages = StageChunks(setup, wiring, state, rewrites, cuts).bind(
            self.local, shards, steps
        )
        self._schedule = ScheduleRunner(steps, stages, wiring, parallel)
        self._evaluation = evaluation
        self._log = ValueLog(parallel, True, partial(finished_values, program.values))
        self.evaluation_log = ValueLog(
            parallel, False, partial(finished_values, evaluation.program.values if evaluation else None)
        )

    def warm_up(self, microbatches: list[Batch] | None) -> None:
        inputs, shapes = self._inputs.of(microbatches)
        with self._weights.warming_up():
            self._schedule.warm_up(inputs, shapes[0])

    def accumulate(self, microbatches: list[Batch] | None) -> torch.Tensor:
        self._require_constants()
        plan, prepared = self._plan, self._inputs.of(microbatches)
        with self._hooks.step():
            with self._division.step(), self._weights.step():
                losses = self._schedule.run(*prepared)
            self._post_backward.run()
            self._model_parallel.sum_gradients(self.local.tensors)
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
        return self._evaluation.run(self._weights, batches, self.evaluation_log)

    def _require_constants(self) -> None:
        if name := self._constants.first_changed():
            raise UserError(
                f"`{name:.100}` has changed, and this plan runs a traced graph, which holds its "
                "first value; set training.fuse to false, and pin all degrees in parallelism to 1",
                "CannotSplit",
            )

    def _refresh_constants(self, program: Program) -> None:
        for node, path in program.attribute_paths.items():
            program.constants[node] = attribute(self.model, path).detach()
