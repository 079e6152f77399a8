"""Finds the variables that a piece of the user's code reads, without running it.

Unlike `reachable`, it opens only the attributes and keys that the job's code names. A loss and a callback may
then be methods of one object, each with variables of its own.
"""

import dis
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from autostage.runtime.torch_private import MODULE_REGISTRIES
from autostage.runtime.user_code.references import (
    codes_in,
    global_names,
    instance_dict,
    is_job_module,
    namespace_of,
    reachable,
)

_MAX_SAMPLES = 64
"""How many items of a list or of the job's dict are opened. A longer one holds samples."""
_CALLED_FOR_THE_JOB = (
    *("forward", "get_lr", "compute_loss", "__call__", "__getattr__"),
    *("__getitem__", "__getitems__", "__iter__", "__next__", "__len__"),
)


class Variable(NamedTuple):
    """A place in the user's objects that holds a value."""

    holder: Any
    """A mapping, a list or a cell."""
    key: Any
    name: str

    @property
    def place(self) -> tuple[int, Any]:
        return id(self.holder), self.key

    def now(self) -> Any:
        """Returns the value, or None if it is gone. It calls no `__getitem__` of the user's."""
        kind = type(self.holder)
        with suppress(LookupError, ValueError):
            if kind is CellType:
                return self.holder.cell_contents
            if issubclass(kind, list):
                return list.__getitem__(self.holder, self.key)
            return dict.get(self.holder, self.key) if issubclass(kind, dict) else self.holder[self.key]

    def may_be_in(self, holders: Mapping[int, Any]) -> bool:
        """A class's attributes always may, since their mapping has no lasting identity."""
        return id(self.holder) in holders or type(self.holder) is MappingProxyType


def holders_reached_by(roots: Iterable[Any]) -> dict[int, Any]:
    """Returns, by their ids, all that the roots' code could write to."""
    found = [value for value, _ in reachable(roots)]
    found += [value.__globals__ if type(value) is FunctionType else instance_dict(value) for value in found]
    return {id(value): value for value in found if value is not None}


def variables_read_by(roots: Iterable[Any]) -> list[Variable]:
    """Returns the variables that calling or indexing the roots may read."""
    return _Search(roots).variables


class _Search:
    """Follows the names in the job's code through the objects, until neither gives anything new."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.variables: list[Variable] = []
        self._words = set(_CALLED_FOR_THE_JOB)
        self._unnamed: dict[Any, list[Variable]] = defaultdict(list)
        """By their keys, the variables that no code has named so far."""
        self._dicts: list[tuple[dict[Any, Any], str]] = []
        self._pending, seen = deque((root, "", False) for root in roots), dict[int, Any]()
        while self._pending or self._dicts:
            if not self._pending:
                self._open_dict(*self._dicts.pop())
                continue
            value, name, in_library = self._pending.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                self._open(value, name, in_library)

    def _open(self, value: Any, name: str, in_library: bool) -> None:
        """`in_library` says that a library's module holds the value, and may read any part of it."""
        kind = type(value)  # isinstance would wake a lazy proxy.
        if kind is FunctionType:
            self._open_function(value)
        elif kind is MethodType:
            self._follow([value.__self__, value.__func__], name)
        elif kind in (staticmethod, classmethod, property):
            self._follow([value.fget if kind is property else value.__func__], name)
        elif issubclass(kind, partial):
            self._follow([value.func, value.args, value.keywords], name)
        elif issubclass(kind, tuple):
            self._follow(value[:_MAX_SAMPLES], name)
        elif issubclass(kind, list):
            for index in range(min(len(value), _MAX_SAMPLES)):
                self._add(Variable(value, index, name), in_library)
        elif kind is ModuleType:
            self._add_if_named(vars(value) if is_job_module(vars(value)) else {})
        elif issubclass(kind, type):
            for base in value.__mro__:
                self._add_if_named(vars(base) if is_job_module(namespace_of(base)) else {})
        elif issubclass(kind, torch.optim.Optimizer):
            for group in value.param_groups:
                self._add_all(group, False)
        elif issubclass(kind, dict) and in_library:
            self._add_all(value, True)
        elif issubclass(kind, dict):
            self._add_if_named(dict(islice(dict.items(value), _MAX_SAMPLES)), value)
            self._dicts.append((value, name))
        elif not issubclass(kind, torch.Tensor):
            self._open_object(value, in_library)

    def _open_function(self, function: FunctionType) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        if not is_job_module(function.__globals__):  # It may wrap one of the job's.
            held = (Variable(cell, None, "").now() for cell in cells)
            self._follow([each for each in held if type(each) in (FunctionType, MethodType)], "")
            self._follow([vars(function).get("__wrapped__")], "")
            return
        for cell, name in zip(cells, code.co_freevars, strict=True):
            self._add(Variable(cell, None, name), False)
        self._follow([function.__defaults__, function.__kwdefaults__], code.co_name)
        for inner in codes_in(code):
            for name in global_names(inner):
                self._add(Variable(function.__globals__, name, name), False)
            for op in dis.get_instructions(inner):
                if op.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST"):
                    for word in op.argval if type(op.argval) is tuple else [op.argval]:
                        self._learn(word)

    def _open_object(self, value: Any, in_library: bool) -> None:
        kind, attributes = type(value), instance_dict(value) or {}
        is_module, is_jobs = issubclass(kind, nn.Module), is_job_module(namespace_of(kind))
        self._follow([kind], "")
        if (is_module or in_library) and not is_jobs:
            self._add_all(attributes, True)
            return
        self._add_if_named(attributes)
        for name in MODULE_REGISTRIES & attributes.keys() if is_module else ():
            self._add(Variable(attributes, name, name), True)

    def _open_dict(self, held: dict[Any, Any], name: str) -> None:
        """A dict of which no key is named is read by a loop, or by computed keys."""
        if self._words.isdisjoint(keys := list(islice(dict.keys(held), _MAX_SAMPLES))):
            for key in keys:
                self._add(Variable(held, key, f"{name}[{key!r}]"), False)

    def _learn(self, word: Any) -> None:
        if type(word) is str:
            self._words.add(word)
            for variable in self._unnamed.pop(word, ()):
                self._add(variable, False)

    def _add_if_named(self, keys: Mapping[Any, Any], holder: Any = None) -> None:
        for key in list(keys):
            variable = Variable(keys if holder is None else holder, key, str(key))
            if key in self._words:
                self._add(variable, False)
            else:
                self._unnamed[key].append(variable)

    def _add_all(self, holder: Mapping[Any, Any], in_library: bool) -> None:
        for key in list(holder):
            self._add(Variable(holder, key, str(key)), in_library)

    def _add(self, variable: Variable, in_library: bool) -> None:
        value = variable.now()
        if not (in_library and issubclass(type(value), dict | set)):  # Each module has many tables.
            self.variables.append(variable)
        self._pending.append((value, variable.name, in_library))

    def _follow(self, values: Iterable[Any], name: str) -> None:
        self._pending.extend((value, name, False) for value in values)
