"""Computes the weight gradients of linear and convolution layers outside autograd.

That has two uses. They can wait until a rank would be idle, which is the zero-bubble schedule. And
they add straight into `.grad`, where autograd would allocate and add a whole weight's worth of
memory for each micro-batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.nn.grad import conv2d_weight

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.program import arguments, kind, value
from autostage.runtime.cuda import gpus
from autostage.runtime.parallel.chunks.chunk import is_view_of_weight
from autostage.runtime.parallel.chunks.deferred_gradients import DeferredGradients
from autostage.runtime.parallel.chunks.weight_copies import original
from autostage.runtime.parallel.tensor.sequence import GATHERING_LAYER
from autostage.runtime.torch_private import has_gradient_hooks

# The positions of the input and of the weight among each op's arguments.
_OPERANDS = {"linear": (0, 1), "addmm": (1, 2), "conv2d": (0, 1)}


class WeightGradients:
    """A `Rewrite` that computes weight gradients itself, at once or in a later W pass.

    DDP relies on autograd's hooks, so it must not be applied to weights that DDP manages.
    """

    def __init__(self, dataflow: Dataflow, deferred: bool) -> None:
        self._dataflow, self._deferred = dataflow, deferred
        self._pending = DeferredGradients()

    def take_deferred(self) -> DeferredGradients:
        """Returns the work that backward passes have deferred since the last call."""
        pending, self._pending = self._pending, DeferredGradients()
        return pending

    def __call__(self, op: fx.Node, copied: fx.Node) -> fx.Node:
        accumulate = self._accumulator(op)
        if accumulate and GATHERING_LAYER in copied.meta:
            copied.meta[GATHERING_LAYER].take_gradient = partial(self._take, accumulate)
        if accumulate is None or copied.target is not op.target:
            return copied
        (input_at, weight_at), target = _OPERANDS[kind(op)], copied.target
        assert callable(target)
        dtype = value(op).dtype

        def with_weight_gradient(*args: Any) -> torch.Tensor:
            inputs, weight = args[input_at], args[weight_at]
            owner = original(weight)
            if not (inputs.requires_grad and torch.is_grad_enabled()) or has_gradient_hooks(owner):
                return target(*args)
            inputs = inputs.to(dtype)  # As autocast would, so that what is kept is no larger.
            kept = [
                _Saved.apply(inputs)
            ]  # A hook lives as long as the graph, and must not keep this so long.
            output = target(*args[:input_at], inputs, weight.detach(), *args[weight_at + 1 :])
            output.register_hook(partial(self._on_gradient, accumulate, owner, kept))
            return output

        copied.target = with_weight_gradient
        return copied

    def _on_gradient(
        self,
        accumulate: Callable[..., None],
        weight: torch.Tensor,
        kept: list[Any],
        gradient: torch.Tensor | None,
    ) -> None:
        marker = kept.pop()
        self._take(accumulate, weight, marker.grad_fn.saved_tensors[0].detach(), gradient)

    def _take(self, accumulate: Callable[..., None], weight: torch.Tensor, *operands: Any) -> None:
        work = partial(accumulate, weight, *operands)
        if self._deferred:
            self._pending.add(weight, work)
        else:
            work()

    def _accumulator(self, op: fx.Node) -> Callable[..., None] | None:
        name, dataflow = kind(op), self._dataflow
        if name not in _OPERANDS or op.kwargs or op not in dataflow.needs_grad:
            return None
        inputs, weight = (op.args[position] for position in _OPERANDS[name])
        assert isinstance(inputs, fx.Node)
        after = dataflow.program.index[op]
        # A later write to the output can rebase it and drop the hook.
        written = dataflow.is_written_from(op, after) or dataflow.is_written_from(inputs, after)
        if weight not in dataflow.program.trainable or written or not value(weight).is_floating_point():
            return None
        # By the W pass, a sharded weight that the input is a view of may have been freed.
        if self._deferred and is_view_of_weight(dataflow, inputs):
            return None
        if name != "conv2d":
            return partial(_add_product, transposed=name == "addmm") if value(weight).ndim == 2 else None
        given = arguments(op)
        if not self._deferred or isinstance(given["padding"], str) or value(op).ndim != 4:
            return None
        return partial(_add_convolution, [given[key] for key in ("stride", "padding", "dilation", "groups")])


class _Saved(torch.autograd.Function):
    """Saves a tensor as autograd does, so that recomputation can drop it. The result only holds the node."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(tensor)
        return tensor.new_empty(0)


@torch.no_grad()
def _add_product(
    weight: torch.Tensor, inputs: torch.Tensor, gradient: torch.Tensor | None, transposed: bool
) -> None:
    if gradient is None:
        return
    inputs = inputs.reshape(-1, inputs.shape[-1])
    gradient = gradient.reshape(-1, gradient.shape[-1])
    left, right = (inputs.T, gradient) if transposed else (gradient.T, inputs)
    total, widens = weight.grad, gradient.is_cuda and weight.grad_dtype == torch.float32 != gradient.dtype
    widens = widens and gpus.widens_products(gradient.device.index)
    if total is None and widens:
        weight.grad = torch.mm(left, right, out_dtype=torch.float32)
    elif total is None or total.is_sparse or not (widens or total.dtype == gradient.dtype):
        _add(weight, left @ right)
    elif widens:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(left, right)


@torch.no_grad()
def _add_convolution(
    geometry: list[Any], weight: torch.Tensor, inputs: torch.Tensor, gradient: torch.Tensor | None
) -> None:
    if gradient is not None:
        _add(weight, conv2d_weight(inputs, weight.shape, gradient, *geometry))


def _add(weight: torch.Tensor, gradient: torch.Tensor) -> None:
    gradient = gradient.to(weight.grad_dtype).contiguous()
    weight.grad = gradient if weight.grad is None else gradient.add_(weight.grad)
