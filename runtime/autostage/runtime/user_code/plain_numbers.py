"""Finds the Python numbers that a piece of the user's code holds, such as its counters and settings."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from autostage.runtime.user_code.references import (
    codes_in,
    global_names,
    instance_dict,
    is_job_module,
    reachable,
)


class HeldNumber(NamedTuple):
    """A number in the user's objects, with the place where it can be read again or changed."""

    holder: Any
    """A dict, a list or a cell."""
    key: Any
    value: float
    """Its value when it was found."""

    @property
    def place(self) -> tuple[int, Any]:
        return id(self.holder), self.key

    def now(self) -> Any:
        with suppress(LookupError, ValueError):
            return self.holder.cell_contents if isinstance(self.holder, CellType) else self.holder[self.key]

    def set(self, value: float) -> None:
        if isinstance(held := self.now(), torch.Tensor):
            held.data.fill_(value)
        elif isinstance(self.holder, CellType):
            self.holder.cell_contents = value
        else:
            self.holder[self.key] = value


def numbers_in(roots: Iterable[Any], stop: Callable[[Any], bool] = lambda _: False) -> Iterator[HeldNumber]:
    """Yields the numbers that the roots can reach, including scalar tensors such as an optimizer's `step`."""
    for value, _ in reachable(roots, stop):
        for holder, key in _places(value):
            held = HeldNumber(holder, key, 0).now()
            if type(held) is torch.Tensor and not held.ndim and held.is_cpu and not held.is_complex():
                held = held.item()
            if type(held) in (bool, int, float) and held == held:
                yield HeldNumber(holder, key, held)


def _places(value: Any) -> list[tuple[Any, Any]]:
    kind = type(value)
    if kind is CellType:
        return [(value, None)]
    if kind is list:
        return [(value, index) for index in range(min(len(value), 64))]
    if kind is FunctionType:
        codes = codes_in(value.__code__)
        names = (
            name for code in codes for name in (*global_names(code), *global_names(code, "STORE_GLOBAL"))
        )
        return [(value.__globals__, name) for name in names] if is_job_module(value.__globals__) else []
    if issubclass(kind, type | ModuleType):
        return []
    holder = value if issubclass(kind, dict) else instance_dict(value) or {}
    return [(holder, key) for key in list(holder)]
