"""Writes checkpoints in the background, commits them atomically and finds the one to resume."""

import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch.distributed as dist

from autostage.api.base import Versioned
from autostage.api.errors import UserError
from autostage.api.job import TrainingSettings
from autostage.api.reports import PEER_LOST
from autostage.runtime.parallel.groups import Groups
from autostage.runtime.shards.progress import ROUND_SECONDS, SharedProgress
from autostage.runtime.storage.dcp_format import Chunk, Items, write_items, write_metadata
from autostage.runtime.storage.folder import OutputFolder, remove_folder, sync, write_atomically
from autostage.runtime.user_code import summary

_MANIFEST = "checkpoint.json"
_NAME = re.compile(r"step-(\d+)")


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


def tidy(folder: OutputFolder, step: int, advance: Callable[[], None]) -> None:
    """Removes what killed attempts left half written, and sets damaged checkpoints after `step` aside."""
    for path in [*folder.checkpoints.glob(".step-*.partial"), *folder.root.glob(".model.*.partial")]:
        remove_folder(path, advance)
    for path in _committed(folder):
        if _step(path) > step:
            aside = path.with_name(f"damaged-{path.name}")
            remove_folder(aside, advance)
            path.rename(aside)


class CheckpointWriter:
    """Its thread handles only host memory: a CUDA call there would open a context on the pod's first GPU."""

    def __init__(
        self,
        folder: OutputFolder,
        groups: Groups,
        settings: TrainingSettings,
        progress: SharedProgress,
        saved: Callable[[int], None],
    ) -> None:
        self._folder, self._groups, self._settings = folder, groups, settings
        self._progress, self._saved = progress, saved
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._reads_live_tensors = False

    def start(self, items: Items, checkpoint: Checkpoint, reads_live_tensors: bool) -> None:
        """Every rank calls this at the same step, after `finish`."""
        self._reads_live_tensors = reads_live_tensors
        self._pending = self._thread.submit(self._write, items, checkpoint)

    def before_update(self) -> None:
        """Holds the optimizer back while a save still reads the weights, and raises a failed save."""
        if self._pending and (self._reads_live_tensors or self._pending.done()):
            self.finish()

    def finish(self) -> None:
        """Waits for as long as any rank goes on writing."""
        pending, self._pending = self._pending, None
        if pending is None:
            return
        progress, limit, began = self._progress, self._settings.peer_timeout_seconds, time.monotonic()
        while wait([pending], ROUND_SECONDS).not_done:
            # The watchdog sees only main threads, so it could not tell which rank's writer hangs.
            if progress.working and time.monotonic() - max(began, progress.advanced_at) > limit:
                raise UserError(
                    f"rank {progress.working[0]} is stuck writing a checkpoint: nothing has reached "
                    f"{self._folder.checkpoints} for {limit} s; check that volume, or raise "
                    "training.peerTimeoutSeconds if it only pauses",
                    PEER_LOST,
                )
        pending.result()

    def _write(self, items: Items, checkpoint: Checkpoint) -> None:
        folder, groups, progress = self._folder, self._groups, self._progress
        name = f"step-{checkpoint.step:08d}"
        partial = folder.partial(folder.checkpoints, name)
        written: list[Chunk] | UserError
        with progress.shared():
            try:
                partial.mkdir(exist_ok=True)
                written = write_items(partial, groups.rank, items, progress.advance)
            except Exception as error:
                written = self._explain(error, checkpoint)
        results: list[Any] = [None] * groups.plan.devices
        dist.gather_object(written, results if groups.rank == 0 else None, group=groups.storage, group_dst=0)
        failure: list[UserError | None] = [None]
        with progress.shared():
            if groups.rank == 0:
                try:
                    self._commit(results, partial, folder.checkpoints / name, checkpoint)
                except Exception as error:
                    failure = [self._explain(error, checkpoint)]
                    remove_folder(partial, progress.advance)
        dist.broadcast_object_list(failure, group=groups.storage, group_src=0)
        if failure[0]:
            raise failure[0]
        self._saved(checkpoint.step)

    def _commit(self, results: list[Any], partial: Path, final: Path, checkpoint: Checkpoint) -> None:
        folder, advance = self._folder, self._progress.advance
        for result in results:
            if isinstance(result, UserError):
                raise result
        write_metadata(partial, (chunk for chunks in results for chunk in chunks), advance)
        checkpoint.files = {path.name: path.stat().st_size for path in partial.iterdir()}
        write_atomically(partial / _MANIFEST, checkpoint.model_dump_json(indent=2))
        sync(partial)
        folder.sync_metrics()
        folder.check_owner()
        partial.rename(final)
        sync(folder.checkpoints)
        for path in _committed(folder)[: -self._settings.keep_checkpoints]:
            # Renamed first, so that a kill cannot leave half a checkpoint under a committed name.
            remove_folder(path.rename(folder.partial(folder.checkpoints, path.name)), advance)

    def _explain(self, error: BaseException, checkpoint: Checkpoint) -> UserError:
        if isinstance(error, UserError):
            return error
        while not isinstance(error, OSError) and error.__context__:  # torch.save hides the cause.
            error = error.__context__
        remedy = ", so free some space and run again" if isinstance(error, OSError) else ""
        return UserError(
            f"the checkpoint of step {checkpoint.step} could not be written to {self._folder.checkpoints}: "
            f"{summary(error)}; earlier ones are intact{remedy}",
            "CheckpointFailed",
        )


def _step(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _committed(folder: OutputFolder) -> list[Path]:
    return sorted(
        (path for path in folder.checkpoints.glob("step-*") if _NAME.fullmatch(path.name)), key=_step
    )
