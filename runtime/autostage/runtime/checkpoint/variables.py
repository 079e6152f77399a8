"""Tracks the variables that a step may change, such as a counter that anneals the loss."""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import nn

from autostage.runtime.checkpoint.scopes import Scope, scopes
from autostage.runtime.data.samples import SampleStream
from autostage.runtime.torch_private import MODULE_REGISTRIES, forward_hooks
from autostage.runtime.user_code import plain_values
from autostage.runtime.user_code.plain_numbers import numbers_in
from autostage.runtime.user_code.references import instance_dict, reachable
from autostage.runtime.user_code.stale_models import built_modules

_Generator = random.Random | np.random.Generator | np.random.RandomState | torch.Generator
_NUMBER = bool | int | float
_CONSTANT = str | bytes | complex | range | torch.dtype
_Place = tuple[str, Any]
"""A scope's name, and a key in it."""


class Variables:
    """The variables in the closures, globals, classes and objects that the code of a step reaches.

    Those that the data set reaches are left out, since replaying the data restores them. Only the numbers of
    a data set that is not replayed, such as a curriculum's level, are kept.

    A flag that the first step set, and that has not changed since, is left out too. It usually guards set-up,
    such as opening a log, which a new process must do again.
    """

    def __init__(
        self, roots: dict[str, Any], saved_apart: Sequence[Any], data: Sequence[SampleStream]
    ) -> None:
        self._roots, self._closed = roots, {id(each) for each in (*saved_apart, *built_modules())}
        self._data, self._replayed = dict[int, Any](), set[object]()
        for samples in data if roots else ():
            sources = [samples.dataset, samples.collate_fn]
            reached = [value for value, _ in reachable(sources)]
            reached += [held for held in map(instance_dict, reached) if held is not None]
            self._data |= {id(value): value for value in reached}
            if samples.sequential:
                self._replayed |= {*map(id, reached), *(number.place for number in numbers_in(sources))}
        self._initial_flags = {(scope.name, key): flag for scope, key, flag in self._flags()}
        self._earlier_flags: dict[_Place, bool] | None = None
        self._set_once: dict[_Place, tuple[Scope, bool]] | None = None

    def values(self) -> Iterator[tuple[_Place, Any]]:
        for scope, key, value in self._kept():
            if (scope.name, key) not in (self._set_once or ()):
                yield (scope.name, key), value

    def flags(self) -> dict[_Place, bool]:
        """Returns, for each flag, whether it guards set-up and so is not restored."""
        return {
            place: place in (self._set_once or ())
            for place in (*self._initial_flags, *(self._set_once or ()))
        }

    def after_step(self) -> None:
        if self._set_once is None:
            self._set_once = {
                (scope.name, key): (scope, flag)
                for scope, key, flag in self._flags()
                if flag is not self._initial_flags.get((scope.name, key))
                and self._may_guard((scope.name, key))
            }
        for place, (scope, flag) in list(self._set_once.items()):
            if scope.get(place[1]) is not flag:
                del self._set_once[place]

    def restore(self, stored: dict[_Place, Any], flags: dict[_Place, bool]) -> None:
        self._earlier_flags = flags
        found = {scope.name: scope for scope in self._scopes()} if stored else {}
        if any(name not in found for name, _ in stored):
            # An older checkpoint names the items of a container that also holds an enum or a dtype.
            found = {scope.name: scope for scope in scopes(self._roots, self._closed, self._is_leaf)} | found
        for (name, key), value in stored.items():
            if name in found:
                found[name].restore(key, value)

    def _may_guard(self, place: _Place) -> bool:
        """Whether a flag that this process's first step set may guard set-up.

        A training phase may begin just after a resume, so the checkpoint's answer counts where it has one.
        """
        if self._earlier_flags is None:
            return True
        return self._earlier_flags.get(place, place in self._initial_flags)

    def _flags(self) -> Iterator[tuple[Scope, Any, bool]]:
        return (each for each in self._kept() if isinstance(each[2], bool))

    def _kept(self) -> Iterator[tuple[Scope, Any, Any]]:
        for scope in self._scopes():
            for key in scope.keys:
                value = scope.get(key)
                if self._is_value(value) and self._is_kept(scope, key, value):
                    yield scope, key, value

    def _scopes(self) -> Iterator[Scope]:
        return scopes(self._roots, self._closed, self._is_value)

    def _is_value(self, value: Any) -> bool:
        return (isinstance(value, Enum) or id(value) not in self._data) and is_data(value)

    def _is_leaf(self, value: Any) -> bool:
        return not isinstance(value, dict | list | tuple) and self._is_value(value)

    def _is_kept(self, scope: Scope, key: Any, value: Any) -> bool:
        if isinstance(value, _NUMBER):
            return self._replayed.isdisjoint([id(scope.holder), (id(scope.holder), key)])
        return id(scope.holder) not in self._data


def code_in(model: nn.Module) -> dict[str, Any]:
    """Returns the modules' classes, hooks and object attributes, as roots for `Variables`."""
    roots = {}
    for path, module in model.named_modules():
        roots[f"model/{path}/class"] = type(module)
        hooks = [hook for table in forward_hooks(module) for hook in table.values()]
        roots |= {f"model/{path}/hook {index}": hook for index, hook in enumerate(hooks)}
        held = ((name, value) for name, value in vars(module).items() if name not in MODULE_REGISTRIES)
        roots |= {f"model/{path}/{name}": value for name, value in held if not is_data(value)}
    return roots


def is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(is_data, value.items()))
    if isinstance(value, list | tuple | set | frozenset | deque):
        return all(map(is_data, value))
    if type(value) is torch.Tensor:
        return not value.requires_grad
    if isinstance(value, Enum):
        with suppress(plain_values.NotPlain):
            return plain_values.loads(plain_values.dumps(value)) is value
        return False
    return value is None or isinstance(value, _NUMBER | _CONSTANT | np.ndarray | np.generic | _Generator)
