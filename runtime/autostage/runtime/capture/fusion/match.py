"""`Match`: some of a program's ops, and the call that gives the same result."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx


class Match(NamedTuple):
    """A value of the program that one call can compute, so that the ops behind it may go."""

    result: fx.Node
    target: Callable[..., Any]
    """A fused op, or an ATen op. Its result has the shape and the dtype of `result`."""
    args: tuple[Any, ...]
    is_worthwhile: bool = False
    """It saves enough, by itself, for the job to run its graph in place of the user's module."""
