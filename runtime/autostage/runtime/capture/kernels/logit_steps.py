"""What a model does to each logit between its head and its loss: scaling, soft-capping and casts."""

from typing import Any

import torch
from torch import Tensor

LogitSteps = tuple[tuple[str, Any], ...]
"""Each is ("mul", number), ("div", number), ("tanh", None) or ("to", dtype)."""


def apply_steps(steps: LogitSteps, logits: Tensor) -> tuple[Tensor, list[Any]]:
    """Returns the result, which may overwrite `logits`, and what `step_gradients` needs of each step."""
    kept: list[Any] = []
    for name, operand in steps:
        if name == "to":
            kept.append(logits.dtype)
            logits = logits.to(operand)
        elif name == "tanh":
            kept.append(logits.tanh_().clone())
        else:
            kept.append(operand)
            logits = logits.mul_(operand) if name == "mul" else logits.div_(operand)
    return logits, kept


def step_gradients(steps: LogitSteps, kept: list[Any], gradient: Tensor) -> Tensor:
    """Takes a gradient back through the steps. It may overwrite it, and it empties `kept`."""
    for name, _ in reversed(steps):
        if name == "to":
            gradient = gradient.to(kept.pop())
        elif name == "tanh":
            gradient = torch.ops.aten.tanh_backward(gradient, kept.pop())
        else:
            gradient = gradient.mul_(kept.pop()) if name == "mul" else gradient.div_(kept.pop())
    return gradient
