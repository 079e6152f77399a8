"""The function between an expert's two products, written as plain data so that a graph can hold it."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

Gate = tuple[tuple[str, tuple[Any, ...], tuple[tuple[str, Any], ...]], ...]
"""Each op's name, arguments and keywords. "%0" stands for the input, and "%n" for the n-th op's result."""
CUTS = ("chunk", "split", "split_with_sizes", "slice", "narrow")
"""The views that a gate may take of its columns."""


def gate_of(source: fx.Node, ops: Sequence[fx.Node]) -> Gate:
    """The ops are ATen ops or `getitem`s, in order, and read only `source` and each other."""
    names = {node: f"%{number}" for number, node in enumerate([source, *ops])}

    def plain(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(plain, argument))
        return names[argument] if isinstance(argument, fx.Node) else argument

    return tuple(
        (getattr(op.target, "__name__", ""), plain(op.args), plain([*op.kwargs.items()])) for op in ops
    )


def gate_reads(gate: Gate) -> list[int]:
    """Returns the number of tensors that each of the gate's kernels reads."""
    kernels = (args for name, args, _ in gate if name.partition(".")[0] not in (*CUTS, "getitem"))
    return [sum(map(_is_value, args)) for args in kernels]


def apply_gate(gate: Gate, hidden: Tensor) -> Tensor:
    """The result has the dtype of `hidden`."""
    values = [hidden]

    def filled(argument: Any) -> Any:
        return values[int(argument[1:])] if _is_value(argument) else argument

    for name, args, keywords in gate:
        function = operator.getitem if name == "getitem" else operator.attrgetter(name)(torch.ops.aten)
        values.append(function(*map(filled, args), **{key: filled(given) for key, given in keywords}))
    return values[-1].to(hidden.dtype)


def _is_value(argument: Any) -> bool:
    return isinstance(argument, str) and argument.startswith("%")
