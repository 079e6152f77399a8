"""Decides what a job does with a used output folder: resume the run there, move it aside, or stop."""

import itertools
from contextlib import suppress
from pathlib import Path
from typing import Any

from autostage.api.documents.assignment import Assignment
from autostage.api.documents.output_files import METRICS_FILE
from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.entrypoint import load_training
from autostage.runtime.identity.job import IdentifiedJob
from autostage.runtime.output.checkpoints import (
    CheckpointManifest,
    committed,
    name_clashes,
    newest_manifest,
    step_of,
)
from autostage.runtime.output.folder import (
    AVERAGE_MODEL,
    BEST_MODEL,
    MODEL_FOLDERS,
    REPORTS,
    RUN_FILE,
    OutputFolder,
    RunRecord,
    not_ours,
    read_record,
    sync,
    write_atomically,
)
from autostage.runtime.output.model_folder import finish_replacing
from autostage.runtime.trackers.folder import tracker_folders

_PREVIOUS = "previous"
_MOVING = ".previous.partial"
"""While it exists, a run is being moved aside, and whichever job comes next completes that."""
_LONGEST_LIST = 500


def check_job(_launcher: Any, assignment: Assignment) -> None:
    """Raises if the job may not use its folder. The launcher runs it before the trace; it writes nothing."""
    folder, training = OutputFolder.of(assignment), load_training(assignment)
    with suppress(OSError):  # A trace pod may be unable to read what the ranks can. They check again.
        if not (folder.root / _MOVING).exists():
            _must_restart(folder, IdentifiedJob(assignment, training), compare_models=True)


def take_over(folder: OutputFolder, job: IdentifiedJob) -> Path | None:
    """Checks the folder, and moves an earlier run aside if the job restarts. Returns where it moved it.

    Rank 0 calls this before it reads a checkpoint.
    """
    folder.check_not_superseded()
    # The ranks compare the models again after building theirs, which is too late for a restart.
    restarts = job.assignment.when_changed == "Restart"
    if (folder.root / _MOVING).exists() or _must_restart(folder, job, compare_models=restarts):
        return _move_aside(folder)
    return None


def _must_restart(folder: OutputFolder, job: IdentifiedJob, compare_models: bool) -> bool:
    assignment, record, saved = job.assignment, folder.record(), committed(folder)
    newest = newest_manifest(folder)
    _refuse_users_files(folder, record is not None or bool(saved), assignment.spec.training)
    if not saved and not folder.holds_model():
        return False  # No run has got far enough to lose anything.
    same_job = record is not None and record.run_id == assignment.run_id != ""
    changes, obstacles = [], []
    if stored := (newest and newest.identity) or (record and record.identity):
        changes = job.differences_from(stored)
    elif newest and not same_job:
        changes = _changes_from_version_1(newest, job)
    if not saved:
        obstacles.append("its model is finished and it has no checkpoint to go on from")
    if newest:
        obstacles += _obstacles(newest, job, compare_models and not same_job)
    policy = assignment.when_changed
    if not obstacles and (not changes or policy == "Resume"):
        return False
    if policy == "Restart" and not same_job:  # A job restarts once, so that it never discards its own steps.
        _refuse_moving_weights(folder, job)
        return True
    raise _refusal(folder, [*obstacles, *changes], can_resume=not obstacles, same_job=same_job)


def _changes_from_version_1(checkpoint: CheckpointManifest, job: IdentifiedJob) -> list[str]:
    """Compares the seed and the batch size, which are all that a version 1 checkpoint shows of its job."""
    settings, changes = job.assignment.spec.training, []
    if checkpoint.seed != settings.seed:
        changes.append(f"training.seed was {checkpoint.seed} and is {settings.seed}")
    if checkpoint.samples != checkpoint.step * settings.global_batch_size:
        size = checkpoint.samples / checkpoint.step
        changes.append(f"training.globalBatchSize was {size:g} and is {settings.global_batch_size}")
    return changes


