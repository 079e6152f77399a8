"""Finds the user's line at which a model without a graph first combines its samples."""

import math
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from autostage.runtime.torch_private import tree_leaves
from autostage.runtime.user_code.frames import current_user_line

_LARGEST = 2**24


class _Result(NamedTuple):
    read: int
    """The number of elements in the operands."""
    made: int
    total: float


class ResultLog(TorchFunctionMode):
    """Logs the size and the absolute sum of every float result of a pass."""

    def __init__(self) -> None:
        super().__init__()
        self.results: dict[tuple[str, str, int], _Result] = {}
        """Keyed by the user's line, the function, and how often that call has come before."""
        self._repeats = Counter[tuple[str, str]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        result = results[0] if isinstance(results, tuple) and results else results
        if isinstance(result, torch.Tensor) and result.is_floating_point() and result.numel() <= _LARGEST:
            call = current_user_line(), getattr(func, "__name__", "")
            read = sum(leaf.numel() for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
            if not (call[1].startswith("new_") or "empty" in call[1] or call[1] in ("to", "type_as")):
                total = float(result.detach().to_dense().abs().sum())
                self.results[*call, self._repeats[call]] = _Result(read, result.numel(), total)
            self._repeats[call] += 1
        return results


def first_combining_line(whole: ResultLog, parts: list[ResultLog]) -> str:
    """Returns the first line at which the whole batch's result is not the parts' results side by side."""
    for key, result in whole.results.items():
        pieces = [part.results[key] for part in parts if key in part.results]
        if len(pieces) == len(parts) and any(piece.read != result.read for piece in pieces):
            made, total = sum(piece.made for piece in pieces), sum(piece.total for piece in pieces)
            if made != result.made or not math.isclose(total, result.total, rel_tol=1e-5):
                return key[0]
    return ""
