"""Finds the rotary position embedding, as `x * cos + cat([-second half, first half]) * sin`."""

import operator
from collections.abc import Iterator
from itertools import product
from typing import Any

from torch import fx

from autostage.api.resources.job import JobSpec
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.fusion.match import Match
from autostage.runtime.capture.fusion.patterns import FusionRules, either_way, is_float, is_last_dim, is_op
from autostage.runtime.capture.kernels.rotary import rotary_embedding
from autostage.runtime.capture.program import Program, arguments, shape_of, value


def find_rotations(program: Program, spec: JobSpec) -> Iterator[Match]:
    rules, dataflow = FusionRules(program), Dataflow(program)
    for op in program.ops:
        for straight, turned in either_way(op, "add"):
            for (source, cos), (swapped, sin) in product(
                either_way(straight, "mul"), either_way(turned, "mul")
            ):
                if not (all(map(is_float, (source, cos, sin))) and (inner := _swap(swapped, source))):
                    continue
                shape = shape_of(source)
                fits = shape_of(op) == shape and shape_of(cos)[-1:] == shape_of(sin)[-1:] == shape[-1:]
                learns_angles = not dataflow.needs_grad.isdisjoint((cos, sin))
                if fits and not learns_angles and rules.may_join(op, [straight, turned, *inner]):
                    yield Match(op, rotary_embedding, (source, cos, sin, value(op).dtype), rules.is_large)


def _swap(op: Any, source: fx.Node) -> list[fx.Node]:
    """Returns the ops that swap the source's halves and negate the new first one, if `op` ends such."""
    if not (is_op(op, "cat") and len(op.args[0]) == 2 and is_last_dim(arguments(op)["dim"], op)):
        return []
    negated, first = op.args[0]
    if not (is_op(negated, "neg") and _is_half(first, source, 0) and _is_half(negated.args[0], source, 1)):
        return []
    halves = [first, negated.args[0]]
    return [op, negated, *halves, *(half.args[0] for half in halves if half.target is operator.getitem)]


def _is_half(op: Any, source: fx.Node, index: int) -> bool:
    width = value(source).shape[-1]
    if not (is_float(op) and isinstance(width, int) and 2 * shape_of(op)[-1] == width):
        return False
    if op.target is operator.getitem:
        whole = op.args[0]
        is_split = is_op(whole, "chunk", "split") and whole.args[0] is source
        return is_split and op.args[1] == index and is_last_dim(arguments(whole)["dim"], source)
    if not (is_op(op, "slice") and op.args[0] is source):
        return False
    given = arguments(op)
    return given["step"] == 1 and (given["start"] or 0) == index * width // 2
