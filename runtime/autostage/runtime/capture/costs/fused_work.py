"""The arithmetic and the memory traffic of the fused ops, kernel by kernel, as they run on a GPU."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from autostage.runtime.capture.kernels.experts import routed_experts
from autostage.runtime.capture.kernels.experts_gate import gate_reads
from autostage.runtime.capture.kernels.gating import gated_activation
from autostage.runtime.capture.kernels.head_loss import head_loss
from autostage.runtime.capture.kernels.rms_norm import kernel_dtype, scaled_rms_norm
from autostage.runtime.capture.kernels.rotary import rotary_embedding

_FP32 = 4


class CostedOperand(NamedTuple):
    """A fused op's tensor argument, as the op is given it."""

    shape: list[int]
    dtype: torch.dtype
    needs_grad: bool

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class FusedWork(NamedTuple):
    """What a fused op does. Its FLOPs are those of matrix products."""

    bytes_moved: int
    backward_bytes_moved: int
    flops: int = 0
    backward_flops: int = 0


def _cast_bytes(before: torch.dtype, after: torch.dtype) -> int:
    return (before != after) * (before.itemsize + after.itemsize)


def _rms_norm(input: CostedOperand, weight: CostedOperand | None, **given: Any) -> FusedWork:
    """Backward, one kernel gives the input's gradient, and another reads the same for the weight's."""
    common = kernel_dtype(input.dtype, given["offset"], given["dtype"])
    casts = _cast_bytes(input.dtype, common) + _cast_bytes(common, given["dtype"])
    backward = 3 * input.needs_grad + 2 * bool(weight and weight.needs_grad)
    return FusedWork(*(input.elements * (casts + passes * common.itemsize) for passes in (2, backward)))


def _rotation(input: CostedOperand, cos: CostedOperand, dtype: torch.dtype, **_: Any) -> FusedWork:
    """It reads its input twice, and writes, reads and writes its result."""
    read = min(input.dtype, dtype, key=lambda each: each.itemsize)
    shared = input.elements * _cast_bytes(input.dtype, read) + 2 * cos.elements * cos.dtype.itemsize
    forward, backward = 2 * read.itemsize + 3 * dtype.itemsize, 2 * dtype.itemsize + 3 * read.itemsize
    return FusedWork(shared + input.elements * forward, shared + input.elements * backward)


def _gating(gate: CostedOperand, up: CostedOperand, **_: Any) -> FusedWork:
    size_bytes = gate.elements * gate.dtype.itemsize
    return FusedWork(5 * size_bytes, (6 * gate.needs_grad + 5 * up.needs_grad) * size_bytes)


def _head_loss(
    hidden: CostedOperand, weight: CostedOperand, bias: CostedOperand | None, **given: Any
) -> FusedWork:
    """Its bytes leave out what the products read and write, which they do while they multiply."""
    tokens, size = math.prod(hidden.shape[:-1]), given["dtype"].itemsize
    logits, product = tokens * weight.shape[given["transposed"]], 2 * tokens * weight.elements
    steps = 2 * size * sum(1 + (name == "tanh") for name, _ in given["steps"])
    # The maximum, the difference from it, its exponential and their sum.
    losses = logits * ((2 + bool(given["smoothing"])) * size + 4 * _FP32 + steps)
    learns = weight.needs_grad or bool(bias and bias.needs_grad)
    if not (learns or hidden.needs_grad):
        return FusedWork(losses, 0, product)
    gradients, products = logits * (_FP32 + size + steps), product * (hidden.needs_grad + weight.needs_grad)
    # The weight's gradient is scaled or rounded, widened again for a copy's original, and added to `.grad`.
    finishing = weight.needs_grad * weight.elements * (4 * _FP32 + size + (size < _FP32) * (size + _FP32))
    finishing += 2 * hidden.elements * size
    if given["is_summed"] or not learns:
        return FusedWork(losses + gradients, finishing, product + products)
    return FusedWork(losses, losses + gradients + finishing, product, product + products)


def _experts(
    tokens: CostedOperand, weights: CostedOperand, up: CostedOperand, down: CostedOperand, **given: Any
) -> FusedWork:
    """Its bytes leave out the rows that the products read and write, but not the weights.

    With few rows for each expert, a product cannot hide those behind its arithmetic.
    """
    pairs, experts, width, size = (
        weights.elements,
        up.shape[0],
        tokens.shape[1],
        given["compute_dtype"].itemsize,
    )
    rows, gated, reads = pairs * width, pairs * down.elements // experts // width, gate_reads(given["gate"])
    gate, matrices = (sum(reads) + len(reads)) * gated, up.elements + down.elements
    learned = sum(each.elements for each in (up, down) if each.needs_grad)
    casts = tokens.elements * _cast_bytes(given["compute_dtype"], given["dtype"])
    # Sorting the rows reads and writes them, and so does their return, after which they are summed.
    forward = 5 * rows + gate + 2 * gated + matrices
    backward = (2 + 2 * up.needs_grad + 3 * tokens.needs_grad) * rows + matrices + 3 * learned
    # The gate runs again and then backwards, its halves' gradients are joined, and the routing weights act.
    backward += gate + (3 * sum(reads) + 4 + 2 + 4 * weights.needs_grad + 2 * down.needs_grad) * gated
    # The weights' gradients are widened for a copy's original, and added to `.grad`.
    finishing = learned * (_cast_bytes(given["compute_dtype"], up.dtype) + 3 * up.dtype.itemsize)
    returning = down.elements + up.elements * tokens.needs_grad + learned
    return FusedWork(
        forward * size + casts,
        backward * size + casts + finishing,
        *(2 * pairs * elements // experts for elements in (matrices, returning)),
    )


FUSED_WORK: dict[Any, Callable[..., FusedWork]] = {
    scaled_rms_norm: _rms_norm,
    rotary_embedding: _rotation,
    gated_activation: _gating,
    head_loss: _head_loss,
    routed_experts: _experts,
}
"""Each takes its op's arguments by name, with a `CostedOperand` for each tensor."""
