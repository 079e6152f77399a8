"""BatchNorm over the samples of all replicas. torch's SyncBatchNorm needs CUDA, and a changed model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn

from autostage.runtime.division.exchange.collectives import ReplicaGroup

Optional = torch.Tensor | None
Norm = Callable[[torch.Tensor, Optional, Optional, Optional, Optional, float, float], torch.Tensor]
"""(input, weight, bias, running mean, running variance, momentum, epsilon) -> output, in training mode."""

_BATCH_NORM = torch.batch_norm


@contextmanager
def replacing_batch_norm(norm: Norm) -> Iterator[None]:
    """Sends training-mode BatchNorm calls to `norm`.

    Unlike a function mode, patching costs other ops nothing, and holds in recomputed passes too.
    """

    @torch.compiler.disable
    def low_level(x: torch.Tensor, *rest: Any) -> torch.Tensor:
        *tensors, training, momentum, eps, _ = rest
        return norm(x, *tensors, momentum, eps) if training else _BATCH_NORM(x, *rest)  # type: ignore[call-arg]

    def functional(
        input: torch.Tensor,
        running_mean: Optional,
        running_var: Optional,
        weight: Optional = None,
        bias: Optional = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        cudnn = torch.backends.cudnn.enabled
        return low_level(input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn)

    with patch.object(torch, "batch_norm", low_level), patch.object(F, "batch_norm", functional):
        yield


def make_sync_batch_norm_plain() -> None:
    """Makes `nn.SyncBatchNorm` act as plain BatchNorm.

    It would otherwise exchange with all ranks, whatever their stage. The plan says who exchanges.
    """
    nn.SyncBatchNorm.forward = nn.BatchNorm1d.forward  # type: ignore[method-assign]


def synced_batch_norm(
    replicas: ReplicaGroup,
    x: torch.Tensor,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_var: Optional,
    momentum: float,
    eps: float,
) -> torch.Tensor:
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        mean, variance, count = _statistics(replicas, x)
        # Through .data, as in torch's kernel: autograd may hold them from an earlier call.
        if running_mean is not None and running_var is not None:
            running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.data.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    wide = [tensor if tensor is None else tensor.to(mean.dtype) for tensor in (weight, bias)]
    return _Normalise.apply(x, *wide, mean, variance, count, eps, replicas)


def _statistics(replicas: ReplicaGroup, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the mean, variance and count over all replicas, which may hold unequal rows, or none."""
    own = x.new_zeros(3, x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
    if x.numel():
        own[0], own[1] = torch.batch_norm_update_stats(x, None, None, 0.0)
        own[2].fill_(x.numel() // x.shape[1])
    means, variances, counts = replicas.stacked(own).unbind(1)
    count = counts.sum(0)
    mean = (means * counts).sum(0) / count
    return mean, ((variances + (means - mean).square()) * counts).sum(0) / count, count


class _Normalise(torch.autograd.Function):
    """BatchNorm with given statistics, whose backward pass spans the replicas.

    Like torch's kernel, it saves no activation but its input.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: Optional, bias: Optional, *rest: Any) -> torch.Tensor:
        mean, variance, count, ctx.eps, ctx.replicas = rest
        ctx.save_for_backward(x, weight, mean, variance, count)
        return _BATCH_NORM(x, weight, bias, mean, variance, False, 0.0, ctx.eps, False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Optional, ...]:
        x, weight, mean, variance, count = ctx.saved_tensors
        weight = torch.ones_like(mean) if weight is None else weight
        inverse_deviation = (variance + ctx.eps).rsqrt()
        if x.numel():
            x_gradient, weight_gradient, bias_gradient = torch.ops.aten.native_batch_norm_backward(
                gradients[0], x, weight, mean, variance, mean, inverse_deviation, False, ctx.eps, [True] * 3
            )
        else:
            x_gradient, weight_gradient, bias_gradient = gradients[0], 0 * mean, 0 * mean
        # So far the statistics were constants. What flows back through them is linear in x.
        through_variance, through_mean = ctx.replicas.summed(torch.stack([weight_gradient, bias_gradient]))
        scale, channels = weight * inverse_deviation / count, (-1, *[1] * (x.ndim - 2))
        slope = scale * through_variance * inverse_deviation
        offset = scale * through_mean - slope * mean
        x_gradient = x_gradient.addcmul_(x, slope.view(channels), value=-1).sub_(offset.view(channels))
        results = zip((x_gradient, weight_gradient, bias_gradient), ctx.needs_input_grad, strict=False)
        return (*(gradient if needed else None for gradient, needed in results), *[None] * 5)
