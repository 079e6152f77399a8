"""`Match`: some of a program's ops, and the call that gives the same result."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx


@dataclass(eq=False)
class NewOp:
    """An op that a match's call reads, and that the program lacks. Several matches may share one."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    value: torch.Tensor
    """A fake tensor like its result."""
    meta: dict[str, Any] = field(default_factory=dict)
    """Where its `meta` differs from that of the match's result."""


class Match(NamedTuple):
    """A value of the program that one call can compute, so that the ops behind it may go."""

    result: fx.Node
    target: Callable[..., Any]
    """A fused op, or an ATen op. Its result has the shape and the dtype of `result`."""
    args: tuple[Any, ...]
    """They may hold `NewOp`s and symbolic sizes too."""
    is_worthwhile: bool = False
    """It saves enough, by itself, for the job to run its graph in place of the user's module."""
