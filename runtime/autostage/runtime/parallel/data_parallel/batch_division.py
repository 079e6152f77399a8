"""Makes the passes of a module over the parts of a batch add up to one pass over all of it."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from autostage.api.errors import UserError
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.program import training_norms
from autostage.runtime.data.batch import Batch
from autostage.runtime.division.exchange.batch_norm import replacing_batch_norm, synced_batch_norm
from autostage.runtime.division.exchange.buffer_watch import BufferWatch
from autostage.runtime.division.exchange.collectives import ReplicaGroup
from autostage.runtime.division.exchange.lockstep import Lockstep, cannot_divide
from autostage.runtime.division.exchange.rewrite import syncing
from autostage.runtime.division.exchange.running_statistics import RunningStatistics, needs_chaining
from autostage.runtime.model.masked_means import MeanCall, MeanTerms
from autostage.runtime.model.recompute import unchanged
from autostage.runtime.parallel.chunks.fragments import Rewrite
from autostage.runtime.parallel.chunks.label_counts import LabelCounter
from autostage.runtime.parallel.data_parallel.mean_weights import weights_by_place, weights_by_site
from autostage.runtime.parallel.engine import EngineSetup
from autostage.runtime.timing.clock import Activity
from autostage.runtime.torch_private import MODULE_REGISTRIES
from autostage.runtime.user_code.seeding import HostRandomState

Weighting = AbstractContextManager[MeanTerms | None]


class BatchDivision:
    """Corrects for micro-batches and replicas: it weights masked means and synchronises BatchNorm.

    `ProgramDivision` does the same for pipelines.
    """

    def __init__(
        self,
        setup: EngineSetup,
        model: nn.Module,
        dataflow: Dataflow | None,
        forward: Callable[[Batch, MeanTerms], None],
    ) -> None:
        """`forward` runs a pass without gradients."""
        self._setup, self._model, self._dataflow, self._forward = setup, model, dataflow, forward
        self._parallel, self._plan, self._division = (
            setup.parallel,
            setup.parallel.plan,
            setup.parallel.plan.division,
        )
        parallel, plan, in_groups = self._parallel, self._plan, bool(setup.spec.training.micro_batch_size)
        sizes = plan.replica_sizes or [plan.micro_batch_size] * plan.replicas
        self._weight = sizes[parallel.replica] * plan.replicas / sum(sizes)
        """This replica's samples divided by an even share, since DDP and FSDP weight replicas equally."""
        parts = setup.spec.training.global_batch_size / sizes[parallel.replica]
        self.loss_factor = self._weight / plan.microbatches * parts**self._division.power
        self.has_means = parts > 1 and not in_groups
        if dataflow:
            self._counter = LabelCounter(dataflow, model)
            self.has_means &= self._counter.means > 0
        self._chains_statistics = needs_chaining(model, setup.spec.training, plan)
        self._replicas = (
            ReplicaGroup(parallel) if self._division.syncs_norms or self._chains_statistics else None
        )
        self._lockstep = self._watch = None
        if dataflow is None and self.has_means and plan.microbatches == 1:
            self._lockstep = Lockstep(parallel, self._division.plain_means, self._weight)
        if dataflow is None and (plan.replicas > 1 if in_groups else parts > 1):
            self._watch = BufferWatch(model, parallel, in_groups)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Wraps all the passes of a step."""
        with ExitStack() as stack:
            if self._watch:
                stack.enter_context(self._watch.step())
            if self._replicas and self._chains_statistics:
                buffers = dict(self._model.named_buffers())
                stack.enter_context(RunningStatistics(self._model, buffers, self._replicas, Counter()).step())
            elif self._replicas:
                stack.enter_context(replacing_batch_norm(self._synced_norm))
            yield

    @property
    def rewrites(self) -> list[Rewrite]:
        """The same corrections as graph rewrites, for when the traced graph runs in the module's place."""
        if not (self._dataflow and self._replicas and self._division.syncs_norms):
            return []
        return [syncing(training_norms(self._dataflow.program), self._replicas)]

    def weightings(self, microbatches: list[Batch]) -> list[Weighting]:
        """Returns, for each micro-batch, the context in which its forward pass must run."""
        return [self._pass(terms) for terms in self._terms(microbatches)]

    @contextmanager
    def _pass(self, terms: MeanTerms | None) -> Iterator[MeanTerms | None]:
        with self._lockstep.forward_pass() if self._lockstep else nullcontext():
            yield terms
        if self._watch:
            self._watch.after_pass()

    def _terms(self, microbatches: list[Batch]) -> Sequence[MeanTerms | None]:
        if not self.has_means:
            return [None] * len(microbatches)
        if self._lockstep:
            return [MeanTerms(self._lockstep.weigh, by_site=True)]
        if self._dataflow:
            return weights_by_place(
                self._counts_ahead(self._dataflow, microbatches),
                self._parallel,
                self._weight,
                any(map(any, self._counter.guards)),
            )
        if not self._division.has_means:
            return [MeanTerms(self._refuse_mean, by_site=True) for _ in microbatches]
        calls = [self.count_by_running(batch).calls for batch in microbatches]
        return weights_by_site(calls, self._parallel, self._weight, self._division.plain_means)

    def _refuse_mean(self, call: MeanCall) -> None:
        if call.site not in self._division.plain_means:
            raise cannot_divide(f"only some samples make the loss take a mean over labels{call.where}")

    def _synced_norm(self, *arguments: Any) -> torch.Tensor:
        assert self._replicas
        if self._lockstep:
            self._lockstep.before_norm()
        return synced_batch_norm(self._replicas, *arguments)

    def _counts_ahead(
        self, dataflow: Dataflow, microbatches: list[Batch]
    ) -> list[Sequence[torch.Tensor | float]]:
        counts: list[Sequence[torch.Tensor | float]] = []
        layout, sizes = self._setup.layout, dataflow.program.sizes
        # The trace may not cover a batch that the module itself takes.
        with suppress(UserError):
            values = [sizes.values_of(batch, layout.varying_extras) for batch in microbatches]
            pairs = zip(microbatches, values, strict=True)
            counts = [self._counter.of_every_mean(*pair) for pair in pairs]
        if layout.lengths and self._plan.replicas > 1:
            # A sharded forward pass needs every replica, and their counts must be of one kind.
            covered = torch.tensor(len(counts))
            with self._parallel.clock.doing(Activity.IDLE):
                dist.all_reduce(covered, dist.ReduceOp.MIN, self._parallel.host_group)
            counts = counts if covered else []
        return counts or [self.count_by_running(batch).counts for batch in microbatches]

    def count_by_running(self, batch: Batch) -> MeanTerms:
        """Counts labels by a forward pass, then restores the attributes, buffers and random state."""
        device, terms = self._parallel.device, MeanTerms(by_site=self._dataflow is None)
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
                stack.enter_context(torch.random.fork_rng([device] if device.type != "cpu" else []))
                stack.enter_context(unchanged([buffer for _, _, buffer in buffers]))
                if self._division.syncs_norms:  # A replica may hold one sample, which has no variance.
                    stack.enter_context(replacing_batch_norm(lambda x, *_: x.clone()))
                self._forward(batch, terms)
        finally:
            for owner, name, value in attributes:
                owner[name] = value
            for module, name, buffer in buffers:
                setattr(module, name, buffer)
        return terms