def _obstacles(checkpoint: CheckpointManifest, job: IdentifiedJob, compare_models: bool) -> list[str]:
    """Returns the reasons why the checkpoint cannot be resumed, even with `onChange: Resume`."""
    steps, found = job.assignment.spec.training.last_step, []
    if checkpoint.step > steps:
        found.append(
            f"it has trained {checkpoint.step} steps, so it is already past training.steps ({steps})"
        )
    if compare_models and checkpoint.model != job.model:
        found.append(f"it is of a different model (a {checkpoint.model_class} with other layers or sizes)")
    known = checkpoint.identity.optimizer.get("class") if checkpoint.identity else checkpoint.optimizer_class
    if (optimizer := job.identity.optimizer.get("class", known)) != known == checkpoint.optimizer_class:
        found.append(f"it holds the state of {known}, not of {optimizer}")
    return found


def _refusal(folder: OutputFolder, reasons: list[str], can_resume: bool, same_job: bool) -> UserError:
    listed = "; ".join(reasons)
    if len(listed) > _LONGEST_LIST:  # A pod's message is cut short, and the remedy must survive.
        listed = f"{listed[:_LONGEST_LIST]}..."
    holds = "this job as it was when it saved" if same_job else "another run"
    resume = "to Resume to go on from its checkpoint with these changes, or " if can_resume else ""
    return UserError(
        f"{folder.root} holds {holds}: {listed}. Nothing was changed; choose another output folder, or set "
        f"output.onChange (locally --on-change) {resume}to Restart to move it aside and start again",
        "OutputChanged",
    )


def _refuse_users_files(folder: OutputFolder, holds_run: bool, settings: TrainingSettings) -> None:
    others = {BEST_MODEL: settings.keep_best, AVERAGE_MODEL: settings.ema_decay}
    models = [folder.model, *(folder.root / name for name, wanted in others.items() if wanted)]
    taken = [] if holds_run else [p for p in (*models, folder.root / METRICS_FILE) if p.exists()]
    taken += [path for path in (*models, folder.checkpoints) if path.is_file()]
    taken += [path for path in models if path.is_symlink()]
    taken += [path for path in name_clashes(folder) if 0 < step_of(path) <= settings.last_step]
    if taken:
        raise not_ours(taken[0])


def _refuse_moving_weights(folder: OutputFolder, job: IdentifiedJob) -> None:
    for model in (folder.root / name for name in MODEL_FOLDERS):
        if job.training.weights and Path(job.training.weights).resolve().is_relative_to(model.resolve()):
            raise UserError(
                f"Training.weights is in {model}, which Restart would move aside; copy the weights "
                "elsewhere, or choose another output folder",
                "OutputChanged",
            )


def _move_aside(folder: OutputFolder) -> Path:
    """Moves the folder's run to `previous/N`. After a kill at any point, the next attempt can finish it."""
    root, moving = folder.root, folder.root / _MOVING
    if (root / _PREVIOUS).is_file():
        raise not_ours(root / _PREVIOUS)
    finish_replacing(folder, lambda: None)
    foreign = folder.foreign_reports(holds_run=True)
    (moving / "checkpoints").mkdir(parents=True, exist_ok=True)
    if (root / RUN_FILE).exists() and not (moving / RUN_FILE).exists():
        write_atomically(moving / RUN_FILE, (root / RUN_FILE).read_text())
    sync(moving)
    sync(root)
    # From here on the old run, should it still be alive, is shut out.
    folder.write_record(RunRecord(run_id=folder.owner.run_id, attempt=folder.owner.attempt, foreign=foreign))
    reports = [root / name for name in REPORTS if name not in foreign]
    old = read_record(moving)
    others = [root / name for name in MODEL_FOLDERS if old and name in old.other_model_files]
    for path in (
        folder.model,
        *others,
        root / METRICS_FILE,
        *reports,
        *tracker_folders(root),
        *committed(folder),
    ):
        with suppress(FileNotFoundError):
            path.rename(moving / path.relative_to(root))
    for changed in filter(Path.exists, (folder.checkpoints, moving / "checkpoints", moving)):
        sync(changed)
    (root / _PREVIOUS).mkdir(exist_ok=True)
    aside = next(
        path for number in itertools.count(1) if not (path := root / _PREVIOUS / str(number)).exists()
    )
    moving.rename(aside)
    sync(root)
    return aside
