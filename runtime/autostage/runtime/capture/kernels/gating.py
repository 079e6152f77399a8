"""SwiGLU and GeGLU, which compute their activation again in the backward pass and so need not keep it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autostage.runtime.capture.fused_op import FusedTraits, fused

aten = torch.ops.aten


@fused(FusedTraits(across={"gate": (), "up": ()}, compiles=True))
def gated_activation(gate: Tensor, up: Tensor, gelu: str | None) -> Tensor:
    """Returns `silu(gate) * up`, or the same with the GELU whose `approximate` is given."""
    if torch.compiler.is_compiling():
        return _activated(gate, gelu) * up
    return _Gating.apply(gate, up, gelu)


def _activated(gate: Tensor, gelu: str | None) -> Tensor:
    return F.gelu(gate, approximate=gelu) if gelu else F.silu(gate)


class _Gating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, gelu: str | None) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.gelu = gelu
        return _activated(gate, gelu).mul_(up)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up), (gradient,), gelu = ctx.saved_tensors, gradients, ctx.gelu
        of_gate = of_up = None
        if ctx.needs_input_grad[0] and gelu:
            of_gate = aten.gelu_backward(gradient * up, gate, approximate=gelu)
        elif ctx.needs_input_grad[0]:
            of_gate = aten.silu_backward(gradient * up, gate)
        if ctx.needs_input_grad[1]:
            of_up = _activated(gate, gelu).mul_(gradient)
        return of_gate, of_up, None
