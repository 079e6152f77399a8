"""Lets a trace go through `float(tensor)` and `math.exp(tensor.item())`, which want a real number."""

import builtins
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

_TRACED = torch.Tensor | torch.SymInt | torch.SymFloat
_FUNCTIONS = ("exp", "log", "log2", "log10", "sqrt")


@contextmanager
def symbolic_numbers(modules: Iterable[ModuleType]) -> Iterator[None]:
    """Replaces `float`, `int`, `round` and some of `math` in the modules, with forms that the tracer follows.

    The two types no longer work as dtypes, so this is only for a loss that cannot be traced without it.
    """
    functions = {name: _math_function(name) for name in _FUNCTIONS}
    imported: dict[int, Any] = {id(getattr(math, name)): function for name, function in functions.items()}
    imported[id(math)] = SimpleNamespace(**vars(math) | functions)
    built_in: dict[str, Any] = {
        "float": _cast(float, torch.sym_float),
        "int": _cast(int, torch.sym_int),
        "round": _round,
    }
    with ExitStack() as stack:
        for module in modules:
            names = vars(module)
            replaced = {name: imported[id(held)] for name, held in names.items() if id(held) in imported}
            replaced |= {name: function for name, function in built_in.items() if name not in names}
            for name, replacement in replaced.items():
                stack.enter_context(patch.object(module, name, replacement, create=True))
        yield


def _cast(kind: type, symbolic: Callable[[Any], Any]) -> type:
    class Cast(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind)

        def __call__(cls, *args: Any) -> Any:
            if args and isinstance(args[0], _TRACED):
                return symbolic(args[0].item() if isinstance(args[0], torch.Tensor) else args[0])
            return kind(*args)

    return Cast(kind.__name__, (), {})


def _math_function(name: str) -> Callable[..., Any]:
    def function(number: Any, *base: Any) -> Any:
        if base or not isinstance(number, _TRACED):
            return getattr(math, name)(number, *base)
        return getattr(_as_tensor(number), name)().item()

    return function


def _round(number: Any, digits: int | None = None) -> Any:
    if not isinstance(number, torch.SymFloat):
        return builtins.round(number, digits)
    return _as_tensor(number).round(decimals=digits or 0).item()


def _as_tensor(number: Any) -> torch.Tensor:
    if isinstance(number, torch.Tensor):
        return number.double()
    return torch.scalar_tensor(number, dtype=torch.float64)
