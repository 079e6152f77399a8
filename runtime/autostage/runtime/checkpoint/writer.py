"""Writes checkpoints in the background, and commits them atomically."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch.distributed as dist

from autostage.api.documents.reports import PEER_LOST
from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.checkpoint.formats.version_2 import RankItems, StoredChunk, write_index, write_items
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.output.checkpoints import (
    CheckpointManifest,
    expired,
    name_of,
    remove_checkpoint,
    write_manifest,
)
from autostage.runtime.output.folder import OutputFolder, remove_folder, sync
from autostage.runtime.tensor_io.progress import ROUND_SECONDS, SharedProgress
from autostage.runtime.user_code.frames import summary


class CheckpointWriter:
    """Writes this rank's part of a checkpoint on a background thread. Rank 0 then commits it.

    The thread touches only host memory: a CUDA call there would open a context on the pod's first GPU.
    """

    def __init__(
        self,
        folder: OutputFolder,
        parallel: ParallelContext,
        settings: TrainingSettings,
        progress: SharedProgress,
        saved: Callable[[int], None],
    ) -> None:
        self._folder, self._parallel, self._settings = folder, parallel, settings
        self._progress, self._saved = progress, saved
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._reads_live_tensors = False

    def start(self, items: RankItems, checkpoint: CheckpointManifest, reads_live_tensors: bool) -> None:
        """Starts a save. Every rank must call this at the same step, after `finish`."""
        self._reads_live_tensors = reads_live_tensors
        self._pending = self._thread.submit(self._write, items, checkpoint)

    def before_update(self) -> None:
        """Waits for a save that still reads the live weights, and raises the error of a failed one."""
        if self._pending and (self._reads_live_tensors or self._pending.done()):
            self.finish()

    def finish(self) -> None:
        """Waits for the pending save, for as long as any rank makes progress with it."""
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

    def _write(self, items: RankItems, checkpoint: CheckpointManifest) -> None:
        folder, parallel, progress = self._folder, self._parallel, self._progress
        name = name_of(checkpoint.step)
        partial = folder.partial(folder.checkpoints, name)
        written: list[StoredChunk] | UserError
        with progress.shared():
            try:
                partial.mkdir(exist_ok=True)
                written = write_items(partial, parallel.rank, items, progress.advance)
            except Exception as error:
                written = self._explain(error, checkpoint)
        results: list[Any] = [None] * parallel.dims.devices
        dist.gather_object(
            written, results if parallel.rank == 0 else None, group=parallel.io_group, group_dst=0
        )
        failure: list[UserError | None] = [None]
        with progress.shared():
            if parallel.rank == 0:
                try:
                    self._commit(results, partial, folder.checkpoints / name, checkpoint)
                except Exception as error:
                    failure = [self._explain(error, checkpoint)]
                    remove_folder(partial, progress.advance)
        dist.broadcast_object_list(failure, group=parallel.io_group, group_src=0)
        if failure[0]:
            raise failure[0]
        self._saved(checkpoint.step)

    def _commit(self, results: list[Any], partial: Path, final: Path, checkpoint: CheckpointManifest) -> None:
        folder, advance = self._folder, self._progress.advance
        for result in results:
            if isinstance(result, UserError):
                raise result
        chunks = (chunk for chunks in results for chunk in chunks)
        checkpoint.index_sha256 = write_index(partial, len(results), chunks, advance)
        checkpoint.files = {path.name: path.stat().st_size for path in partial.iterdir()}
        write_manifest(partial, checkpoint)
        sync(partial)
        folder.sync_metrics()
        folder.check_owner()
        partial.rename(final)
        sync(folder.checkpoints)
        for path in expired(folder, self._settings.keep_checkpoints):
            remove_checkpoint(folder, path, advance)

    def _explain(self, error: BaseException, checkpoint: CheckpointManifest) -> UserError:
        if isinstance(error, UserError):
            return error
        while not isinstance(error, OSError) and error.__context__:
            error = error.__context__
        remedy = ", so free some space and run again" if isinstance(error, OSError) else ""
        return UserError(
            f"the checkpoint of step {checkpoint.step} could not be written to {self._folder.checkpoints}: "
            f"{summary(error)}; earlier ones are intact{remedy}",
            "CheckpointFailed",
        )
