"""How a job's status shows an error that the operator met on it. `controller/errors.py` classifies them.

An error that stops the job is an `Obstacle`, like any other reason to wait. One that does not is a warning.
"""

from datetime import datetime

from autostage.api.resources.status import Applied, JobStatus
from autostage.operator.core.verdicts import Obstacle
from autostage.operator.lifecycle.decision import Decision

_CLEANUP_DENIED = "the cluster refuses to let the operator clean up after the job"


def decide_after_error(status: JobStatus, error: Obstacle, now: datetime) -> Decision:
    """Stands in for `decide` when a reconcile has raised. It changes the status and no other object."""
    decision = Decision(now, status.model_copy(deep=True))
    if status.holds("Admitted"):  # Its pods train on.
        decision.set_phase(status.phase or "Running", error.message)
        return decision
    if status.phase is None:
        decision.status.applied = Applied()  # A phase without this marks a job of the previous release.
    decision.block(error)
    return decision


def show_cleanup_denial(decision: Decision, denial: str | None) -> None:
    """Adds the warning, or removes it once cleaning up works again."""
    warnings = [text for text in decision.status.warnings or [] if not text.startswith(_CLEANUP_DENIED)]
    if denial is not None:
        warnings.append(f"{_CLEANUP_DENIED}: {denial:.600}")
    decision.status.warnings = warnings or None
