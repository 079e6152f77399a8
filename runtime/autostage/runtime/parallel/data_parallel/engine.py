"""The engine for one-stage plans. It runs the user's module itself, alone or under DDP or FSDP."""

import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from autostage.api.errors import UserError
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.sharding_units import replaceable_by_bf16, sharding_units
from autostage.runtime.capture.analysis.sparse_gradients import may_make_sparse_gradients, sparse_weights
from autostage.runtime.capture.program import Program
from autostage.runtime.capture.program import value as traced_value
from autostage.runtime.compile.modules import compile_blocks
from autostage.runtime.data.batch import Batch
from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.distributed.weight_hooks import WeightHooks
from autostage.runtime.model.deferred_init import build_deferred, state_tensors
from autostage.runtime.model.masked_means import MeanTerms
from autostage.runtime.model.recompute import recompute_blocks
from autostage.runtime.parallel.chunks.weight_copies import WeightCopies
from autostage.runtime.parallel.data_parallel.batch_division import BatchDivision
from autostage.runtime.parallel.data_parallel.module_loss import ModuleLoss
from autostage.runtime.parallel.data_parallel.module_values import ModuleValues
from autostage.runtime.parallel.data_parallel.replicated_loss import ReplicatedLoss
from autostage.runtime.parallel.data_parallel.sharded_branches import ShardedBranches, cannot_shard
from autostage.runtime.parallel.data_parallel.sharded_module import equalise_copies, shard_module
from autostage.runtime.parallel.data_parallel.traced_loss import TracedLoss
from autostage.runtime.parallel.engine import EngineSetup
from autostage.runtime.parallel.grad_sync.post_backward import PostBackwardAllReduce
from autostage.runtime.timing.clock import Activity
from autostage.runtime.tracer.callback_guard import CallbackGuard
from autostage.runtime.tracer.describe import NO_GRAPH_FINGERPRINT
from autostage.runtime.tracer.graph_constants import GraphConstants
from autostage.runtime.tracer.trace import capture_evaluation, evaluating, evaluation_layout
from autostage.runtime.user_code.frames import blame_user, user_line
from autostage.runtime.user_code.plain_numbers import HeldNumber, numbers_in
from autostage.runtime.user_code.seeding import HostRandomState
from autostage.runtime.user_code.stale_models import relinking_copies
from autostage.runtime.weights.initial_state import InitialState


