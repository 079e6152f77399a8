"""Records how transformers splits, joins and transposes weights as it saves them, as plain data.

The record is an *expression*: `{"tensor": name}`, or `{"op": ..., "args": ..., "kwargs": ..., "index": ...}`
with expressions among its arguments. Its ops only move elements, so one from a file is safe to evaluate.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch

from autostage.runtime.torch_private import tree_map_only

Expression = dict[str, Any]

_CPU = torch.device("cpu")
_SAME = {"alias", "clone", "detach"}
_RESHAPES = {"view", "_unsafe_view", "reshape"}
_OPS = {
    *("cat", "stack", "split", "split_with_sizes", "unbind", "slice", "select"),
    *("t", "transpose", "permute", "squeeze", "unsqueeze", "reshape"),
}


class RecordingTensor(torch.Tensor):
    """A tensor without values that keeps an expression. Any other use raises NotImplementedError."""

    expression: Expression

    def __new__(cls, like: torch.Tensor, expression: Expression) -> "RecordingTensor":
        tensor = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=_CPU)
        tensor.expression = expression
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = func.overloadpacket.__name__
        if name in _SAME:
            return cls(args[0], args[0].expression)
        name = "reshape" if name in _RESHAPES else name
        if name not in _OPS:
            raise NotImplementedError(f"{func} does more than move elements")

        def recorded(tensor: torch.Tensor) -> Expression:
            if not isinstance(tensor, cls):
                raise NotImplementedError(f"{func} takes a tensor that is no weight")
            return tensor.expression

        call = {"op": name, "args": list(args), "kwargs": kwargs or {}}
        on_meta = tree_map_only(
            torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), call
        )
        results, call = (
            func(*on_meta["args"], **on_meta["kwargs"]),
            tree_map_only(torch.Tensor, recorded, call),
        )
        if isinstance(results, torch.Tensor):
            return cls(results, call)
        return [cls(result, call | {"index": index}) for index, result in enumerate(results)]


def operands(expression: Any) -> list[str]:
    """Returns the names of the tensors that an expression reads."""
    if isinstance(expression, list):
        return list(dict.fromkeys(name for item in expression for name in operands(item)))
    if not isinstance(expression, dict):
        return []
    return [expression["tensor"]] if "tensor" in expression else operands(expression["args"])


def evaluate(expression: Any, tensors: Mapping[str, torch.Tensor], results: dict[str, Any]) -> Any:
    """`results` is a cache for expressions over the same `tensors`, such as a layer's many experts."""
    if isinstance(expression, list):
        return [evaluate(item, tensors, results) for item in expression]
    if not isinstance(expression, dict):
        return expression
    if "tensor" in expression:
        return tensors[expression["tensor"]]
    op, args, kwargs = expression["op"], expression["args"], expression["kwargs"]
    if op not in _OPS:
        raise ValueError(f"{op!r:.40} is not a way to rearrange a tensor")
    if (call := json.dumps([op, args, kwargs])) not in results:
        results[call] = getattr(torch.ops.aten, op)(*evaluate(args, tensors, results), **kwargs)
    return results[call][expression["index"]] if "index" in expression else results[call]


def undo(
    parts: list[tuple[Expression, torch.Tensor]], shapes: Mapping[str, list[int]]
) -> dict[str, torch.Tensor]:
    """Returns the tensors of those shapes from which the expressions give the parts."""
    sizes = [math.prod(shape) for shape in shapes.values()]

    def divided(flat: torch.Tensor) -> dict[str, torch.Tensor]:
        return {name: run.view(shapes[name]) for name, run in zip(shapes, flat.split(sizes), strict=True)}

    # Evaluated on the elements' own positions, an expression says where each of its values came from.
    positions, results = divided(torch.arange(sum(sizes))), dict[str, Any]()
    values = torch.zeros(sum(sizes), dtype=parts[0][1].dtype)
    for expression, part in parts:
        values[evaluate(expression, positions, results)] = part
    return divided(values)
