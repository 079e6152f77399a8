"""What the finders share: reading single ops, and telling whether some ops may become one."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import fx

from autostage.runtime.capture.analysis.aliases import Aliases, written_inputs
from autostage.runtime.capture.program import Program, arguments, kind, value
from autostage.runtime.capture.regions import grad_is_enabled
from autostage.runtime.torch_private import is_aten_op

_LARGE_MODEL_ELEMENTS = 2**29


def is_op(node: Any, *kinds: str) -> bool:
    """Whether the node is one of these ATen ops."""
    return isinstance(node, fx.Node) and kind(node) in kinds and is_aten_op(node.target)


def is_float(node: Any) -> bool:
    traced = value(node) if isinstance(node, fx.Node) else None
    return isinstance(traced, torch.Tensor) and traced.is_floating_point() and traced.layout == torch.strided


def is_number(operand: Any) -> bool:
    return type(operand) in (int, float)


def is_cast(node: Any) -> bool:
    """Whether the op gives a floating-point tensor another such dtype, or the same."""
    return is_op(node, "to", "type_as", "_to_copy") and is_float(node) and is_float(node.args[0])


def may_skip(op: fx.Node) -> bool:
    """Whether a gradient may go past the op: it does not stop there, and no hook waits for it."""
    return grad_is_enabled(op) and not any(kind(user) == "gradient_hook" for user in op.users)


def uncast(node: Any) -> Any:
    """Returns the value behind any casts that lose nothing."""
    while is_cast(node):
        before, after = value(node.args[0]).dtype, value(node).dtype
        if torch.promote_types(before, after) != after or not may_skip(node):
            break
        node = node.args[0]
    return node


def either_way(node: Any, name: str) -> Iterator[tuple[Any, Any]]:
    """Yields the operands of a plain `add` or `mul` in both orders, and nothing for any other node."""
    if is_op(node, name) and arguments(node).get("alpha", 1) == 1:
        yield node.args[0], node.args[1]
        yield node.args[1], node.args[0]


def is_last_dim(dim: Any, node: fx.Node) -> bool:
    dims = list(dim) if isinstance(dim, list | tuple) else [dim]
    return dims in ([-1], [value(node).ndim - 1])


def like(node: fx.Node, shape: Sequence[Any], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Returns a new fake tensor of the node's trace."""
    return value(node).new_empty(shape, dtype=dtype)


class FusionRules:
    """Tells which of a program's ops may be replaced."""

    def __init__(self, program: Program) -> None:
        self.program, nodes = program, program.loss.graph.nodes
        self._aliases = Aliases(nodes)
        self._last_write = {self._aliases.group(t): node for node in nodes for t in written_inputs(node)}

    @cached_property
    def is_large(self) -> bool:
        """Whether the model is large enough for its norms and activations to be worth fusing."""
        return sum(value(weight).numel() for weight in self.program.state) >= _LARGE_MODEL_ELEMENTS

    def readers(self, node: fx.Node) -> list[fx.Node]:
        """The ops of the loss that read the node. Those of logged values keep what they read alive."""
        return [user for user in node.users if user in self.program.index]

    def is_written(self, node: fx.Node) -> bool:
        return self._aliases.group(node) in self._last_write

    def is_unchanged(self, ops: Collection[fx.Node]) -> bool:
        """Whether nothing writes to what the ops read or make, from the first of them on."""
        first, touched = min(ops), {node for op in ops for node in (op, *op.all_input_nodes)}
        writes = (self._last_write.get(self._aliases.group(node)) for node in touched)
        return all(write is None or write < first for write in writes)

    def may_join(self, result: fx.Node, inner: Collection[fx.Node]) -> bool:
        """Whether one op in the place of `result` can stand for it and the `inner` ops."""
        ops = {result, *inner}
        return (
            all(ops.issuperset(self.readers(op)) for op in ops - {result})
            and len(set(map(grad_is_enabled, ops))) == 1
            and self.is_unchanged(ops)
        )
