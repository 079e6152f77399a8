"""Finds the checkpoint that an export asks for, and holds its files open while the run goes on."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from autostage.api.errors import UserError
from autostage.runtime.checkpoint.formats.opening import open_reader
from autostage.runtime.checkpoint.formats.reader import CheckpointReader
from autostage.runtime.export.request import ExportRequest
from autostage.runtime.output.checkpoints import CheckpointManifest, committed, read_manifest, step_of
from autostage.runtime.output.folder import FolderOwner, OutputFolder
from autostage.runtime.trainer.best import best_after

_TRIES = 3
"""A run may remove its newest checkpoint between our finding it and our opening it."""


@contextmanager
def opened(request: ExportRequest) -> Iterator[tuple[Path, CheckpointManifest, CheckpointReader]]:
    """Yields the checkpoint. What goes wrong with reading it becomes a `UserError`."""
    path = request.source
    try:
        with ExitStack() as files:
            for tries_left in reversed(range(_TRIES)):
                try:
                    path = _choose(request)
                    reader = open_reader(path, manifest := read_manifest(path))
                    descriptors = [files.enter_context(file.open("rb")).fileno() for file in reader.files]
                    break
                except FileNotFoundError:
                    if not tries_left:
                        raise
            held = [Path(f"/dev/fd/{descriptor}") for descriptor in descriptors]
            reader.files = held if all(map(os.path.exists, held)) else reader.files
            yield path, manifest, reader
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) in (errno.EACCES, errno.EDQUOT, errno.ENOSPC, errno.EROFS):
            raise UserError(
                f"the export failed: {error}; check the folders' rights and free space"
            ) from error
        if not path.exists():
            raise UserError(
                f"the run removed {path} while it was read; export again, or raise training.keepCheckpoints"
            ) from error
        raise UserError(
            f"the checkpoint {path} cannot be read: {error}; copy it again, or choose another with --step",
            "CheckpointDamaged",
        ) from error


def _choose(request: ExportRequest) -> Path:
    source, step = request.source, request.step
    if (source / "checkpoint.json").exists():
        if request.best or step not in (None, read_manifest(source).step):
            raise UserError(
                f"{source} is one checkpoint; to choose with --step or --best, give the output folder"
            )
        return source
    folder = OutputFolder(str(source), FolderOwner(run_id="", attempt=0))
    if not (paths := {step_of(path): path for path in committed(folder)}):
        raise UserError(
            f"{source} has no checkpoint; give a job's output folder once it has saved one, or a folder "
            "like checkpoints/step-00000100"
        )
    if request.best:
        step = _best_step(folder, read_manifest(paths[max(paths)]))
    if step is not None and step not in paths:
        raise UserError(f"{source} has no checkpoint of step {step}; it has {', '.join(map(str, paths))}")
    return paths[max(paths) if step is None else step]


def _best_step(folder: OutputFolder, newest: CheckpointManifest) -> int:
    if (rule := newest.keep_best) is None:
        raise UserError("--best needs a job with training.keepBest; choose a checkpoint with --step instead")
    best = newest.best
    # A checkpoint is saved before its own step's evaluation counts.
    with suppress(FileNotFoundError, ValueError):  # The file's last line may be half written.
        for line in folder.logged():
            values = {name: value for name, value in line.items() if name.startswith("eval_")}
            if line["step"] == newest.step and values.keys() & {rule.metric, f"eval_{rule.metric}"}:
                best = best_after(rule, best, newest.step, values)
    if best is None:
        raise UserError(
            f"the run has no evaluation up to its checkpoint of step {newest.step}; try again later"
        )
    return best.step
