"""Makes the passes of a module over the parts of a batch add up to one pass over all of it."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress

import torch
import torch.distributed as dist
from torch import nn

from autostage.api.errors import UserError
from autostage.runtime.capture.dataflow import Dataflow
from autostage.runtime.data.batch import Batch
from autostage.runtime.masked_means import MeanTerms
from autostage.runtime.measuring.clock import Activity
from autostage.runtime.parallel.engine import Setup
from autostage.runtime.parallel.label_counts import LabelCounter
from autostage.runtime.parallel.mean_weights import weights_ahead, weights_on_the_way
from autostage.runtime.parallel.recompute import unchanged
from autostage.runtime.seeding import HostRandomState
from autostage.runtime.torch_private import MODULE_REGISTRIES


class BatchDivision:
    def __init__(
        self,
        setup: Setup,
        model: nn.Module,
        dataflow: Dataflow | None,
        forward: Callable[[Batch, MeanTerms], None],
    ) -> None:
        """`forward` runs a pass without gradients."""
        self._setup, self._model, self._dataflow, self._forward = setup, model, dataflow, forward
        self._groups, self._plan = setup.groups, setup.groups.plan
        plan = self._plan
        sizes = plan.replica_sizes or [1] * plan.replicas
        self._weight = sizes[self._groups.replica] * plan.replicas / sum(sizes)
        """This replica's samples over an even share of them. DDP and FSDP average the replicas alike."""
        self.loss_factor = self._weight / plan.microbatches
        self.has_means = plan.replicas * plan.microbatches > 1
        if dataflow:
            self._counter = LabelCounter(dataflow)
            self.has_means &= self._counter.means > 0

    def start(self) -> None:
        """Once the model has its weights."""
        if self.has_means and self._dataflow is None:
            self.has_means = self._finds_means_over_the_batch()

    def end_step(self) -> None:
        pass

    def weightings(self, microbatches: list[Batch]) -> list[AbstractContextManager[MeanTerms | None]]:
        if not self.has_means:
            return [nullcontext()] * len(microbatches)
        if self._dataflow is None and len(microbatches) == 1:
            return [weights_on_the_way(self._groups)]
        counts = self._counts_ahead(microbatches)
        return list(map(nullcontext, weights_ahead(counts, self._groups, self._weight)))

    def _finds_means_over_the_batch(self) -> bool:
        """A loss with a mean for each sample has more of them in a larger batch, and needs no weights."""
        sizes = (2, 3)
        try:
            few, more = (len(self.count_by_running(self._setup.layout.example(size))) for size in sizes)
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
        return counts or [self.count_by_running(batch) for batch in microbatches]

    def count_by_running(self, batch: Batch) -> list[torch.Tensor]:
        """A forward pass that leaves no mark on the model's attributes, buffers or random state."""
        device, terms = self._groups.device, MeanTerms()
        attributes = [
            (vars(module), name, copy.copy(value) if isinstance(value, list | dict) else value)
            for module in self._model.modules()
            for name, value in vars(module).items()
            if name not in MODULE_REGISTRIES
        ]
        buffers = [
            (module, *named)
            for module in self._model.modules()
            for named in module.named_buffers(recurse=False)
        ]
        try:
            with ExitStack() as stack:
                stack.callback(HostRandomState.current().restore)
                stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
                stack.enter_context(unchanged([buffer for _, _, buffer in buffers]))
                self._forward(batch, terms)
        finally:
            for owner, name, value in attributes:
                owner[name] = value
            for module, name, buffer in buffers:
                setattr(module, name, buffer)
        return terms.counts
