"""The engine for one-stage plans. It runs the user's module itself, alone or under DDP or FSDP."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from autostage.api.errors import UserError
from autostage.runtime.capture.dataflow import Dataflow
from autostage.runtime.capture.describe import WHOLE_FINGERPRINT
from autostage.runtime.capture.program import value as traced_value
from autostage.runtime.capture.trace import evaluating
from autostage.runtime.compiling.modules import compile_blocks
from autostage.runtime.data.batch import Batch
from autostage.runtime.masked_means import MeanTerms
from autostage.runtime.measuring.clock import Activity
from autostage.runtime.model.hollow import build_skeleton, state_tensors
from autostage.runtime.model.initial_state import InitialState
from autostage.runtime.parallel.blocks import recompute_blocks
from autostage.runtime.parallel.engine import Setup
from autostage.runtime.parallel.label_counts import LabelCounter
from autostage.runtime.parallel.mean_weights import weights_ahead, weights_on_the_way
from autostage.runtime.parallel.module_loss import ModuleLoss
from autostage.runtime.parallel.recompute import unchanged
from autostage.runtime.parallel.replicas import Replicated
from autostage.runtime.parallel.sharded_module import shard_module
from autostage.runtime.parallel.sharding_units import replaceable_by_bf16, sharding_units
from autostage.runtime.parallel.share import GradientSums, Share
from autostage.runtime.parallel.traced_loss import TracedLoss
from autostage.runtime.parallel.weight_copies import WeightCopies
from autostage.runtime.seeding import HostRandomState
from autostage.runtime.torch_private import MODULE_REGISTRIES
from autostage.runtime.user_code import blame_user


class WholeEngine:
    def __init__(self, setup: Setup, initial: InitialState) -> None:
        self.model, self.identity = initial.model, initial.identity
        self._setup, self._groups, self._plan = setup, setup.groups, setup.groups.plan
        plan, seed = self._plan, setup.spec.training.seed
        sizes = plan.replica_sizes or [1] * plan.replicas
        self._weight = sizes[self._groups.replica] * plan.replicas / sum(sizes)
        """This replica's samples over an even share of them. DDP and FSDP average the replicas alike."""
        self._has_means = plan.replicas * plan.microbatches > 1
        self._dataflow, self._traced = None, plan.fingerprint != WHOLE_FINGERPRINT
        if self._traced and (self._has_means or setup.speedups):
            self._dataflow = Dataflow(setup.trace(build_skeleton(setup.training.model, seed).model))
            self._counter = LabelCounter(self._dataflow)
            self._has_means &= self._counter.means > 0
        graph = self._graph_to_run()
        root = self._build(initial, compile_modules=graph is None)
        self._root = root
        self._loss: nn.Module = root
        tensors = state_tensors(self.model)
        self.share = Share(self._groups, tensors, {name: [0] for name in tensors})
        initial.fill(self.share)
        self._traced_loss = root.traced = TracedLoss(setup, graph, self.model, tensors) if graph else None
        self._sums = GradientSums(self.share, self._weights_to_sum())
        self._copies = WeightCopies(self._weights_to_copy())
        if self._has_means and not self._traced:
            self._has_means = self._finds_means_over_the_batch()
        if plan.replicas > 1 and not plan.sharded:
            self._loss = Replicated(self._loss, self._groups, self._may_leave_weights_unused())

    def rehearse(self, microbatches: list[Batch] | None) -> None:
        assert microbatches
        if self._traced_loss:
            self._traced_loss.rehearse(microbatches[0])
        elif self._has_means or self._groups.device.type == "cuda":
            # The first step compiles the blocks. This finds those with a mean, and any tensor on the host.
            self._count_by_running(microbatches[0])

    def accumulate(self, microbatches: list[Batch] | None) -> torch.Tensor:
        assert microbatches
        losses, clock, weightings = [], self._groups.clock, self._weightings(microbatches)
        if isinstance(self._loss, Replicated):
            self._loss.begin_step()
        with self._traced_loss.weights.step() if self._traced_loss else self._copies.inside(self.model):
            for index, (batch, weighting) in enumerate(zip(microbatches, weightings, strict=True)):
                with self._exchanging(batch is microbatches[-1]):
                    with (
                        clock.doing(Activity.COMPUTE, f"0F{index}"),
                        weighting as terms,
                        blame_user("the forward pass"),
                    ):
                        loss = self._loss(batch, terms) / (len(microbatches) / self._weight)
                    with clock.doing(Activity.COMPUTE, f"0B{index}"), self._timing_exchange(loss):
                        self._root.backward(loss)
                losses.append(loss.detach().float())
        self._sums.run()
        if not self._traced:  # It may have replaced a buffer instead of writing to it.
            self.share.tensors.update(self.model.named_buffers())
        return torch.stack(losses).sum() / self._plan.replicas

    def evaluate(self, batches: Iterator[tuple[Batch, int]] | None) -> Iterator[tuple[float, float]]:
        assert batches is not None
        with evaluating(self.model), torch.no_grad():
            for batch, samples in batches:
                terms = MeanTerms()
                with blame_user("evaluation"):
                    loss = float(self._loss(batch, terms))
                yield loss, float(terms.counts[0]) if samples and terms.counts else samples
        self._reshard()

    def _weights_to_sum(self) -> list[str]:
        """Those that FSDP leaves whole on every replica."""
        weights = self.share.parameters if self._plan.sharded else {}
        whole = [name for name, w in weights.items() if w.requires_grad and not isinstance(w, DTensor)]
        if self._dataflow is None:
            return whole
        trained = {self._dataflow.program.state.get(node) for node in self._dataflow.needs_grad}
        return [name for name in whole if name in trained]

    def _weights_to_copy(self) -> set[str]:
        """FSDP's gathers are such copies, compiled code fuses its casts, and one pass casts once anyway."""
        plan = self._plan
        if self._dataflow is None or plan.sharded or self._setup.speedups or plan.microbatches == 1:
            return set()
        return replaceable_by_bf16(self._dataflow) & self.share.parameters.keys()

    def _graph_to_run(self) -> Dataflow | None:
        """FSDP gathers weights as the module calls its blocks, and a trace may hold for one size only."""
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
            compile_blocks(setup.speedups.compiler, self.model, lambda: self._has_means)
        if plan.stages[0].recompute:
            recompute_blocks(self.model)
        root = ModuleLoss(self.model, setup, self._traced)
        if plan.sharded:
            shard_module(root, self.model, sharding_units(self.model, self._dataflow), initial, self._groups)
        else:
            initial.allocate(state_tensors(self.model).values())
        return root

    def _may_leave_weights_unused(self) -> bool:
        if self._dataflow is None:
            return True
        return not self._dataflow.needs_grad >= self._dataflow.program.trainable

    def _exchanging(self, last: bool) -> AbstractContextManager[Any]:
        """DDP exchanges gradients once, during the last micro-batch's backward pass."""
        return self._loss.no_sync() if isinstance(self._loss, Replicated) and not last else nullcontext()

    def _timing_exchange(self, loss: torch.Tensor) -> AbstractContextManager[Any]:
        exchanges = isinstance(self._loss, Replicated) and self._loss.require_backward_grad_sync
        return self._groups.clock.exchanging_gradients(loss) if exchanges else nullcontext()

    def _weightings(self, microbatches: list[Batch]) -> list[AbstractContextManager[MeanTerms | None]]:
        if not self._has_means:
            return [nullcontext()] * len(microbatches)
        if self._dataflow is None and len(microbatches) == 1:
            return [weights_on_the_way(self._groups)]
        counts = self._counts_ahead(microbatches)
        return list(map(nullcontext, weights_ahead(counts, self._groups, self._weight)))

    def _finds_means_over_the_batch(self) -> bool:
        """A loss with a mean for each sample has more of them in a larger batch, and needs no weights."""
        sizes = (2, 3)
        try:
            few, more = (len(self._count_by_running(self._setup.layout.example(size))) for size in sizes)
        except UserError:  # It takes only its own batch size.
            return True
        return few == more > 0

    def _counts_ahead(self, microbatches: list[Batch]) -> list[Sequence[torch.Tensor | float]]:
        counts: list[Sequence[torch.Tensor | float]] = []
        if self._dataflow is not None:
            layout, sizes = self._setup.layout, self._dataflow.program.sizes
            # The trace may not cover a batch that the module itself takes.
            with suppress(UserError):
                values = [sizes.values_of(batch, layout.varying_extras) for batch in microbatches]
                pairs = zip(microbatches, values, strict=True)
                counts = [self._counter.of_every_mean(*pair, self._weight) for pair in pairs]
            if layout.lengths and self._plan.replicas > 1:
                # A sharded forward pass needs every replica, and their counts must be of one kind.
                covered = torch.tensor(len(counts))
                with self._groups.clock.doing(Activity.IDLE):
                    dist.all_reduce(covered, dist.ReduceOp.MIN, self._groups.host)
                counts = counts if covered else []
        return counts or [self._count_by_running(batch) for batch in microbatches]

    def _count_by_running(self, batch: Batch) -> list[torch.Tensor]:
        """A forward pass that leaves no mark on the model's attributes, buffers or random state."""
        device, terms = self._groups.device, MeanTerms()
        attributes = [
            (vars(module), name, copy.copy(value) if isinstance(value, list | dict) else value)
            for module in self.model.modules()
            for name, value in vars(module).items()
            if name not in MODULE_REGISTRIES
        ]
        buffers = [
            (module, *named)
            for module in self.model.modules()
            for named in module.named_buffers(recurse=False)
        ]
        try:
            with ExitStack() as stack:
                stack.callback(HostRandomState.current().restore)
                stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
                stack.enter_context(unchanged([buffer for _, _, buffer in buffers]))
                with torch.no_grad(), blame_user("the forward pass"):
                    self._loss(batch, terms)
        finally:
            for owner, name, value in attributes:
                owner[name] = value
            for module, name, buffer in buffers:
                setattr(module, name, buffer)
            self._reshard()
        return terms.counts

    def _reshard(self) -> None:
        """FSDP keeps the root's weights whole after a forward pass, expecting a backward pass."""
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
