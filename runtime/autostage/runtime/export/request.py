"""What is to be exported, and its way to the destination. It imports no torch."""

import os
import shutil
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

from autostage.api.documents.assignment import Assignment
from autostage.api.errors import UserError
from autostage.runtime.launcher import launcher
from autostage.runtime.output.folder import MODEL_FOLDERS, RUN_FILE


@dataclass
class ExportRequest:
    """A checkpoint, and which of its weights."""

    source: Path
    """An output folder, or the folder of one checkpoint."""
    step: int | None = None
    best: bool = False
    average: bool = False
    job: Assignment | None = None
    """The job that saved it, if its code may be used."""


@dataclass
class Exported:
    """The step that was written, and sentences for the user."""

    step: int
    remarks: list[str]


def export(request: ExportRequest, destination: Path) -> Exported:
    """Writes a new or empty folder, and leaves it as it was on a failure."""
    if request.step is not None and request.best:
        raise UserError("--step and --best both choose a checkpoint; give only one")
    if not request.source.is_dir():
        raise UserError(
            f"{request.source} is not a folder; give a job's output folder, or a checkpoint in it"
        )
    target = destination.resolve()
    _require_free(target)
    # A folder that exists may be a mount point, which no rename can replace.
    partial = (target if target.exists() else target.parent) / f".export-{uuid.uuid4().hex[:8]}.partial"
    try:
        partial.mkdir(parents=True)
        request = replace(request, source=request.source.resolve())
        exported = launcher.call("autostage.runtime.export.writing:write", request, partial)
        _require_free(target, partial)
        if partial.parent == target:
            for path in list(partial.iterdir()):
                path.rename(target / path.name)
        else:
            partial.rename(target)
    except OSError as error:
        raise UserError(f"{destination} cannot be written: {error.strerror}; choose another folder") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return exported


def _require_free(target: Path, partial: Path | None = None) -> None:
    if os.path.lexists(target) and not (target.is_dir() and set(target.iterdir()) <= {partial}):
        raise UserError(
            f"{target} exists and is not an empty folder; name a new one, as nothing is overwritten"
        )
    for path in (target, *target.parents):
        if path.name in (*MODEL_FOLDERS, "checkpoints") and (path.parent / RUN_FILE).is_file():
            raise UserError(f"{path} belongs to the run in {path.parent}; export to another folder")
