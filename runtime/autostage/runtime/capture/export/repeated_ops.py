"""Makes the trace of a deep model cheap, by working out each kind of op only once.

Export spends most of its time on the symbolic shape of each op's result and on the text of its stack, and
a model's layers repeat both. All of the model's Python still runs, as does torch's tracer and autograd. So
nothing has to be proved about a layer that reads its index, keeps a cache or has hooks: only answers that
follow from an op's operands alone are reused.
"""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode

from autostage.runtime import torch_private_export as private
from autostage.runtime.torch_private import FakeTensor

_ARITHMETIC = ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")
_CONSTANTS = {bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


@contextmanager
def reusing_repeated_ops() -> Iterator[None]:
    """Enter it inside the trace, directly around the pass."""
    tracing, fake_mode = get_proxy_mode(), private.active_fake_mode()
    assert tracing
    with ExitStack() as stack:
        stack.enter_context(patch.object(fake_mode, "dispatch", _FakeResults(fake_mode.dispatch)))
        stack_traces = _StackTraces(tracing.tracer)
        stack.enter_context(patch.object(tracing.tracer, "create_node", stack_traces.create_node))
        for name in _ARITHMETIC:
            stack.enter_context(patch.object(SymNode, name, _remembering(getattr(SymNode, name))))
        yield


def _remembering(method: Callable[[SymNode, SymNode], SymNode]) -> Callable[[SymNode, SymNode], SymNode]:
    """Caches arithmetic on sizes that no graph records, as when a kernel multiplies out its strides."""
    results: dict[Hashable, SymNode] = {}

    def remembered(left: SymNode, right: SymNode) -> SymNode:
        are_sizes = type(left.hint) is int and type(right.hint) is int
        if not are_sizes or get_proxy_mode():
            return method(left, right)
        key = left.shape_env, private.first_formula(left), private.first_formula(right)
        if (result := results.get(key)) is None:
            result = results[key] = method(left, right)
        return result

    return remembered


class _NotReusable(Exception):
    """The op's result may depend on more than the sizes and types of its operands."""


class _Result(NamedTuple):
    """How to make a fake tensor like one that an op gave before."""

    like: private.FakeLayout
    is_view: bool
    """Whether it shares the memory of the op's first operand."""


class _FakeResults:
    """Stands before the fake kernels, and makes the result of a repeated op without running its kernel.

    torch has such a cache too, but does the symbolic arithmetic of each size and stride again.
    """

    def __init__(self, dispatch: Callable[..., Any]) -> None:
        self._dispatch = dispatch
        self._results: dict[Hashable, Any] = {}

    def __call__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _follows_from_operands(op):
            return self._dispatch(op, types, args, kwargs)
        try:
            settings = torch.get_default_dtype(), torch.is_inference_mode_enabled()
            key = op, _signature(args), _signature(tuple(kwargs.items())), settings
        except _NotReusable:
            return self._dispatch(op, types, args, kwargs)
        if known := self._results.get(key):
            return _made(known, args)
        result = self._dispatch(op, types, args, kwargs)
        if key not in self._results:
            try:
                self._results[key] = _recipe(result, args, kwargs)
            except _NotReusable:
                self._results[key] = None
        return result


@cache
def _follows_from_operands(op: Any) -> bool:
    """Whether it is an ATen op that changes no operand. Any other's fake kernel may be the user's code."""
    return getattr(op, "namespace", None) == "aten" and not private.is_mutable(op)


def _signature(value: Any) -> Hashable:
    """Returns all that a fake kernel can see of an operand."""
    kind = type(value)
    if kind in _CONSTANTS:
        return kind, value  # 1, 1.0 and True are equal, yet promote differently.
    if kind is FakeTensor:
        if value.constant is not None or not private.is_plain_fake(value):
            raise _NotReusable
        sizes = (*value.shape, *value.stride(), value.storage_offset())
        return value.dtype, value.fake_device, value.requires_grad, *map(_formula, sizes)
    if kind is torch.SymInt:
        return kind, _formula(value)
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    raise _NotReusable


def _formula(size: Any) -> Hashable:
    if type(size) is int:
        return size
    if not size.node.has_hint():  # It depends on the data, and each op that gives one needs a new symbol.
        raise _NotReusable
    formula: Hashable = size.node.expr
    return formula


def _recipe(result: Any, args: Any, kwargs: Any) -> Any:
    """Returns a `_Result` for each tensor of an op's result, in the same structure."""
    if type(result) in (list, tuple):
        return type(result)(_recipe(part, args, kwargs) for part in result)
    if type(result) is not FakeTensor or result.requires_grad:
        raise _NotReusable
    _signature(result)
    operands = [leaf for leaf in private.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    is_view = any(private.share_storage(result, operand) for operand in operands)
    if is_view and (len(operands) > 1 or operands[0] is not args[0]):
        raise _NotReusable
    if is_view and (result is args[0] or result.dtype != args[0].dtype):
        raise _NotReusable
    return _Result(private.FakeLayout(result), is_view)


def _made(recipe: Any, args: Any) -> Any:
    if isinstance(recipe, _Result):
        return recipe.like.view_of(args[0]) if recipe.is_view else recipe.like.new_tensor()
    return type(recipe)(_made(part, args) for part in recipe)


class _StackTraces:
    """Gives a new node the text of an earlier node's stack, if the same calls led to both."""

    def __init__(self, tracer: Any) -> None:
        self._tracer, self._create_node = tracer, tracer.create_node
        self._texts: dict[tuple[int, ...], str] = {}
        self._codes: list[CodeType] = []
        """Holding them keeps their ids from being used again."""

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        codes, places = [], []
        frame: FrameType | None = sys._getframe(1)
        while frame:
            codes.append(frame.f_code)
            places.append(frame.f_lasti)
            frame = frame.f_back
        key, records = (*map(id, codes), *places), self._tracer.record_stack_traces
        text = self._texts.get(key)
        self._tracer.record_stack_traces = records and text is None
        try:
            node: fx.Node = self._create_node(*args, **kwargs)
        finally:
            self._tracer.record_stack_traces = records
        if text is not None:
            node.stack_trace = node.stack_trace or text
        elif node.stack_trace:
            self._texts[key] = node.stack_trace
            self._codes += codes
        return node
