"""Exchanges between replicas that gradients flow back through.

Each replica ends with a loss whose mean over the replicas is the whole batch's, and their gradients are
averaged. So the backward pass of an exchange is just its adjoint.
"""

from typing import Any

import torch
import torch.distributed as dist

from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.division.proof.axes import SampleAxis
from autostage.runtime.timing.clock import Activity


class ReplicaGroup:
    """The collectives that a stage's replicas use inside a pass.

    It has its own process group, since DDP's hooks may use the replicas' group from other threads meanwhile.
    """

    def __init__(self, parallel: ParallelContext) -> None:
        plan = parallel.plan
        self.count, self.index, self._clock = plan.replicas, parallel.replica, parallel.clock
        self._group = parallel.new_group(plan.dims.groups("replica"))

    def summed(self, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.detach().to(_wide(tensor.dtype), memory_format=torch.contiguous_format, copy=True)
        with self._clock.doing(Activity.COMMUNICATION):
            dist.all_reduce(total, group=self._group)
        return total

    def stacked(self, tensor: torch.Tensor) -> torch.Tensor:
        """All-gathers the tensor along a new first dimension. It is sent as bytes, so any dtype works."""
        own = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
        everyone = own.new_empty(self.count * len(own))
        with self._clock.doing(Activity.COMMUNICATION):
            dist.all_gather(list(everyone.view(self.count, -1)), own, group=self._group)
        return everyone.view(tensor.dtype).view(self.count, *tensor.shape)

    def average(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point() or tensor.is_complex():
            return _Average.apply(tensor, self)
        return (self.summed(tensor) // self.count).to(tensor.dtype)  # Each term was multiplied by the count.

    def gather(self, tensor: torch.Tensor, axis: SampleAxis) -> torch.Tensor:
        return _Gather.apply(tensor, self, axis)

    def own_rows(self, tensor: torch.Tensor, axis: SampleAxis) -> torch.Tensor:
        parts = tensor.unflatten(axis.dim, (_outer(axis), self.count, -1))
        return parts.select(axis.dim + 1, self.index).flatten(axis.dim, axis.dim + 1).clone()


def _outer(axis: SampleAxis) -> int:
    assert axis.per_sample and axis.inner
    return axis.per_sample // axis.inner


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int64)


class _Average(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, replicas: ReplicaGroup) -> torch.Tensor:
        ctx.replicas = replicas
        return (replicas.summed(tensor) / replicas.count).to(tensor.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.replicas.average(gradients[0]), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, replicas: ReplicaGroup, axis: SampleAxis) -> torch.Tensor:
        ctx.replicas, ctx.axis = replicas, axis
        parts = replicas.stacked(tensor.unflatten(axis.dim, (_outer(axis), -1))).movedim(0, axis.dim + 1)
        return parts.flatten(axis.dim, axis.dim + 2).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        total = ctx.replicas.summed(gradients[0])
        return ctx.replicas.own_rows(total, ctx.axis).to(gradients[0].dtype), None, None
