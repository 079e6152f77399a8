"""The fusions, and whether a job gets them."""

from autostage.api.resources.job import JobSpec
from autostage.runtime.capture.fusion.casts import share_casts
from autostage.runtime.capture.fusion.experts import find_experts
from autostage.runtime.capture.fusion.gating import find_gates
from autostage.runtime.capture.fusion.head_loss import find_head_losses
from autostage.runtime.capture.fusion.norms import find_norms
from autostage.runtime.capture.fusion.replacing import list_ops_again, replace_matches
from autostage.runtime.capture.fusion.rotary import find_rotations
from autostage.runtime.capture.program import Program

FINDERS = (find_head_losses, find_norms, find_rotations, find_gates, find_experts)


def fuse(program: Program, spec: JobSpec) -> None:
    """Changes the program in place. It gets all fusions or none."""
    pin = spec.training.fuse
    matches = [] if pin is False else [match for find in FINDERS for match in find(program, spec)]
    if not matches or not (pin or any(match.is_worthwhile for match in matches)):
        return
    replace_matches(program, matches, spec.training.precision)
    share_casts(program)
    list_ops_again(program)


def with_fusion(spec: JobSpec, is_fused: bool) -> JobSpec:
    """Pins what the training's trace decided, for the traces that must agree with it."""
    return spec.model_copy(update={"training": spec.training.model_copy(update={"fuse": is_fused})})
