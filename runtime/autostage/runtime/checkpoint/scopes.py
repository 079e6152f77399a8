"""Finds the variables of the job's own code, and names them alike in every process."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from autostage.runtime.user_code.references import codes_in, global_names, is_job_module, namespace_of

_MOST_ITEMS = 1024


class Scope(NamedTuple):
    """A place that holds variables: a closure's cell, globals, a class, an object or a container."""

    name: str
    holder: Any
    keys: Collection[Any]

    def get(self, key: Any) -> Any:
        with suppress(LookupError, ValueError):
            if isinstance(self.holder, CellType):
                return self.holder.cell_contents
            return (vars(self.holder) if isinstance(self.holder, type) else self.holder)[key]

    def restore(self, key: Any, stored: Any) -> None:
        """Sets a variable, in place where possible, since other names may refer to the same object."""
        live = self.get(key)
        if type(live) is type(stored) is torch.Tensor and live.shape == stored.shape:
            live.copy_(stored)
        elif type(live) is type(stored) and isinstance(live, dict | set | list | deque):
            live.clear()
            (live.update if isinstance(live, dict | set) else live.extend)(stored)
        elif isinstance(self.holder, CellType):
            self.holder.cell_contents = stored
        elif isinstance(self.holder, type):
            setattr(self.holder, key, stored)
        elif isinstance(self.holder, dict) or (isinstance(self.holder, list) and key < len(self.holder)):
            self.holder[key] = stored


def scopes(
    roots: Mapping[str, Any], closed: Collection[int], is_value: Callable[[Any], bool]
) -> Iterator[Scope]:
    """Yields the scopes that can be reached from `roots`.

    It does not enter objects whose ids are in `closed`, or for which `is_value` is true.
    """
    pending, seen = deque(roots.items()), dict[int, Any]()
    while pending:
        path, value = pending.popleft()
        if id(value) in seen or id(value) in closed:
            continue
        seen[id(value)] = value
        pending.extend((f"{path}/{name}", part) for name, part in _parts(value))
        for scope in _scopes_of(path, value):
            yield scope
            held = ((key, scope.get(key)) for key in scope.keys)
            pending.extend((f"{scope.name}/{key}", item) for key, item in held if not is_value(item))


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind is MethodType:
        yield from (("self", value.__self__), ("function", value.__func__))
    elif kind is partial:
        yield from (("function", value.func), ("args", value.args), ("keywords", value.keywords))
    elif kind is FunctionType:
        yield "wrapped", getattr(value, "__wrapped__", None)
        yield "defaults", value.__defaults__ if is_job_module(value.__globals__) else None
    elif kind in (staticmethod, classmethod):
        yield "function", value.__func__
    elif issubclass(kind, type):
        yield from ((base.__name__, base) for base in value.__bases__ if is_job_module(namespace_of(base)))
    elif is_job_module(namespace_of(kind)):
        yield "class", kind


def _scopes_of(path: str, value: Any) -> Iterator[Scope]:
    kind = type(value)
    if kind is FunctionType:
        if is_job_module(value.__globals__):
            yield from _scopes_of_function(path, value)
    elif issubclass(kind, type):
        if is_job_module(namespace_of(value)):  # `__init__` and the like do not run in a step.
            keys = [key for key in vars(value) if key == "__call__" or not key.startswith("__")]
            yield Scope(f"{value.__module__}.{value.__qualname__}", value, keys)
    elif issubclass(kind, dict):
        yield Scope(path, value, [key for key in list(value)[:_MOST_ITEMS] if type(key) in (str, int)])
    elif kind in (list, tuple):
        yield Scope(path, value, range(min(len(value), _MOST_ITEMS)))
    elif issubclass(kind, nn.Module | SimpleNamespace | Namespace) or is_job_module(namespace_of(kind)):
        with suppress(TypeError):
            yield Scope(path, vars(value), list(vars(value)))


def _scopes_of_function(path: str, function: FunctionType) -> Iterator[Scope]:
    codes, namespace = list(codes_in(function.__code__)), function.__globals__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield Scope(f"{path}/{name}", cell, [name])
    named = {name for code in codes for name in (*global_names(code), *global_names(code, "STORE_GLOBAL"))}
    yield Scope(namespace["__name__"], namespace, sorted(named & namespace.keys()))
    yield Scope(path, vars(function), list(vars(function)))
    for module in map(namespace.get, sorted(named)):
        if type(module) is ModuleType and is_job_module(vars(module)):
            attributes = {name for code in codes for name in code.co_names}
            yield Scope(module.__name__, vars(module), sorted(attributes & vars(module).keys()))
