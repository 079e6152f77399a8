"""Asks, before a job is traced, whether it may have its output folder. It imports no torch."""

from pathlib import Path

from autostage.api.documents.assignment import Assignment
from autostage.runtime.launcher import launcher
from autostage.runtime.output.folder import may_refuse


def check_early(assignment: Assignment) -> None:
    """Rank 0 decides again, but by then the job has waited for its devices. A new folder costs nothing."""
    if assignment.output_dir and may_refuse(Path(assignment.output_dir)):
        launcher.call("autostage.runtime.checkpoint.takeover:check_job", assignment)
