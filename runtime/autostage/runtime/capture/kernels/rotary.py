"""The rotary position embedding, without the negated and the swapped copy of its input."""

from typing import Any

import torch
from torch import Tensor

from autostage.runtime.capture.fused_op import FusedTraits, fused

_LAST = (-1,)


@fused(
    FusedTraits(
        across={"input": _LAST, "cos": _LAST, "sin": _LAST},
        autocast=("input",),
        result_dtype="dtype",
        compiles=True,
    )
)
def rotary_embedding(input: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns each element of the last dimension's first half together with its partner in the second half."""
    if dtype.itemsize < input.itemsize:
        input = input.to(dtype)
    if torch.compiler.is_compiling():
        first, second = input.chunk(2, -1)
        return (input * cos + torch.cat([-second, first], -1) * sin).to(dtype)
    return _Rotation.apply(input, cos, sin, dtype)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.dtype = input.dtype
        first, second = sin.chunk(2, -1)
        return _turned(input, cos, first, second, -1, dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        return _turned(gradients[0], cos, second, first, 1, ctx.dtype), None, None, None


def _turned(
    input: Tensor, cos: Tensor, into_first: Tensor, into_second: Tensor, sign: int, dtype: torch.dtype
) -> Tensor:
    result = torch.mul(input, cos, out=torch.empty_like(input, dtype=dtype))
    (first, second), (new_first, new_second) = input.chunk(2, -1), result.chunk(2, -1)
    new_first.addcmul_(second, into_first, value=sign)
    new_second.addcmul_(first, into_second, value=-sign)
    return result
