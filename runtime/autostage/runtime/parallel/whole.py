"""The engine for one-stage plans. It runs the user's module itself, alone or under DDP or FSDP."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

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
from autostage.runtime.parallel.batch_division import BatchDivision
from autostage.runtime.parallel.blocks import recompute_blocks
from autostage.runtime.parallel.engine import Setup
from autostage.runtime.parallel.module_loss import ModuleLoss
from autostage.runtime.parallel.replicas import Replicated
from autostage.runtime.parallel.sharded_module import shard_module
from autostage.runtime.parallel.sharding_units import replaceable_by_bf16, sharding_units
from autostage.runtime.parallel.share import GradientSums, Share
from autostage.runtime.parallel.traced_loss import TracedLoss
from autostage.runtime.parallel.weight_copies import WeightCopies
from autostage.runtime.user_code import blame_user


class WholeEngine:
    def __init__(self, setup: Setup, initial: InitialState) -> None:
        self.model, self.identity = initial.model, initial.identity
        self._setup, self._groups, self._plan = setup, setup.groups, setup.groups.plan
        plan, seed = self._plan, setup.spec.training.seed
        self._dataflow, self._traced = None, plan.fingerprint != WHOLE_FINGERPRINT
        if self._traced and (plan.replicas * plan.microbatches > 1 or setup.speedups):
            self._dataflow = Dataflow(setup.trace(build_skeleton(setup.training.model, seed).model))
        self._division = BatchDivision(setup, self.model, self._dataflow, self._forward_only)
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
        self._division.start()
        if plan.replicas > 1 and not plan.sharded:
            self._loss = Replicated(self._loss, self._groups, self._may_leave_weights_unused())

    def rehearse(self, microbatches: list[Batch] | None) -> None:
        assert microbatches
        if self._traced_loss:
            self._traced_loss.rehearse(microbatches[0])
        elif self._division.has_means or self._groups.device.type == "cuda":
            # The first step compiles the blocks. This finds those with a mean, and any tensor on the host.
            self._division.count_by_running(microbatches[0])

    def accumulate(self, microbatches: list[Batch] | None) -> torch.Tensor:
        assert microbatches
        losses, clock, weightings = [], self._groups.clock, self._division.weightings(microbatches)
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
                        loss = self._loss(batch, terms) * self._division.loss_factor
                    with clock.doing(Activity.COMPUTE, f"0B{index}"), self._timing_exchange(loss):
                        self._root.backward(loss)
                losses.append(loss.detach().float())
        self._sums.run()
        self._division.end_step()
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
            compile_blocks(setup.speedups.compiler, self.model, lambda: self._division.has_means)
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

    def _forward_only(self, batch: Batch, terms: MeanTerms) -> None:
        try:
            with torch.no_grad(), blame_user("the forward pass"):
                self._loss(batch, terms)
        finally:
            self._reshard()

    def _reshard(self) -> None:
        """FSDP keeps the root's weights whole after a forward pass, expecting a backward pass."""
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
