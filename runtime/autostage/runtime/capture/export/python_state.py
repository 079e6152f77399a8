"""Notices a forward pass that keeps state in Python, which a traced graph would freeze."""

import random
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType, MethodType, ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from autostage.runtime.capture.errors import Uncapturable
from autostage.runtime.capture.export.frozen_weights import FrozenWeights
from autostage.runtime.torch_private import MODULE_REGISTRIES, forward_hooks, tree_leaves
from autostage.runtime.user_code.frames import current_user_line, is_installed, is_user_file, user_line
from autostage.runtime.user_code.references import instance_dict

StateReader = Callable[[], Any]

_PLAIN = bool | int | float | str
_MISSING = object()


class StateChanged(Uncapturable):
    """Raised when a pass changes Python state at a line not yet known. `line_that_changes` finds it."""


def user_modules(model: nn.Module, loss: object) -> list[ModuleType]:
    """The user's own Python modules that define the model's classes and the loss."""
    names = {type(module).__module__ for module in model.modules()} | {getattr(loss, "__module__", "")}
    found = [sys.modules[name] for name in names if name in sys.modules]
    files = [getattr(module, "__file__", None) or "<" for module in found]
    return [m for m, file in zip(found, files, strict=True) if is_user_file(file) and not is_installed(file)]


