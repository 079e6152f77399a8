"""Finds the stacked weights that expert parallelism can divide."""

from torch import fx

from autostage.runtime.capture.kernels.experts import STACKED, routed_experts
from autostage.runtime.capture.program import Program, arguments


def divisible_experts(program: Program) -> dict[fx.Node, list[fx.Node]]:
    """Returns the fused experts whose weights ranks can divide, each with those weights.

    A weight must be the model's own, not computed as under an adapter, and no other op may read it.
    """
    found = {
        op: [arguments(op)[name] for name in STACKED if arguments(op)[name] is not None]
        for op in program.ops
        if op.target is routed_experts
    }

    def is_divisible(weight: fx.Node) -> bool:
        readers = (op for op in weight.users if op in program.index or op in program.side_ops)
        return weight in program.state and all(weight in found.get(op, ()) for op in readers)

    while whole := [op for op, weights in found.items() if not all(map(is_divisible, weights))]:
        found = {op: weights for op, weights in found.items() if op not in whole}
    return found
