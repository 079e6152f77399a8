"""`MaskRecipe`: builds an attention mask from the vectors behind it, whole or one tile at a time."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import fx, nn

from autostage.runtime.capture.program import ATTENTION_MASK, arguments, kind, shape_of

TRIANGLES = {"tril", "triu"}
_SIZE_AT = {"expand": 1, "view": 1, "reshape": 1, "new_ones": 1, "ones": 0, "zeros": 0, "full": 0}
"""The ops that take a shape, with its position among their arguments."""
_REARRANGING = {"view", "reshape", "unsqueeze", "slice"}


class MaskRecipe:
    """The ops between some vectors and a square mask. Its methods take the values of the `operands`."""

    def __init__(self, ops: list[fx.Node]) -> None:
        """The last op gives the mask."""
        self._ops = ops
        self.operands = list(dict.fromkeys(n for op in ops for n in op.all_input_nodes if n not in ops))
        graph = fx.Graph()
        device = graph.placeholder("target_device")
        copies = {node: graph.placeholder(node.name) for node in self.operands}
        for op in ops:
            copies[op] = copied = graph.node_copy(op, copies.__getitem__)
            copied.meta = {}
            copied.args, copied.kwargs = _on_device((copied.args, copied.kwargs), device)
        graph.output(copies[ops[-1]])
        build = fx.GraphModule(nn.Module(), graph).forward

        def if_needed(needed: bool, reach: int, *inputs: Any) -> torch.Tensor | None:
            return build(*inputs) if needed else None

        if_needed.__name__ = if_needed.__qualname__ = ATTENTION_MASK
        if_needed.recipe = self  # type: ignore[attr-defined]
        self.target = if_needed
        """The `ATTENTION_MASK` op: (whether it is needed, see `MaskClassifier.fact`, device, *operands)."""

    @cached_property
    def has_tiles(self) -> bool:
        """Whether every op keeps each pair of positions in its place."""
        sources = (op.all_input_nodes[0] for op in self._ops if kind(op) in _REARRANGING)
        square = shape_of(self._ops[-1])[-2:]
        return all(shape_of(node)[-2:] == square for node in (*self._ops, *sources))

    def tile(self, device: torch.device, inputs: Sequence[Any], rows: range, columns: range) -> torch.Tensor:
        """Returns the part of the mask for some queries and keys, and builds no more than that."""
        known = {
            node: tile_of(given, rows, columns) for node, given in zip(self.operands, inputs, strict=True)
        }
        for op in self._ops:
            name, target = kind(op), op.target
            assert callable(target)
            given, options = _on_device(fx.map_arg((op.args, op.kwargs), known.__getitem__), device)
            args = list(given)
            if name in _SIZE_AT:
                args[_SIZE_AT[name]] = [*args[_SIZE_AT[name]][:-2], len(rows), len(columns)]
            elif name in TRIANGLES:
                diagonal = fx.map_arg(arguments(op)["diagonal"], known.__getitem__)
                args, options = [args[0], diagonal + rows.start - columns.start], {}
            elif name == "slice" and arguments(op)["dim"] % args[0].ndim >= args[0].ndim - 2:
                args, options = args[:1], {}
            known[op] = target(*args, **options)
        mask: torch.Tensor = known[self._ops[-1]]
        return mask


def recipe_of(node: Any) -> MaskRecipe | None:
    return getattr(getattr(node, "target", None), "recipe", None)


def tile_of(operand: Any, rows: range, columns: range) -> Any:
    """Narrows the last two dimensions of a tensor, where they do not broadcast."""
    for dim, places in ((-2, rows), (-1, columns)):
        if isinstance(operand, torch.Tensor) and operand.ndim >= -dim and operand.shape[dim] != 1:
            operand = operand.narrow(dim, places.start, len(places))
    return operand


def _on_device(structure: Any, device: Any) -> Any:
    return fx.node.map_aggregate(structure, lambda a: device if isinstance(a, torch.device) else a)