class PassRecord:
    """What one pass did to the state in Python, and which calls it made to torch.

    A change is harmless if the next pass changes nothing and makes the same calls, as after a flag that is
    set once. Every later pass then starts from the same state, and so does the same again.
    """

    def __init__(self, model: nn.Module, loss: object) -> None:
        self._model, self._loss = model, loss
        self.change: Uncapturable | None = None
        """The first change that the pass did not undo."""
        self.calls: list[tuple[Any, ...]] = []
        self._lasting: list[tuple[nn.Module, str, Any]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Records the changes and calls. Enter it directly around the pass."""
        probes = dict(_state_readers(self._model, self._loss))
        before = {what: probe() for what, probe in probes.items()}
        attributes = [(*place, _frozen(place[2])) for place in _containers(self._model)]
        with _watching_attributes() as writes, _CallLog(self.calls), FrozenWeights(self._model) as frozen:
            yield
        frozen.require_restored()
        for write in writes.values():
            value = getattr(write.module, write.name, _MISSING)
            is_plain = isinstance(value, _PLAIN | None) or _is_plain_collection(value)
            if _is_restored(value, write.old) or (is_plain and _same(value, write.old)):
                continue
            if write.was_read:
                owner = type(write.module).__name__
                change = Uncapturable(
                    f"{owner}.{write.name} carries state from one pass to the next{write.line}"
                )
                if not is_plain:
                    raise change
                self.change = self.change or change
            if is_plain:
                self._lasting.append((write.module, write.name, value))
        self._lasting[:0] = [(m, name, value) for m, name, value, old in attributes if _frozen(value) != old]
        for what, probe in probes.items():
            if probe() != before[what]:
                self.change = self.change or StateChanged(what)

    @contextmanager
    def around_export(self) -> Iterator[None]:
        """Keeps the pass's attribute changes if the export succeeds, and undoes its hooks if it fails.

        Export restores attributes but not hooks. A flag that says a hook is registered must stay or go with
        it.
        """
        hooks = [(table, dict(table)) for module in self._model.modules() for table in forward_hooks(module)]
        try:
            yield
        except BaseException:
            for table, held in hooks:
                table.clear()
                table.update(held)
            raise
        for module, name, value in self._lasting:
            if name in vars(module) or not hasattr(module, name) or hasattr(type(module), name):
                vars(module)[name] = value


class _CallLog(TorchFunctionMode):
    """Logs every torch call, including those that no graph holds, such as `requires_grad_`."""

    def __init__(self, calls: list[tuple[Any, ...]]) -> None:
        super().__init__()
        self._calls = calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name != "__get__":
            self._calls.append((name, *(repr(v) for v in (*args, *kwargs.values()) if isinstance(v, _PLAIN))))
        return func(*args, **kwargs)


@contextmanager
def line_that_changes(change: StateChanged, model: nn.Module, loss: object) -> Iterator[None]:
    """Steps through the user's lines and raises at the first that changes the state."""
    probe = dict(_state_readers(model, loss))[
        str(change)
    ]  # anew, as export replaces the containers that it restores
    before = probe()
    last: list[traceback.FrameSummary] = []

    def step(frame: FrameType, event: str, _argument: Any) -> Any:
        filename = frame.f_code.co_filename
        if not is_user_file(filename):
            return None
        if probe() != before:
            raise Uncapturable(f"{change}{user_line(last)}")
        if event == "line":
            last.append(traceback.FrameSummary(filename, frame.f_lineno, "", lookup_line=False))
        return step

    previous = sys.gettrace()
    sys.settrace(step)
    try:
        yield
    finally:
        sys.settrace(previous)
    raise Uncapturable(str(change))


@dataclass
class _Write:
    """A pass's first write to one attribute of a module."""

    module: nn.Module
    name: str
    old: Any
    was_read: bool
    """An attribute that is read and then replaced may carry state. One only written is a scratch pad."""
    line: str


@contextmanager
def _watching_attributes() -> Iterator[dict[tuple[int, str], _Write]]:
    reads, writes = set[tuple[int, str]](), dict[tuple[int, str], _Write]()
    set_attribute = nn.Module.__setattr__

    def read(module: nn.Module, name: str) -> Any:
        if is_user_file(sys._getframe(1).f_code.co_filename):
            reads.add((id(module), name))
        return object.__getattribute__(module, name)

    def write(module: nn.Module, name: str, value: Any) -> None:
        key = id(module), name
        if key not in writes and is_user_file(sys._getframe(1).f_code.co_filename):
            line = current_user_line() if key in reads else ""
            writes[key] = _Write(module, name, getattr(module, name, _MISSING), key in reads, line)
        set_attribute(module, name, value)

    with patch.object(nn.Module, "__getattribute__", read), patch.object(nn.Module, "__setattr__", write):
        yield writes


def _containers(model: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    """Yields the attributes that may change in place. Replaced ones are judged by their writes."""
    for module in model.modules():
        for name, value in vars(module).items():
            if name not in MODULE_REGISTRIES and not isinstance(value, _PLAIN | torch.Tensor | None):
                yield module, name, value


def _is_plain_collection(value: Any) -> bool:
    return isinstance(value, list | tuple | dict) and all(
        isinstance(leaf, _PLAIN | None) for leaf in tree_leaves(value)
    )


def _is_restored(value: Any, old: Any) -> bool:
    """Whether it is the old object, or a callable made anew from the same parts."""
    if type(value) is type(old) is partial:
        parts, old_parts = ([f.func, *f.args, *f.keywords, *f.keywords.values()] for f in (value, old))
        return len(parts) == len(old_parts) and all(map(_is_restored, parts, old_parts))
    return value is old or (
        type(value) is type(old) and isinstance(value, MethodType | _PLAIN) and value == old
    )


def _same(plain: Any, other: Any) -> bool:
    is_plain = isinstance(other, _PLAIN | None) or _is_plain_collection(other)
    return is_plain and repr(plain) == repr(other)


def _state_readers(model: nn.Module, loss: object) -> Iterator[tuple[str, StateReader]]:
    yield "the forward pass draws from Python's random", random.getstate
    yield "the forward pass draws from NumPy's random", lambda: _frozen(list(np.random.get_state()))

    def watch(name: str, read: StateReader) -> tuple[str, StateReader]:
        return f"the forward pass changes {name}", lambda: _frozen(read())

    paths = {module: path or type(module).__name__ for path, module in model.named_modules()}
    yield "the forward pass changes a module's train or eval mode", lambda: [m.training for m in paths]
    for module, name, value in _containers(model):
        yield watch(f"{paths[module]}.{name}", lambda value=value: value)  # type: ignore[misc]
    for source in user_modules(model, loss):
        for name in [name for name in vars(source) if not name.startswith("__")]:
            yield watch(f"{source.__name__}.{name}", lambda s=source, n=name: vars(s).get(n))  # type: ignore[misc]
    code = getattr(loss, "__code__", None)
    for name, cell in zip(
        getattr(code, "co_freevars", ()), getattr(loss, "__closure__", None) or (), strict=True
    ):
        yield watch(name, lambda cell=cell: cell.cell_contents)  # type: ignore[misc]
    if code is None and loss is not None:
        yield watch("the loss object", lambda: loss)


def _frozen(value: Any, depth: int = 2) -> Any:
    """Returns a comparable copy of the plain data in a value, or None. The graph covers tensors."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return _frozen(list(value.get_state()))
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.size <= 10_000 else None
    if depth == 0 or isinstance(value, nn.Module | ModuleType):
        return None
    if isinstance(value, list | tuple | deque):
        return len(value), [_frozen(item, depth - 1) for item, _ in zip(value, range(100), strict=False)]
    if not isinstance(value, dict):
        kind = value if isinstance(value, type) else type(value)
        file = getattr(sys.modules.get(kind.__module__), "__file__", None) or "<"
        if instance_dict(value) is None or not is_user_file(file) or is_installed(file):
            return None
        value = vars(value)
    items = (
        (key, _frozen(item, depth - 1)) for (key, item), _ in zip(value.items(), range(1000), strict=False)
    )
    return {key: item for key, item in items if item is not None}
