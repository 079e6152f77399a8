"""Decides from a program's shapes whether its loss is a mean over independent samples.

If it is not, micro-batches and replicas change the gradient. Values are followed from the batch to
the loss: while a value has a batch dimension its rows must stay apart, and once that dimension is
reduced away only linear steps may follow.
"""

import math

import torch
from torch import fx

from autostage.runtime.capture.aliases import Aliases, written_inputs
from autostage.runtime.capture.program import Program, ancestors, arguments, kind, source_of, tensors, value
from autostage.runtime.capture.sizes import expression, symbols_in

_MEAN, _SUM = 1, 2  # ATen's `reduction` argument
_SUMS = {"sum", "nansum", "count_nonzero", "dot", "mv", "mm", "matmul", "einsum", "histc", "bincount"}
_PRODUCTS = {"mul", "mul_", "dot", "matmul", "linear"}
_QUOTIENTS = {"div", "div_", "truediv"}
_LINEAR = {
    *("add", "add_", "sub", "sub_", "rsub", "neg", "sum", "mean", "stack", "cat", "getitem", "select"),
    *("to", "type_as", "clone", "contiguous", "view", "reshape", "squeeze", "unsqueeze", "slice", "alias"),
    *("copy_", "detach"),
}
_ALONG_A_DIMENSION = {"softmax", "log_softmax", "cumsum", "cumprod", "roll", "flip", "sort", "normalize"}


def find_coupling(program: Program) -> str | None:
    """Why the loss depends on how samples are grouped, or None."""
    batch = program.sizes.batch_symbol
    used = ancestors(program.loss)
    if updated := _updated_state(program, used):
        return updated
    if batch is None:
        return None
    rows = {node for node in program.inputs if _has_rows(program, node)}
    # For a value reduced over the batch: 0 if it is a mean, 1 if it grows with the batch as a sum does.
    reduced: dict[fx.Node, int] = {}
    for op in program.ops[len(program.inputs) :]:
        if op not in used or not tensors(op):
            continue
        sources = op.all_input_nodes
        from_rows = any(source in rows for source in sources)
        totals = [source for source in sources if source in reduced]
        problem = None
        if _has_rows(program, op):
            if any(_is_float(total) for total in totals):
                problem = "a statistic of the batch is applied to each sample"
            elif kind(op) == "randperm" or (from_rows and _mixes_rows(program, op)):
                problem = "samples are compared or mixed with each other"
            if from_rows or totals:
                rows.add(op)
        elif from_rows or totals:
            growth = _reduction(program, op) if from_rows else _linear_step(program, op, reduced)
            if growth is None and _is_float(op) and (from_rows or not _feeds_only_indices(op)):
                problem = f"{kind(op)} is applied across the batch, where only a mean would add up"
            reduced[op] = 1 if growth is None else growth
        if problem:
            return problem + source_of(op)
    if reduced.get(program.loss, 0) != 0:
        return "the loss is a sum over samples, not a mean"
    return None


def _updated_state(program: Program, used: set[fx.Node]) -> str | None:
    """A weight or buffer that each pass changes and the loss reads, running statistics aside."""
    aliases = Aliases(program.loss.graph.nodes)
    read = {aliases.group(node): name for node, name in program.state.items() if node in used}
    for op in program.ops:
        for target in written_inputs(op) if not kind(op).endswith(("_norm", "_module")) else ():
            if name := read.get(aliases.group(target)):
                return f"each pass updates {name}, so their number matters{source_of(op)}"
    return None


def _picks_other_rows(program: Program, op: fx.Node) -> bool:
    """True for an index into the batch dimension, unless it is `arange(batch size)` or a mask."""
    given = arguments(op)
    index = given["indices"][0] if kind(op) == "index" else given["index"]
    size = value(given["self"]).shape[given.get("dim", 0)]
    if index is None or expression(size) != program.sizes.batch_symbol or value(index).dtype == torch.bool:
        return False
    while kind(index) in _LINEAR - {"add", "add_", "sub", "sub_", "rsub", "neg", "cat", "stack"}:
        index = index.all_input_nodes[0]
    return kind(index) != "arange"


def _is_float(node: fx.Node) -> bool:
    return any(tensor.is_floating_point() for tensor in tensors(node))


def _feeds_only_indices(op: fx.Node) -> bool:
    return not any(map(_is_float, op.users))


def _grows(program: Program, size: object) -> bool:
    return program.sizes.batch_symbol in symbols_in(size) or not program.sizes.is_known(size)


def _has_rows(program: Program, node: fx.Node) -> bool:
    return any(_grows(program, size) for tensor in tensors(node) for size in tensor.shape)


def _mixes_rows(program: Program, op: fx.Node) -> bool:
    sizes, result = program.sizes, tensors(op)[0]
    if not _is_float(op) or not all(map(sizes.is_known, result.shape)):
        return False
    small, large = (math.prod(sizes.shape(result, sizes.values_at(n))) for n in (7, 14))
    if large != 2 * small:
        return True
    if kind(op) in ("index", "index_select", "gather"):
        return _picks_other_rows(program, op)
    given = arguments(op)
    if kind(op) == "scaled_dot_product_attention":
        along = [-2]
    elif kind(op) in _ALONG_A_DIMENSION:
        along = given.get("dims", [given.get("dim", -1)])
    else:
        return False
    return any(expression(result.shape[dimension]) == sizes.batch_symbol for dimension in along)


def _reduction(program: Program, op: fx.Node) -> int | None:
    """The growth of an op that removes the batch dimension, or None if it is not linear."""
    name, reduction = kind(op), arguments(op).get("reduction")
    if name == "mean" or reduction == _MEAN:
        counted = [size for source in op.all_input_nodes for t in tensors(source) for size in t.shape]
        return 0 if all(map(program.sizes.is_known, counted)) else None
    if name in _SUMS or reduction == _SUM:
        return 1
    # These read a shape or a type, not the values; a custom function is not looked into.
    return 0 if name.startswith("new_") or name.endswith(("_as", "_function", "_module")) else None


def _linear_step(program: Program, op: fx.Node, reduced: dict[fx.Node, int]) -> int | None:
    name = kind(op)
    operands = [argument for argument in op.args if isinstance(argument, fx.Node)]
    totals = [reduced[operand] for operand in operands if operand in reduced]
    if name == "scaled_total":
        return totals[0] - 1
    if name in _LINEAR or name.startswith("new_") or name.endswith("_like"):
        return max(reduced[source] for source in op.all_input_nodes if source in reduced)
    if len(totals) != 1 or (name in _QUOTIENTS and op.args[0] not in reduced):
        return None
    factors = [program.sizes.expressions[n] for n in operands if n in program.sizes.expressions]
    power = sum(_power_of_batch(program, factor) for factor in factors)
    if name in _QUOTIENTS:
        return totals[0] - power
    return totals[0] + power if name in _PRODUCTS else None


def _power_of_batch(program: Program, factor: object) -> int:
    small, large = (program.sizes.evaluate(factor, program.sizes.values_at(n)) for n in (64, 128))
    return round(math.log2(abs(large / small))) if small and large else 0
