"""The casts that autocast adds to a program's ops. The trace shows only their results."""

import operator
from collections.abc import Callable, Collection

import torch
from torch import fx

from autostage.runtime.capture.fused_op import AUTOCAST, traits_of
from autostage.runtime.capture.program import Program, arguments, kind, tensors, value
from autostage.runtime.cuda.autocast_rules import LOWER_PRECISION, casts_operands_to_float32

_HALVES = (torch.bfloat16, torch.float16)
# They only move elements, so rounding before them is the same as rounding after.
_REARRANGEMENTS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "alias"),
    *("t", "numpy_T", "mT", "transpose", "permute", "slice", "narrow", "select"),
    *("split", "split_with_sizes", "chunk", "unbind"),
}


def operand_dtype(op: fx.Node, source: fx.Node) -> torch.dtype:
    """The dtype in which an op reads a tensor."""
    given, results = tensors(source)[0].dtype, [result.dtype for result in tensors(op)[:1]]
    if traits := traits_of(op.target):
        is_cast = op.meta.get(AUTOCAST) and any(arguments(op)[name] is source for name in traits.autocast)
        return torch.bfloat16 if is_cast and given == torch.float32 else given
    if given == torch.float32 and kind(op) in LOWER_PRECISION and results[0] in _HALVES:
        return results[0]
    if given in _HALVES and results == [torch.float32] and casts_operands_to_float32(op.target):
        return torch.float32
    return given


def reads_in_bf16(op: fx.Node, source: fx.Node, only_in_bf16: Collection[fx.Node]) -> bool:
    """Whether the op rounds an fp32 value to bf16, or rearranges it for ops that all do."""
    if not tensors(op) or not tensors(source) or tensors(source)[0].dtype != torch.float32:
        return False
    if kind(op) in _REARRANGEMENTS or op.target is operator.getitem:
        return op in only_in_bf16
    if kind(op) in ("to", "type_as"):
        return op.args[0] is source and value(op).dtype == torch.bfloat16
    return operand_dtype(op, source) == torch.bfloat16


def only_in_bf16(program: Program, is_written: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """Returns the fp32 values that are never written to, and that every reader rounds to bf16."""
    found: set[fx.Node] = set()
    for node in (*reversed(program.ops), *program.state):
        readers = [user for user in node.users if user in program.index]
        if readers and all(reads_in_bf16(op, node, found) for op in readers) and not is_written(node):
            found.add(node)
    return found
