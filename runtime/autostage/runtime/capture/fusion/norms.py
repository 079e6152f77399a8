"""Finds RMSNorm where a model spells it out, as `x * rsqrt(mean(x ** 2) + eps) * weight`."""

from collections.abc import Iterator
from typing import Any

from torch import fx

from autostage.api.resources.job import JobSpec
from autostage.runtime.capture.fusion.match import Match
from autostage.runtime.capture.fusion.patterns import (
    FusionRules,
    either_way,
    is_cast,
    is_float,
    is_last_dim,
    is_number,
    is_op,
    may_skip,
    uncast,
)
from autostage.runtime.capture.kernels.rms_norm import scaled_rms_norm
from autostage.runtime.capture.program import Program, arguments, shape_of, value


def find_norms(program: Program, spec: JobSpec) -> Iterator[Match]:
    rules = FusionRules(program)
    for op in program.ops:
        if is_op(op, "rsqrt", "sqrt") and len(readers := rules.readers(op)) == 1:
            yield from _norm(rules, op, readers[0])


def _norm(rules: FusionRules, root: fx.Node, scaled: fx.Node) -> Iterator[Match]:
    source: Any
    if is_op(root, "rsqrt"):
        source = next((x for x, factor in either_way(scaled, "mul") if factor is root), None)
    else:
        divides = is_op(scaled, "div") and scaled.args[1] is root and not scaled.kwargs
        source = scaled.args[0] if divides else None
    shifted = root.args[0]
    mean, eps = _without_number(shifted)
    if not (is_float(source) and is_op(mean, "mean")):
        return
    given, square = arguments(mean), mean.args[0]
    if not (given.get("keepdim") and is_last_dim(given["dim"], mean) and _squares(square, uncast(source))):
        return
    ops: list[Any] = [square, mean, shifted, root, scaled]
    # A cast to the same dtype stays, since the residual connection may read it too.
    if is_cast(source) and value(uncast(source)).dtype != value(source).dtype:
        ops, source = [source, *ops] if set(rules.readers(source)) <= set(ops) else ops, uncast(source)
    weight, offset = None, 0.0
    if (cast := _next_cast(rules, ops[-1])) and value(cast).dtype == value(source).dtype:
        ops.append(cast)
    for reader in readers if len(readers := rules.readers(ops[-1])) == 1 else ():
        factors = (factor for x, factor in either_way(reader, "mul") if x is ops[-1])
        if found := _weight(rules, next(factors, None), source):
            weight, offset = found
            ops += [reader, *filter(None, [_next_cast(rules, reader)])]
    *inner, result = ops
    if rules.may_join(result, inner) and rules.is_unchanged([*ops, *filter(is_cast, square.all_input_nodes)]):
        yield Match(
            result, scaled_rms_norm, (source, weight, float(eps), offset, value(result).dtype), rules.is_large
        )


def _without_number(op: Any) -> tuple[Any, float]:
    """Returns the value and the number that the op adds up, or else the op itself and zero."""
    return next((pair for pair in either_way(op, "add") if is_number(pair[1])), (op, 0.0))


def _squares(op: Any, source: fx.Node) -> bool:
    if is_op(op, "mul"):
        return all(uncast(operand) is source for operand in op.args)
    is_square = is_op(op, "square") or (is_op(op, "pow") and is_number(op.args[1]) and op.args[1] == 2)
    return is_square and uncast(op.args[0]) is source


def _next_cast(rules: FusionRules, op: fx.Node) -> fx.Node | None:
    readers = rules.readers(op)
    return readers[0] if len(readers) == 1 and is_cast(readers[0]) and readers[0].args[0] is op else None


def _weight(rules: FusionRules, factor: Any, source: fx.Node) -> tuple[fx.Node, float] | None:
    """Returns the weight and the number that the factor is the sum of, as Gemma's `1 + weight`."""
    weight, offset = _without_number(factor)
    held = uncast(weight)
    if not (is_float(held) and held in rules.program.state and shape_of(held) == shape_of(source)[-1:]):
        return None
    is_as_held = factor is held or (
        may_skip(factor) and not any(map(rules.is_written, (factor, weight, held)))
    )
    return (held, float(offset)) if is_as_held else None
