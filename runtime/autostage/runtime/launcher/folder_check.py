"""Asks, before a job is traced, whether it may have its output folder. It imports no torch."""

from pathlib import Path

from autostage.api.documents.assignment import Assignment
from autostage.runtime.launcher import launcher
from autostage.runtime.output.folder import may_refuse


def check_early(assignment: Assignment) -> None:
    """Raises if the job may not use its output folder, before it waits for devices.

    Rank 0 checks again later. For a new folder no child process is started.
    """
    if assignment.output_dir and may_refuse(Path(assignment.output_dir)):
        launcher.call("autostage.runtime.checkpoint.takeover:check_job", assignment)
