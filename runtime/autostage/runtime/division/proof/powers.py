"""Finds out whether one factor on the loss makes up for a smaller batch."""

import math
from collections.abc import Iterable

from torch import fx

from autostage.runtime.capture.analysis.aliases import written_inputs
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.export.lowering import count_of
from autostage.runtime.capture.program import ATTENTION_MASK, arguments
from autostage.runtime.division.proof.axes import SampleAxes
from autostage.runtime.division.proof.linear_ops import ADDING, DIVIDING, LINEAR, MULTIPLYING
from autostage.runtime.division.proof.op_dims import CASTS, base_name
from autostage.runtime.division.proof.propagation import SIZE_ARGUMENTS, SampleFlow

_EXPONENTS = {"sqrt": 0.5, "reciprocal": -1.0, "rsqrt": -0.5, "square": 2.0}
_ZEROS = {"zeros", "new_zeros", "zeros_like"}


class _NoOnePower(Exception):
    pass


def numbers_of(op: fx.Node, axes: SampleAxes) -> list[fx.Node]:
    """The operands through which an op computes with the batch size, as in `total / len(x)`."""
    if base_name(op) == ATTENTION_MASK:
        return []
    given = arguments(op) or {str(at): argument for at, argument in enumerate(op.args)}
    return [
        node
        for name, node in given.items()
        if name not in SIZE_ARGUMENTS and isinstance(node, fx.Node) and axes.holds_batch_size(node)
    ]


def power_of_loss(dataflow: Dataflow, flow: SampleFlow) -> float | None:
    """Returns the k for which a part's loss times (batch size / its size)^k is right, or None.

    It assumes that no samples are coupled.
    """
    program, axes = dataflow.program, SampleAxes(dataflow.program.sizes)
    powers: dict[fx.Node, float] = {}
    try:
        for op in program.ops[len(program.inputs) :]:
            if op in program.side_ops:
                continue
            for number in numbers_of(op, axes):
                powers[number] = _power_of_number(number, axes)
            is_scaled = any(powers.get(node) for node in _values_read(op, axes))
            power = (_power_of_op(op, powers, axes) if is_scaled else 0.0) + (op in flow.sums)
            if base_name(op) == "scaled_total":
                power -= count_of(op, program) in flow.partial
            needs_whole = op in flow.whole and any(map(axes.holds_batch_size, op.all_input_nodes))
            if needs_whole or (power and any(_outlives(dataflow, op, n) for n in written_inputs(op))):
                return None
            powers[op] = power
    except _NoOnePower:
        return None
    return powers.get(program.loss, 0.0)


def _values_read(op: fx.Node, axes: SampleAxes) -> list[fx.Node]:
    name = base_name(op)
    nodes = [] if name.startswith("new_") or name.endswith("_like") else op.all_input_nodes
    nodes = nodes[:1] if name in CASTS or name.endswith("_as") else nodes
    return [node for node in nodes if not axes.holds_batch_size(node)] + numbers_of(op, axes)


def _power_of_number(number: fx.Node, axes: SampleAxes) -> float:
    once, twice, fourfold = (axes.number(number, batches) for batches in (1, 2, 4))
    if not (once and twice) or twice / once <= 0 or not math.isclose(twice / once, fourfold / twice):
        raise _NoOnePower
    return round(math.log2(twice / once), 6)


def _power_of_op(op: fx.Node, powers: dict[fx.Node, float], axes: SampleAxes) -> float:
    name, first = base_name(op), op.args[0]

    def of(operand: object) -> float:
        return powers.get(operand, 0.0) if isinstance(operand, fx.Node) else 0.0

    terms: Iterable[object] = first if isinstance(first, list | tuple) else op.args[:2]
    if name in MULTIPLYING - {"einsum", "linear"}:
        return sum(map(of, terms))
    if name in DIVIDING and arguments(op).get("rounding_mode") is None:
        return of(first) - of(op.args[1])
    if name in ADDING and not any(map(of, op.kwargs.values())):
        distinct = {of(term) for term in terms if not _is_zero(term)}
        if len(distinct) == 1:
            return distinct.pop()
    elif [node for node in _values_read(op, axes) if of(node)] == [first]:
        if (
            name in LINEAR
            or name == "scalar_tensor"
            or (name in CASTS and op.meta["val"].is_floating_point())
        ):
            return of(first)
        if name in CASTS and of(first) == 1 and not first.meta["val"].is_floating_point():  # type: ignore[union-attr]
            return 1.0
        exponent = op.args[1] if name == "pow" else _EXPONENTS.get(name)
        if isinstance(exponent, int | float):
            return of(first) * exponent
    raise _NoOnePower


def _is_zero(term: object) -> bool:
    if isinstance(term, fx.Node):
        return base_name(term) in _ZEROS and len(term.users) == 1
    return term == 0


def _outlives(dataflow: Dataflow, op: fx.Node, target: fx.Node) -> bool:
    """Whether what the op writes is kept, or read through another view."""
    program, members = dataflow.program, dataflow.members[dataflow.aliases.group(target)]
    is_state = any(node in program.state for node in members)
    return is_state or bool(dataflow.aliases_live_across(target, program.index[op]))
