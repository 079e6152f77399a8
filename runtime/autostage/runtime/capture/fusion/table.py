"""The fusions, and whether a job gets them."""

from autostage.api.resources.job import JobSpec
from autostage.runtime.capture.export.lowering import needed_ops
from autostage.runtime.capture.fused_op import AUTOCAST
from autostage.runtime.capture.fusion.experts import find_experts
from autostage.runtime.capture.program import Program

FINDERS = (find_experts,)


def fuse(program: Program, spec: JobSpec) -> None:
    """Changes the program in place. It gets all fusions or none."""
    pin = spec.training.fuse
    matches = [] if pin is False else [match for find in FINDERS for match in find(program, spec)]
    if not matches or not (pin or any(match.is_worthwhile for match in matches)):
        return
    for result, target, args, _ in matches:
        result.target, result.args, result.kwargs = target, args, {}
        result.meta[AUTOCAST] = spec.training.precision == "bf16"
    program.ops = program.inputs + needed_ops(program.loss.graph, program, [program.loss], effects=True)
    program.forget_order()
