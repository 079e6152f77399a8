"""Groups the ops that take the same time, so that a model's repeated layers are measured once."""

import operator
from collections import Counter
from typing import Any

import torch
from torch import fx

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.costs.fused_work import FUSED_WORK
from autostage.runtime.capture.program import Program, kind, value
from autostage.runtime.capture.sizes import SYMBOLIC, expression
from autostage.runtime.torch_private import is_aten_op, tree_leaves

# Their integer inputs say how much work there is, so made-up ones would give a false time.
_SIZED_BY_VALUES = ("grouped_mm", "routed_experts", "ctc_loss", "embedding_bag", "repeat_interleave")


def timing_classes(program: Program) -> list[int | None]:
    """Returns each op's class, numbered in order of appearance. None for an op that cannot run alone."""
    dataflow = Dataflow(program)
    gradients = gradient_counts(dataflow)
    numbers: dict[Any, int] = {}
    return [
        numbers.setdefault((_signature(dataflow, op), gradients[op]), len(numbers))
        if _runs_alone(program, op)
        else None
        for op in program.ops
    ]


def gradient_counts(dataflow: Dataflow) -> Counter[fx.Node]:
    """How many gradients the backward pass adds up for each value."""
    carriers = dataflow.needs_grad
    counts = Counter(
        source
        for op in dataflow.program.ops
        if op in carriers and op.target is not operator.getitem
        for source in op.all_input_nodes
        if source in carriers
    )
    return counts | Counter(carriers)


def _runs_alone(program: Program, op: fx.Node) -> bool:
    """Whether the op can be timed on random inputs. The user's own functions and kernels never are."""
    built_in = is_aten_op(op.target) and getattr(op.target, "namespace", None) == "aten"
    is_known = built_in or op.target is operator.getitem or op.target in FUSED_WORK
    if not is_known or any(name in kind(op) for name in _SIZED_BY_VALUES):
        return False
    for leaf in tree_leaves([value(node) for node in (op, *op.all_input_nodes)]):
        if isinstance(leaf, torch.Tensor) and leaf.layout != torch.strided:
            return False
        sizes = (*leaf.shape, *leaf.stride()) if isinstance(leaf, torch.Tensor) else (leaf,)
        if not all(map(program.sizes.is_known, sizes)):
            return False
    return True


def _signature(dataflow: Dataflow, op: fx.Node) -> Any:
    def operand(node: fx.Node) -> Any:
        return tuple(map(_form, tree_leaves(value(node)))), node in dataflow.needs_grad

    arguments = fx.node.map_arg((*op.args, *op.kwargs.items()), operand)
    # Lists are not hashable, and 1 equals 1.0 and True.
    leaves = tuple(
        (type(leaf), repr(leaf) if isinstance(leaf, slice) else leaf) for leaf in tree_leaves(arguments)
    )
    return op.target, leaves, repr(op.meta.get("regions"))


def _form(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, *map(expression, leaf.shape), "strides", *map(expression, leaf.stride())
    return expression(leaf) if isinstance(leaf, SYMBOLIC) else repr(leaf)
