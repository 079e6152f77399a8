"""Finds the fused heads, and the embeddings of the same classes, that a tensor group can divide by class."""

import torch
from torch import fx

from autostage.runtime.capture.kernels.head_loss import head_loss
from autostage.runtime.capture.program import Program, arguments, value

EMBEDDING = torch.ops.aten.embedding.default


def class_dimensions(op: fx.Node) -> dict[fx.Node, int]:
    """Maps each weight of a head or of a plain embedding to its dimension of classes. Other ops have none."""
    given = arguments(op) if op.target in (EMBEDDING, head_loss) else {}
    if op.target is head_loss:
        return {given["weight"]: int(given["transposed"])} | ({given["bias"]: 0} if given["bias"] else {})
    return {given["weight"]: 0} if given and not (given["sparse"] or given["scale_grad_by_freq"]) else {}


def divisible_by_class(program: Program, limit: int) -> dict[fx.Node, dict[fx.Node, int]]:
    """Returns the `class_dimensions` of the ops to divide, under any tensor degree that divides `limit`.

    A weight that another op reads stays whole, since that op would have to gather it in each pass.
    """
    ops = {op: dims for op in program.ops if (dims := class_dimensions(op))}
    sizes = {op: next(value(weight).shape[dim] for weight, dim in dims.items()) for op, dims in ops.items()}
    of_heads = (sizes[op] for op in ops if op.target is head_loss and op not in program.side_ops)
    vocabularies = [size for size in of_heads if size % limit == 0]
    ops = {op: dims for op, dims in ops.items() if dims.keys() <= program.state.keys()}
    ops = {op: dims for op, dims in ops.items() if sizes[op] in vocabularies}

    def is_shared_alike(weight: fx.Node, dim: int) -> bool:
        return all(ops.get(user, {}).get(weight) == dim for user in weight.users if user in program.index)

    while refused := [op for op, dims in ops.items() if not all(map(is_shared_alike, dims, dims.values()))]:
        ops = {op: dims for op, dims in ops.items() if op not in refused}
    return {op: dims for op, dims in ops.items() if op not in program.side_ops}
