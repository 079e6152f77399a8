"""Remembers the fake tensors that each kind of op gave in a trace, and makes others like them."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import torch

from autostage.runtime import torch_private_export as private
from autostage.runtime.torch_private import FakeTensor

_CONSTANTS = {bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_CLONE = torch.ops.aten.clone.default


class _NotReusable(Exception):
    """The op's result may depend on more than the sizes and types of its operands."""


class _Result(NamedTuple):
    """How to make a fake tensor like one that an op gave before."""

    layout: private.FakeLayout
    is_view: bool
    """Whether it shares the memory of the op's first operand."""


class FakeResults:
    """Stands before the fake kernels, and makes the result of a repeated op without running its kernel.

    torch has such a cache too, but does the symbolic arithmetic of each size and stride again.
    """

    def __init__(self, dispatch: Callable[..., Any]) -> None:
        self._dispatch = dispatch
        self._recipes: dict[Hashable, Any] = {}
        self._next_clone: torch.Tensor | None = None
        self.value_reads = 0
        """Counts the kernels that go by their operands' values, also inside other ops.

        Such a result may be a plain size, where the model has asserted it for one particular tensor.
        """

    def __call__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _CLONE and self._next_clone is not None:
            return self._next_clone
        kwargs = kwargs or {}
        key = call_signature(op, args, kwargs)
        if recipe := self._recipes.get(key):
            return _made(recipe, args)
        reads = self.value_reads
        self.value_reads += _reads_values(op)
        result = self._dispatch(op, types, args, kwargs)
        if key and key not in self._recipes and reads == self.value_reads:
            try:
                self._recipes[key] = _recipe(result, args, kwargs)
            except _NotReusable:
                self._recipes[key] = None
        return result

    def as_computed_from(self, source: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        """Gives a new tensor a history in autograd. Any will do, since a trace runs no backward pass."""
        self._next_clone = tensor
        try:
            return _CLONE(source)
        finally:
            self._next_clone = None


def call_signature(op: Any, args: Any, kwargs: dict[str, Any]) -> Hashable | None:
    """Returns all that decides the sizes and types of a call's result, or None if that is not known."""
    if not _follows_from_operands(op):
        return None
    try:
        settings = torch.get_default_dtype(), torch.is_inference_mode_enabled()
        return op, _signature(args), _signature(tuple(kwargs.items())), settings
    except _NotReusable:
        return None


def is_reusable(result: Any) -> bool:
    """Whether it is one plain fake tensor, whose sizes do not depend on the data."""
    try:
        return type(result) is FakeTensor and bool(_signature(result))
    except _NotReusable:
        return False


def operands_of(args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    groups = (value if isinstance(value, list | tuple) else [value] for value in (*args, *kwargs.values()))
    return [value for group in groups for value in group if isinstance(value, torch.Tensor)]


@cache
def _follows_from_operands(op: Any) -> bool:
    """Whether it is an ATen op that changes no operand. Any other's fake kernel may be the user's code."""
    return getattr(op, "namespace", None) == "aten" and not private.is_mutable(op)


@cache
def _reads_values(op: Any) -> bool:
    tags = getattr(op, "tags", ())
    return torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags


def _signature(value: Any) -> tuple[Any, ...]:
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
    if not is_reusable(result) or result.requires_grad:
        raise _NotReusable
    operands = operands_of(args, kwargs)
    is_view = any(private.share_storage(result, operand) for operand in operands)
    if is_view and (len(operands) > 1 or operands[0] is not args[0]):
        raise _NotReusable
    if is_view and (result is args[0] or result.dtype != args[0].dtype):
        raise _NotReusable
    return _Result(private.FakeLayout(result), is_view)


def _made(recipe: Any, args: Any) -> Any:
    if isinstance(recipe, _Result):
        return recipe.layout.view_of(args[0]) if recipe.is_view else recipe.layout.new_tensor()
    return type(recipe)(_made(part, args) for part in recipe)
