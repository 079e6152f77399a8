"""Finds the gate of an MLP, as `silu(gate) * up`."""

from collections.abc import Iterator

from autostage.api.resources.job import JobSpec
from autostage.runtime.capture.fusion.match import Match
from autostage.runtime.capture.fusion.patterns import FusionRules, either_way, is_float, is_op
from autostage.runtime.capture.kernels.gating import gated_activation
from autostage.runtime.capture.program import Program, arguments, shape_of, value


def find_gates(program: Program, spec: JobSpec) -> Iterator[Match]:
    rules = FusionRules(program)
    for op in program.ops:
        for activated, up in either_way(op, "mul"):
            if not (is_op(activated, "silu", "gelu") and is_float(up) and up is not activated):
                continue
            gate = activated.args[0]
            is_alike = shape_of(gate) == shape_of(up) and value(gate).dtype == value(up).dtype
            if is_alike and rules.may_join(op, [activated]):
                yield Match(op, gated_activation, (gate, up, arguments(activated).get("approximate")))
                break
