"""Decides `if torch.rand(()) < rate` in a trace where the rate is zero, as layer drop's usually is."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_AT_RATE_ZERO = {"lt": False, "__lt__": False, "ge": True, "__ge__": True}


class ZeroProbabilities(TorchFunctionMode):
    """Answers `bool(torch.rand(...) < 0)` and its negation, which export would take for data-dependent."""

    def __init__(self) -> None:
        super().__init__()
        # By id. Holding the tensors keeps their ids from being used again.
        self._draws: dict[int, torch.Tensor] = {}
        self._decided: dict[int, tuple[torch.Tensor, bool]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = getattr(func, "__name__", ""), id(args[0]) if args else None
        if name == "__bool__" and first in self._decided:
            return self._decided[first][1]
        result = func(*args, **(kwargs or {}))
        if func is torch.rand:
            self._draws[id(result)] = result
        elif first in self._draws and name in _AT_RATE_ZERO and _is_zero(args[1:]):
            self._decided[id(result)] = result, _AT_RATE_ZERO[name]
        elif first is not None and name != "__get__":  # It may have been written to.
            self._draws.pop(first, None)
            self._decided.pop(first, None)
        return result


def _is_zero(operands: tuple[Any, ...]) -> bool:
    return len(operands) == 1 and type(operands[0]) in (int, float) and operands[0] == 0
