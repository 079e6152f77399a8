"""Whether one op can run on some of the tokens, and which part of its operands it then reads."""

from functools import cache
from typing import NamedTuple

import sympy
import torch
from torch import fx

from autostage.runtime.capture.program import Program, arguments, shape_of, tensors, value
from autostage.runtime.capture.sizes import expression
from autostage.runtime.division.proof.op_dims import RESHAPES, base_name
from autostage.runtime.division.tokens.axis import Shape, TokenAxis, reshaped, same_size
from autostage.runtime.division.tokens.dim_links import links_of, operands_of

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
RESHAPING = RESHAPES | {"squeeze", "unsqueeze"}
FILLS = {"empty", "zeros", "ones", "full"}
"""They make a tensor of a given size, as for a result that is then written piece by piece."""
_SCATTERS = {"scatter", "scatter_add", "scatter_reduce"}
"""They do not broadcast: an index with one row reaches only the first token."""


class DividedOp(NamedTuple):
    """How an op runs on a rank's own tokens."""

    result: TokenAxis | None
    """None if it adds the tokens up, so that the ranks' results are the terms of a sum."""
    reads: dict[fx.Node, TokenAxis]
    """The operands of which it takes those tokens. It takes the others whole."""


class TokenRules:
    """The rules for a program's ops. Any answer is exact, whether or not the axis really holds tokens."""

    def __init__(self, program: Program) -> None:
        self._sizes = program.sizes
        self.shape, self._links = cache(self._shape), cache(links_of)

    def attention(self, op: fx.Node) -> DividedOp | None:
        """Returns the division of an attention over heads, which needs an exchange of its operands."""
        if op.target is not ATTENTION:
            return None
        nodes = [arguments(op)[name] for name in ("query", "key", "value")]
        shapes = list(map(self.shape, nodes))
        if any(len(shape) != 4 or shape[2] == 1 or not isinstance(shape[1], int) for shape in shapes):
            return None
        query, key, values = shapes
        if not (query[0] == key[0] and key[:3] == values[:3] and query[1] % key[1] == 0):
            return None
        reads = {node: TokenAxis(2, shape[2]) for node, shape in zip(nodes, shapes, strict=True)}
        return DividedOp(reads[nodes[0]], reads)

    def from_operand(self, op: fx.Node, source: fx.Node, axis: TokenAxis) -> DividedOp | None:
        """Returns the division that reads `source` as it is divided."""
        name = base_name(op)
        if name in RESHAPING:
            result = reshaped(axis, self.shape(source), self.shape(op)) if self._keeps_elements(op) else None
            return result and DividedOp(result, {source: axis})
        if name == "slice" and arguments(op)["dim"] % len(self.shape(source)) == axis.dim:
            result = self._trimmed(op, axis)
            return result and DividedOp(result, {source: axis})
        label = next((dims[axis.dim] for node, dims in self._links(op) or () if node is source), None)
        return None if label is None else self._along(op, label, axis, self.shape(source)[axis.dim])

    def from_result(self, op: fx.Node, axis: TokenAxis) -> DividedOp | None:
        """Returns the division that gives the result with this axis."""
        name, shape = base_name(op), self.shape(op)
        if len(shape) <= axis.dim:
            return None
        if name.removeprefix("new_") in FILLS:
            return DividedOp(axis, {})
        if not (operands := operands_of(op)):
            return None
        source = operands[0]
        if name in RESHAPING:
            before = reshaped(axis, shape, self.shape(source)) if self._keeps_elements(op) else None
            return before and DividedOp(axis, {source: before})
        if name == "slice" and self.shape(source) == shape:
            return DividedOp(axis, {source: axis})
        return self._along(op, axis.dim, axis, shape[axis.dim])

    def _along(self, op: fx.Node, label: int, axis: TokenAxis, size: object) -> DividedOp | None:
        if label >= 0 and not self._all_have(op, label, size):
            return None
        reads: dict[fx.Node, TokenAxis | None] = {}
        for node, dims in self._links(op) or ():
            own, shape = None, self.shape(node)
            if len(shape) != len(dims) or dims.count(label) > 1:
                return None
            if label in dims and (shape[dim := dims.index(label)] != 1 or base_name(op) in _SCATTERS):
                if not same_size(shape[dim], size):
                    return None
                own = axis.at(dim)
            if reads.setdefault(node, own) != own:
                return None
        divided = {node: own for node, own in reads.items() if own}
        return DividedOp(axis.at(label) if label >= 0 else None, divided) if divided else None

    def _all_have(self, op: fx.Node, dim: int, size: object) -> bool:
        return bool(self.shape(op)) and all(same_size(expression(t.shape[dim]), size) for t in tensors(op))

    def _keeps_elements(self, op: fx.Node) -> bool:
        source = operands_of(op)[0]
        return bool(self.shape(op) and self.shape(source)) and value(op).dtype == value(source).dtype

    def _trimmed(self, op: fx.Node, axis: TokenAxis) -> TokenAxis | None:
        """Returns the axis after a slice that drops a fixed number of tokens from either end."""
        given = arguments(op)
        if given["step"] != 1 or not self.shape(op):
            return None
        before, after, start = shape_of(given["self"])[axis.dim], shape_of(op)[axis.dim], given["start"] or 0
        if not isinstance(start, int) or (start < 0 and not isinstance(before, int)):
            return None
        dropped = sympy.expand(before - after)
        if dropped == 0:
            return axis
        if not dropped.is_Integer or after in (0, 1) or not same_size(before, axis.tokens):
            return None
        start = start if start >= 0 else max(before + start, 0)
        first, last = axis.trimmed
        return axis._replace(trimmed=(first + start, last + int(dropped) - start))

    def _shape(self, node: fx.Node) -> Shape:
        """Returns the shape of a dense value or of its first tensor, or () if the data decides it."""
        held = tensors(node)
        if not held or any(t.layout != torch.strided for t in held):
            return ()
        shape = tuple(map(expression, held[0].shape))
        if not all(isinstance(size, int) or self._sizes.is_known(size) for size in shape):
            return ()
        return tuple(int(size) if isinstance(size, sympy.Integer) else size for size in shape)
