"""Follows a value back to the output head whose logits it holds."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from autostage.runtime.capture.fusion.match import NewOp
from autostage.runtime.capture.fusion.patterns import (
    either_way,
    is_cast,
    is_float,
    is_number,
    is_op,
    like,
    may_skip,
)
from autostage.runtime.capture.kernels.head_loss import MAX_CLASSES
from autostage.runtime.capture.kernels.logit_steps import LogitSteps
from autostage.runtime.capture.program import Program, arguments, kind, shape_of, value
from autostage.runtime.capture.regions import grad_is_enabled

aten = torch.ops.aten

_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
_SELECTIONS = ("slice", "narrow", "select", "index")
_COPIES = ("contiguous", "clone", "alias", "detach")
_PASSED = (*_RESHAPES, *_SELECTIONS, *_COPIES, "transpose", "permute", "tanh", "log_softmax")


class OutputHead(NamedTuple):
    """A product of hidden states with a weight, which gives a logit for each class."""

    ops: list[fx.Node]
    """The product, and then the addition of the bias if that is an op of its own."""
    hidden: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    transposed: bool
    """The weight has a column for each class."""


@dataclass
class Logits:
    """A head's result after some ops that each move whole tokens, or change each logit by itself."""

    head: OutputHead
    ops: list[fx.Node]
    """All of them, from the head's on."""
    dim: int
    """The dimension that has the classes."""
    moves: list[tuple[fx.Node, int]] = field(default_factory=list)
    """Those that move or select tokens, each with its result's `dim`."""
    steps: LogitSteps = ()
    is_normalised: bool = False
    """They have been through `log_softmax`."""

    @property
    def has_gradient(self) -> bool:
        return all(grad_is_enabled(op) and kind(op) != "detach" for op in self.ops)

    @property
    def selecting_moves(self) -> list[tuple[fx.Node, int]]:
        """The moves, without the reshapes at their end."""
        moves = list(self.moves)
        while moves and kind(moves[-1][0]) in _RESHAPES:
            moves.pop()
        return moves


def moved(source: Any, traced: fx.Node, moves: list[tuple[fx.Node, int]], width: int) -> Any:
    """Makes the same moves with `source`, which has `width` numbers a token and the dtype of `traced`."""
    for op, dim in moves:
        shape = [*value(op).shape]
        shape[dim] = width
        if kind(op) in _RESHAPES:
            source = NewOp(aten.reshape.default, (source, shape), like(traced, shape))
        else:
            assert callable(op.target)
            source = NewOp(op.target, (source, *op.args[1:]), like(traced, shape))
    return source


def logits_of(program: Program, node: Any) -> Logits | None:
    passed = []
    while is_float(node) and not (head := _head(program, node)):
        passed.append(node)
        if is_op(node, "mul", "div"):
            node = node.args[0] if is_number(node.args[1]) and not node.kwargs else None
        else:
            node = node.args[0] if is_cast(node) or is_op(node, *_PASSED) else None
    if not is_float(node) or not head:
        return None
    logits = Logits(head, list(head.ops), value(node).ndim - 1)
    if value(node).dtype != value(head.ops[0]).dtype:
        logits.steps = (("to", value(node).dtype),)
    if not all(_follow(logits, op) for op in reversed(passed)):
        return None
    while logits.steps and logits.steps[-1] == ("to", torch.float32) and value(node).dtype != torch.float64:
        logits.steps = logits.steps[:-1]  # The loss computes in fp32 anyway.
    return logits


def _follow(logits: Logits, op: fx.Node) -> bool:
    """Adds the next op, and returns whether its result is still logits."""
    source, name = logits.ops[-1], kind(op)
    logits.ops.append(op)
    if name in _COPIES or (is_cast(op) and value(op).dtype == value(source).dtype):
        return True
    if is_cast(op) and logits.is_normalised:
        return value(op).itemsize > value(source).itemsize
    if name == "log_softmax":
        was_normalised, logits.is_normalised = logits.is_normalised, True
        return not was_normalised and arguments(op)["dim"] % value(op).ndim == logits.dim
    if is_cast(op) or name in ("mul", "div", "tanh"):
        step = ("to", value(op).dtype) if is_cast(op) else (name, None if name == "tanh" else op.args[1])
        logits.steps += (step,)
        return not logits.is_normalised and value(op).dtype != torch.float64
    if name in (*_RESHAPES, "slice") and shape_of(op) == shape_of(source):
        return True
    if (dim := _class_dim_after(op, source, logits.dim)) is None:
        return False
    logits.dim = dim
    logits.moves.append((op, dim))
    return not op.kwargs


def _class_dim_after(op: fx.Node, source: fx.Node, dim: int) -> int | None:
    name, given, before, after = kind(op), arguments(op), shape_of(source), shape_of(op)
    rank = len(before)
    if name in _RESHAPES:
        return len(after) - 1 if dim == rank - 1 and after[-1:] == before[-1:] else None
    if name == "transpose":
        one, other = given["dim0"] % rank, given["dim1"] % rank
        return {one: other, other: one}.get(dim, dim)
    if name == "permute":
        return [each % rank for each in given["dims"]].index(dim)
    if name == "index":
        indices = given["indices"]
        spans = (value(i).ndim if i is not None and value(i).dtype == torch.bool else 1 for i in indices)
        return len(after) - 1 if dim == rank - 1 and sum(spans) < rank else None
    along = given["dim"] % rank
    return None if along == dim else dim - (name == "select" and along < dim)


def _head(program: Program, op: fx.Node) -> OutputHead | None:
    for product, bias in either_way(op, "add"):
        head = _product(program, product) if is_float(product) and is_float(bias) else None
        if head and not head.bias and bias in program.state and shape_of(bias) == shape_of(op)[-1:]:
            learns_alike = grad_is_enabled(product) == grad_is_enabled(op)
            return head._replace(ops=[product, op], bias=bias) if learns_alike else None
    return _product(program, op)


def _product(program: Program, op: fx.Node) -> OutputHead | None:
    if not is_op(op, "linear", "matmul", "mm", "addmm"):
        return None
    given = arguments(op)
    if kind(op) == "linear":
        hidden, weight, bias, transposed = given["input"], given["weight"], given["bias"], False
    elif kind(op) == "addmm" and given["beta"] == given["alpha"] == 1:
        hidden, weight, bias, transposed = given["mat1"], given["mat2"], given["self"], True
    elif kind(op) != "addmm" and len(op.args) == 2:
        hidden, weight, bias, transposed = op.args[0], op.args[1], None, True
    else:
        return None
    while is_op(weight, "t", "numpy_T", "mT", "transpose", "permute") and value(weight).ndim == 2:
        given = arguments(weight)
        swaps = (given.get("dim0", 0) - given.get("dim1", 1)) % 2 and given.get("dims", [1])[0] % 2
        if not may_skip(weight):
            return None
        weight, transposed = weight.args[0], transposed != bool(swaps)
    if weight not in program.state or not is_float(weight) or value(weight).ndim != 2:
        return None
    if bias is not None and (bias not in program.state or shape_of(bias) != shape_of(op)[-1:]):
        return None
    fits = value(op).ndim > 1 and 1 < value(op).shape[-1] <= MAX_CLASSES
    return OutputHead([op], hidden, weight, bias, transposed) if fits else None
