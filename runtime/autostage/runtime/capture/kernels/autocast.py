"""Switches autocast off inside a fused op that is told its dtypes."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def without_autocast(operand: torch.Tensor) -> AbstractContextManager[Any]:
    """Meta tensors have no autocast to switch off."""
    return nullcontext() if operand.is_meta else torch.autocast(operand.device.type, enabled=False)
