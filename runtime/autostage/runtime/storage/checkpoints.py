"""Writes checkpoints in the background, commits them atomically and finds the one to resume."""

import re
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from autostage.api.base import Versioned
from autostage.api.errors import UserError
from autostage.runtime.storage.folder import OutputFolder, sync, write_atomically
from autostage.runtime.user_code import summary

_MANIFEST = "checkpoint.json"
_NAME = re.compile(r"step-(\d+)")
# Above this a CPU rank saves its live tensors, as a copy would nearly double its memory.
_LARGEST_COPY_BYTES = 2**27


class Checkpoint(Versioned):
    """`checkpoint.json`, written last."""

    step: int
    samples: int
    """Position in the stream of samples."""
    loss: float
    seed: int
    """With `step`, the whole random state."""
    model: str
    """See `model_identity`."""
    model_class: str
    optimizer_class: str
    attempt: int
    files: dict[str, int] = {}
    """Sizes in bytes."""


def find_newest(folder: OutputFolder, warn: Callable[[str], None]) -> tuple[Path, Checkpoint] | None:
    """The newest whole checkpoint. Nothing is changed on disk."""
    paths = _committed(folder)
    for path in reversed(paths):
        try:
            checkpoint = Checkpoint.from_json((path / _MANIFEST).read_text())
            for name, size in checkpoint.files.items():
                if (path / name).stat().st_size != size:
                    raise ValueError(f"{name} is not {size} bytes long")
            return path, checkpoint
        except (OSError, ValueError) as error:
            warn(f"Skipping the damaged checkpoint {path}: {summary(error)}")
    if paths:
        raise UserError(
            f"every checkpoint in {folder.checkpoints} is damaged; remove that folder to start over",
            "CheckpointDamaged",
        )
    return None


def tidy(folder: OutputFolder, step: int) -> None:
    """Removes what killed attempts left half written, and sets damaged checkpoints after `step` aside."""
    for path in [*folder.checkpoints.glob(".step-*.partial"), *folder.root.glob(".model.*.partial")]:
        shutil.rmtree(path, ignore_errors=True)
    for path in _committed(folder):
        if _step(path) > step:
            aside = path.with_name(f"damaged-{path.name}")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)


class CheckpointWriter:
    def __init__(
        self,
        folder: OutputFolder,
        group: dist.ProcessGroup,
        keep: int,
        saved: Callable[[int], None] = lambda step: None,
    ) -> None:
        self._folder, self._group, self._keep, self._saved = folder, group, keep, saved
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._reads_live_tensors = False

    def start(self, items: dict[str, Any], checkpoint: Checkpoint) -> None:
        """Every rank calls this at the same step, after `finish`."""
        tensors = {key: item for key, item in items.items() if isinstance(item, torch.Tensor)}
        on_cpu = all(tensor.is_cpu for tensor in tensors.values())
        self._reads_live_tensors = on_cpu and sum(t.nbytes for t in tensors.values()) > _LARGEST_COPY_BYTES
        if not self._reads_live_tensors:
            items = {**items, **{key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}}
        self._pending = self._thread.submit(self._write, items, checkpoint)

    def before_update(self) -> None:
        """Holds the optimizer back while a save still reads the weights, and raises a failed save."""
        if self._pending and (self._reads_live_tensors or self._pending.done()):
            self.finish()

    def finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write(self, items: dict[str, Any], checkpoint: Checkpoint) -> None:
        folder, name = self._folder, f"step-{checkpoint.step:08d}"
        partial = folder.partial(folder.checkpoints, name)
        try:
            dcp.save(items, checkpoint_id=partial, process_group=self._group)
            if self._group.rank() == 0:
                self._commit(partial, folder.checkpoints / name, checkpoint)
        except (dcp.CheckpointException, OSError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise UserError(
                f"the checkpoint of step {checkpoint.step} could not be written to {folder.checkpoints}: "
                f"{summary(_first_cause(error))}; earlier ones are intact, so free some space and run again",
                "CheckpointFailed",
            ) from None
        self._saved(checkpoint.step)

    def _commit(self, partial: Path, final: Path, checkpoint: Checkpoint) -> None:
        folder = self._folder
        checkpoint.files = {path.name: path.stat().st_size for path in partial.iterdir()}
        write_atomically(partial / _MANIFEST, checkpoint.model_dump_json(indent=2))
        sync(partial)
        folder.sync_metrics()
        folder.check_owner()
        partial.rename(final)
        sync(folder.checkpoints)
        for path in _committed(folder)[: -self._keep]:
            # Renamed first, so that a kill cannot leave half a checkpoint under a committed name.
            shutil.rmtree(path.rename(folder.partial(folder.checkpoints, path.name)))


def _first_cause(error: BaseException) -> BaseException:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    while not isinstance(error, OSError) and error.__context__:
        error = error.__context__
    return error


def _step(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _committed(folder: OutputFolder) -> list[Path]:
    return sorted(
        (path for path in folder.checkpoints.glob("step-*") if _NAME.fullmatch(path.name)), key=_step
    )
