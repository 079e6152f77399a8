"""DDP, as both engines use it."""

import inspect
from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autostage.runtime.cuda.nccl import copy_from_first
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.parallel.grad_sync.exchange import GradSync
from autostage.runtime.parallel.grad_sync.hooks import attach
from autostage.runtime.torch_private import leave_out_of_ddp, rebuild_buckets

_SYNC_BUFFERS = next(
    name
    for name in ("forward_sync_buffers", "broadcast_buffers")  # renamed after torch 2.11
    if name in inspect.signature(DistributedDataParallel).parameters
)


class ReplicatedModule(DistributedDataParallel):
    """DDP that accumulates micro-batches' gradients directly in its buckets.

    Plain DDP would use a second set of tensors for all but the last. A weight that no pass reaches still has
    no gradient. Buffers are not synchronised: replica 0's are the ones that are evaluated and saved.
    """

    def __init__(
        self,
        module: nn.Module,
        parallel: ParallelContext,
        grad_sync: GradSync,
        may_leave_weights_unused: bool = False,
        ignored: Collection[torch.Tensor] = frozenset(),
    ) -> None:
        named = module.named_parameters(remove_duplicate=False)
        leave_out_of_ddp(module, [name for name, weight in named if weight in ignored])
        exchanged = [
            weight for weight in module.parameters() if weight.requires_grad and weight not in ignored
        ]
        # They start equal even if the factory drew from a generator that nothing seeds.
        for tensor in (*module.parameters(), *module.buffers()):
            copy_from_first(tensor, parallel.gradient_group)
        _give_placeholders(exchanged)
        bucket_bytes = parallel.plan.exchange.bucket_bytes
        super().__init__(
            module,
            process_group=parallel.gradient_group,
            bucket_cap_mb=bucket_bytes and max(bucket_bytes >> 20, 1),
            gradient_as_bucket_view=True,
            init_sync=False,  # It would send each dtype as it is.
            find_unused_parameters=may_leave_weights_unused,
            **{_SYNC_BUFFERS: False},  # type: ignore[arg-type]
        )
        attach(self, parallel, grad_sync)
        self.exchanged, self.steps = exchanged, 0
        self._bucket_views, self._accumulates_in_buckets = _take_gradients(exchanged), False
        if parallel.plan.microbatches > 1:
            self.accumulate_in_buckets()

    def accumulate_in_buckets(self) -> None:
        for weight in () if self._accumulates_in_buckets else self.exchanged:
            weight.register_hook(partial(self._before_accumulating, weight))
        self._accumulates_in_buckets = True

    def begin_step(self) -> None:
        """Follows the new buckets that DDP makes after one step, in the order in which gradients came."""
        self.steps += 1
        if self.steps == 2 and self._bucket_views and not self.find_unused_parameters:
            weights, self._bucket_views = list(self._bucket_views), {}
            _give_placeholders(weights)
            rebuilt, views = rebuild_buckets(self), _take_gradients(weights)
            self._bucket_views = views if rebuilt else {}

    def _before_accumulating(self, weight: torch.Tensor, gradient: torch.Tensor | None) -> None:
        if gradient is not None and weight.grad is None and weight in self._bucket_views:
            weight.grad = self._bucket_views[weight].zero_()


def _give_placeholders(weights: Sequence[torch.Tensor]) -> None:
    """Gives each weight a gradient without memory, which DDP replaces with its view of a new bucket."""
    for weight in weights:
        weight.grad = weight.new_zeros(()).expand_as(weight)


def _take_gradients(weights: Sequence[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    gradients = {weight: weight.grad for weight in weights if weight.grad is not None}
    for weight in weights:
        weight.grad = None
    return gradients