class DataParallelEngine:
    """The `Engine` for plans in which each rank computes the whole model."""

    def __init__(self, setup: EngineSetup, initial: InitialState) -> None:
        self.model, self.identity = initial.model, initial.identity
        self._setup, self._parallel, self._plan = setup, setup.parallel, setup.parallel.plan
        plan = self._plan
        self._is_divided = plan.replicas * plan.microbatches > 1 and not setup.spec.training.micro_batch_size
        self._dataflow, self._traced = None, plan.fingerprint != NO_GRAPH_FINGERPRINT
        if self._traced and (plan.replicas * plan.microbatches > 1 or setup.speedups):
            self._dataflow = Dataflow(self._trace())
        self._division = BatchDivision(setup, self.model, self._dataflow, self._forward_only)
        self._branches: ShardedBranches | None = None
        graph = self._graph_to_run()
        self._values = ModuleValues(setup, self.model, lambda: setup.layout, trains=True)
        self._evaluation_values = ModuleValues(
            setup, self.model, partial(evaluation_layout, setup.training, setup.spec), trains=False
        )
        self.evaluation_log, self._has_evaluated = self._evaluation_values.log, False
        self._follow_values(runs_graph=graph is not None)
        numbers, self._guard = self._numbers_in_graph(), CallbackGuard(setup.training, self.model)
        root = self._build(initial, compile_modules=graph is None)
        self._root = root
        self._loss: nn.Module = root
        tensors = state_tensors(self.model)
        self.local = LocalState(self._parallel, tensors, {name: [0] for name in tensors})
        initial.fill(self.local)
        equalise_copies(self.local)
        rewrites = self._division.rewrites
        self._traced_loss = root.traced = (
            TracedLoss(setup, graph, self.model, tensors, rewrites) if graph else None
        )
        self._constants = GraphConstants(setup.training, self.model) if graph else None
        summed = self._weights_to_sum()
        self._post_backward = PostBackwardAllReduce(
            self.local, setup.grad_sync, summed, may_branch=not self._traced
        )
        self._hooks = WeightHooks(self.model, self.local, setup.spec.training)
        self._copies = WeightCopies(self._weights_to_copy())
        ignored = {tensors[name] for name in summed}
        if (
            plan.replicas > 1
            and not plan.sharded
            and {w for w in root.parameters() if w.requires_grad} - ignored
        ):
            self._loss = ReplicatedLoss(
                root, self._parallel, setup.grad_sync, self._may_leave_weights_unused(), ignored
            )
        self._traced_numbers = [number._replace(value=number.now()) for number in numbers]

    def warm_up(self, microbatches: list[Batch] | None) -> None:
        assert microbatches
        if self._traced_loss:
            self._traced_loss.warm_up(microbatches[0])
        elif self._watches_calls() or self._parallel.device.type == "cuda":
            # The first step compiles the blocks. This finds those with a mean, and any tensor on the host.
            self._division.count_by_running(microbatches[0])

    def accumulate(self, microbatches: list[Batch] | None) -> torch.Tensor:
        assert microbatches
        with self._hooks.step(), self._explaining_failures():
            return self._accumulate(microbatches)

    def _accumulate(self, microbatches: list[Batch]) -> torch.Tensor:
        losses, clock, weightings = [], self._parallel.clock, self._division.weightings(microbatches)
        if isinstance(self._loss, ReplicatedLoss):
            self._loss.begin_step()
        values = self._values
        values.log.clear()
        values.samples = self._plan.pass_sizes[self._parallel.replica * self._plan.microbatches]
        self._leave_graph_if_stale()
        weights = self._traced_loss.weights.step() if self._traced_loss else self._copies.inside(self.model)
        with self._division.step(), weights:
            for index, (batch, weighting) in enumerate(zip(microbatches, weightings, strict=True)):
                with self._exchanging(batch is microbatches[-1]):
                    with (
                        clock.doing(Activity.COMPUTE, f"0F{index}"),
                        weighting as terms,
                        blame_user("the forward pass"),
                    ):
                        loss = self._loss(batch, terms) * self._division.loss_factor
                        values.add_latest(index)
                    with clock.doing(Activity.COMPUTE, f"0B{index}"), self._timing_exchange(loss):
                        self._root.backward(loss)
                losses.append(loss.detach().float())
        self._finish_exchanges()
        if not self._traced:  # It may have replaced a buffer instead of writing to it.
            self.local.tensors.update(self.model.named_buffers())
        return torch.stack(losses).sum() / self._plan.replicas

    @property
    def has_named_values(self) -> bool:
        return bool(self._dataflow.program.named) if self._dataflow else self._values.has_seen_values

    def take_named_values(self) -> dict[str, float]:
        return self._values.log.finish(self._values.log.gather())

    def evaluate(self, batches: Iterator[tuple[Batch, int]] | None) -> Iterator[tuple[float, float]]:
        assert batches is not None
        values = self._root.values = self._evaluation_values
        if not values.uses_tape and (not self._traced or self._has_left_graph()):
            values.follow(None)
        with evaluating(self.model), torch.no_grad():
            for index, (batch, samples) in enumerate(batches):
                terms, values.samples = MeanTerms(), samples or 1
                with self._explaining_failures(), blame_user("evaluation"):
                    if not (self._has_evaluated or values.uses_tape):
                        self._trace_evaluation_if_needed(batch)
                    loss, self._has_evaluated = float(self._loss(batch, terms)), True
                if samples:
                    values.add_latest(index)
                counts = values.counts_of_loss(terms)
                yield loss, float(counts[0]) if samples and counts else samples
        self._root.values = self._values
        self._reshard()

    def _follow_values(self, runs_graph: bool) -> None:
        """Chooses how a step gets its named values. A whole batch's or a group's are taken as they are."""
        is_divided, program = self._is_divided, self._dataflow.program if self._dataflow else None
        if runs_graph or (is_divided and program and program.sizes.batch_symbol is not None):
            self._values.follow(program)
        elif is_divided and (program is None or program.named):
            self._values.follow(None)

    def _numbers_in_graph(self) -> list[HeldNumber]:
        """Returns the Python numbers that a formula may have taken in, as an annealed weight of a term."""
        training, program = self._setup.training, self._values.program
        if not ((program and program.named) or (self._traced and training.eval_dataset is not None)):
            return []
        held = numbers_in([training.loss, self.model])
        return [number for number in held if not isinstance(number.now(), torch.Tensor)]

    def _leave_graph_if_stale(self) -> None:
        """Takes the loss and its values from the module alone, once what the graph holds has changed."""
        program, is_stale = self._values.program, bool(self._constants and self._constants.first_changed())
        if not (self._has_left_graph(is_stale) if program and program.named else is_stale):
            return
        if self._traced_loss and self._setup.speedups:
            self._setup.speedups.note("it runs eagerly from now on, since what the loss reads has changed")
        self._traced_loss = self._root.traced = self._constants = None
        if program and program.named:
            self._values.follow(None, as_returned=not self._is_divided)

    def _has_left_graph(self, is_stale: bool = False) -> bool:
        """Whether any replica `is_stale`, or has changed such a number. It is a collective call."""
        changed = (number for number in self._traced_numbers if number.now() != number.value)
        has_left = torch.tensor(int(is_stale or not all(map(self._guard.is_callbacks_own, changed))))
        if self._plan.replicas > 1:
            with self._parallel.clock.doing(Activity.IDLE):
                dist.all_reduce(has_left, group=self._parallel.host_group)
        return bool(has_left)

    def _trace_evaluation_if_needed(self, batch: Batch) -> None:
        """Tries a pass first, so that a job without values is spared the trace."""
        values, setup = self._evaluation_values, self._setup
        self._division.count_by_running(batch)
        if not values.has_seen_values:
            return
        with relinking_copies(self.model, setup.training.model) as factory, ExitStack() as stack:
            stack.callback(HostRandomState.current().restore)
            stack.enter_context(torch.enable_grad())
            model = build_deferred(factory, setup.spec.training.seed).model
            values.follow(capture_evaluation(setup.training, setup.spec, model, None))

    def _watches_calls(self) -> bool:
        return self._division.has_means or self._values.watches_calls

    def _trace(self) -> Program:
        setup = self._setup
        with suppress(UserError):
            return setup.trace(self.model)
        # The plan's trace is of a deferred model, whose attributes may differ from the finished model's.
        with relinking_copies(self.model, setup.training.model) as factory:
            return setup.trace(build_deferred(factory, setup.spec.training.seed).model)

    def _finish_exchanges(self) -> None:
        with self._parallel.clock.doing(Activity.COMMUNICATION) if self._plan.replicas > 1 else nullcontext():
            if isinstance(self._loss, ReplicatedLoss):
                self._loss.end_step()
            if self._branches:
                self._branches.end_step()
        self._post_backward.run()
        if not self._traced and all(weight.grad is None for weight in self._root.parameters()):
            raise UserError(
                "no weight got a gradient in this step; compute the loss from the model's outputs, without "
                "detach(), item() or no_grad",
                "InvalidLoss",
            )

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        """Replaces those of torch's errors that blame the user's code for a limit of the plan."""
        try:
            yield
        except (UserError, RuntimeError) as error:
            text = str(error.__cause__ or error)
            if self._plan.sharded and "mixed torch.Tensor and DTensor" in text:
                line = user_line(traceback.extract_tb((error.__cause__ or error).__traceback__))
                raise cannot_shard(f"the model reads a block's weight outside of that block{line}") from error
            if "mark a variable ready only once" in text:
                raise UserError(
                    "a custom function runs a backward pass of its own, and did not in the first step; use "
                    "torch.utils.checkpoint, or pin parallelism.replicas to 1",
                    "CannotSplit",
                ) from error
            raise

    def _weights_to_sum(self) -> list[str]:
        """Returns the weights that FSDP leaves whole or DDP does not take, for `PostBackwardAllReduce`."""
        if not self._plan.sharded:
            is_unknown = self._plan.replicas > 1 and not self._traced
            if is_unknown and may_make_sparse_gradients(self.model, self._setup.training.loss):
                return [name for name, weight in self.local.parameters.items() if weight.requires_grad]
            return sorted(sparse_weights(self.model, self._dataflow.program if self._dataflow else None))
        weights = self.local.parameters
        whole = [name for name, w in weights.items() if w.requires_grad and not isinstance(w, DTensor)]
        if self._dataflow is None:
            return whole
        trained = {self._dataflow.program.state.get(node) for node in self._dataflow.needs_grad}
        return [name for name in whole if name in trained]

    def _weights_to_copy(self) -> set[str]:
        """Returns the weights that get one bf16 copy for the whole step.

        None do under FSDP, whose gathers are such copies, in compiled code, which fuses its casts, or with a
        single micro-batch.
        """
        plan = self._plan
        if self._dataflow is None or plan.sharded or self._setup.speedups or plan.microbatches == 1:
            return set()
        return replaceable_by_bf16(self._dataflow) & self.local.parameters.keys()

    def _graph_to_run(self) -> Dataflow | None:
        """Returns the traced graph if it is to run in the module's place, compiled or on streams.

        It cannot under FSDP, which gathers weights as the module calls its blocks, or if it was traced for
        another batch size only.
        """
        speedups, dataflow, plan = self._setup.speedups, self._dataflow, self._plan
        if not speedups:
            return None
        if dataflow and not plan.sharded:
            sizes = dataflow.program.sizes
            dimensions = self._setup.layout.batch_dimensions
            traced = (traced_value(dataflow.program.inputs[index]).shape[at] for index, at in dimensions)
            if sizes.batch_symbol is not None or all(size == plan.micro_batch_size for size in traced):
                return dataflow
        if plan.streams:
            speedups.note("it runs on one stream, since its traced graph does not cover this plan")
        return None

    def _build(self, initial: InitialState, compile_modules: bool) -> ModuleLoss:
        setup, plan = self._setup, self._plan
        if compile_modules and setup.speedups and setup.speedups.compiler:
            compile_blocks(setup.speedups.compiler, self.model, self._watches_calls)
        if plan.stages[0].recompute:
            recompute_blocks(self.model)
        root = ModuleLoss(self.model, setup, self._traced, self._values)
        if plan.sharded:
            units = sharding_units(self.model, self._dataflow)
            self._branches = shard_module(root, self.model, units, initial, self._parallel)
        else:
            initial.allocate(state_tensors(self.model).values())
        return root

    def _may_leave_weights_unused(self) -> bool:
        if self._dataflow is None:
            return True
        return not self._dataflow.needs_grad >= self._dataflow.program.trainable

    def _exchanging(self, last: bool) -> AbstractContextManager[Any]:
        """Turns the all-reduce between the weights' copies off for all micro-batches but the last."""
        # Without a graph the last may skip a block, whose earlier gradients FSDP would then leave out.
        if isinstance(self._root, FSDPModule) and self._plan.shards and self._traced:
            self._root.set_requires_all_reduce(last)
        return self._loss.no_sync() if isinstance(self._loss, ReplicatedLoss) and not last else nullcontext()

    def _timing_exchange(self, loss: torch.Tensor) -> AbstractContextManager[Any]:
        exchanges = isinstance(self._loss, ReplicatedLoss) and self._loss.require_backward_grad_sync
        return self._parallel.clock.exchanging_gradients(loss) if exchanges else nullcontext()

    def _forward_only(self, batch: Batch, terms: MeanTerms) -> None:
        try:
            with torch.no_grad(), blame_user("the forward pass"):
                self._loss(batch, terms)
        finally:
            self._reshard()

    def _reshard(self) -> None:
        """Frees the weights that FSDP keeps gathered after a forward pass, expecting a backward pass."""
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
