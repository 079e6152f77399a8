"""Runs the two sides of a verification, and says what their comparison found. It imports no torch."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autostage.api.documents.assignment import Assignment
from autostage.api.documents.plan import Plan
from autostage.runtime import local
from autostage.runtime.launcher import launcher

TOLERANCE = 1e-4
STEPS = 5
_PACKAGE = "autostage.runtime.verification"


@dataclass
class Difference:
    """The relative L2 error between the job's tensors of one kind and the plain loop's."""

    error: float
    unexplained: float
    """The part of the error that exceeds what rounding does to the plain loop's own result."""
    worst: str


@dataclass
class VerificationResult:
    """How the job's losses, gradients, updates and buffers compare with the plain loop's."""

    split_losses: list[float]
    plain_losses: list[float]
    differences: dict[str, Difference]
    draws_noise: bool
    """Whether the model draws noise that could not be switched off.

    Ranks draw other numbers than one process does.
    """
    remarks: list[str] = field(default_factory=list)

    @property
    def matches(self) -> bool:
        return all(difference.unexplained <= TOLERANCE for difference in self.differences.values())


def verified_job(assignment: Assignment, steps: int = STEPS) -> Assignment:
    """Returns the job to plan and verify: its first steps, in fp32 and without noise or compression."""
    spec = assignment.spec
    return _with(
        assignment,
        "without_noise",
        {"entrypoint": spec.entrypoint, "params": spec.params, "settings": spec.training.model_dump()},
        steps=min(steps, spec.training.steps or steps),
        precision="fp32",
        gradient_compression="none",
        compression_rank=None,
        ema_decay=None,
    )


def verify(job: Assignment, plan: Plan, observe: launcher.Observer) -> VerificationResult:
    """Compares a `verified_job` with plain PyTorch.

    It runs twice: once as it is, and once to save its first gradients.
    """
    gradient_job = _with(job, "gradients_as_weights", job.spec.params, steps=1)
    with tempfile.TemporaryDirectory(prefix="autostage-verify-") as folder:
        trained, gradients = Path(folder, "trained"), Path(folder, "gradients")
        for assignment, output, observer in (
            (job, trained, observe),
            (gradient_job, gradients, lambda _: None),
        ):
            output.mkdir()
            local.train(assignment, plan, output, observer)
        return launcher.call(f"{_PACKAGE}.comparison:compare", job, trained, gradients)


def _with(
    assignment: Assignment, function: str, params: dict[str, Any], steps: int, **settings: Any
) -> Assignment:
    spec = assignment.spec
    update = {
        "entrypoint": f"{_PACKAGE}.entrypoints:{function}",
        "params": params,
        "training": spec.training.for_trial(steps).model_copy(update=settings),
    }
    return assignment.model_copy(update={"spec": spec.model_copy(update=update)})
