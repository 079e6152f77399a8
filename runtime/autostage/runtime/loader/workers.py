"""Loads steps ahead in forked processes.

A thread would not do: each sample seeds the global generators, which the step draws from meanwhile.
"""

import ctypes
import gc
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, Dataset

from autostage.api.errors import UserError
from autostage.runtime.data.batch import Batch
from autostage.runtime.data.single_process import hide_worker
from autostage.runtime.loader.packing import PackedBatches

_PR_SET_PDEATHSIG = 1

# A child that collected its parent's garbage would free CUDA tensors, which aborts it.
os.register_at_fork(after_in_child=gc.freeze)


@dataclass
class _Steps(Dataset):
    load: Callable[[int], list[Batch]]

    def __getitem__(self, start: int) -> PackedBatches | UserError:
        try:
            return PackedBatches.of(self.load(start))
        except UserError as error:
            return error  # Raised here, it would arrive as the text of a traceback.


class LoaderWorkers:
    """Forked processes that load the coming steps' batches, each at most two steps ahead."""

    def __init__(
        self,
        load: Callable[[int], list[Batch]],
        starts: range,
        count: int,
        pin_ahead: bool,
        timeout_seconds: float = 0,
    ) -> None:
        loader = DataLoader(
            _Steps(load),
            batch_size=None,
            sampler=starts,
            num_workers=count,
            collate_fn=lambda item: item,
            pin_memory=pin_ahead,
            timeout=timeout_seconds,
            multiprocessing_context="fork",
            worker_init_fn=_prepare,
            generator=torch.Generator(),
        )
        self._items: Any = iter(loader)

    def close(self) -> None:
        """Kills the workers. torch has no public way, and its own leaves one that ignores SIGTERM."""
        self._items._shutdown_workers()
        for process in self._items._workers:
            process.kill()

    def take(self) -> PackedBatches | None:
        """Returns the next step's batches, or None on a timeout, after which it can be called again."""
        try:
            item: PackedBatches | UserError = next(self._items)
        except RuntimeError as error:
            if str(error).startswith("DataLoader timed out"):
                return None
            raise
        if isinstance(item, UserError):
            raise item
        return item


def _prepare(_worker: int) -> None:
    hide_worker()
    # The rank needs batches until the gang has agreed on a step to stop at.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        # It has inherited the rank's sockets and GPU, which must not outlast a rank that is killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        _reopen_files()


def _reopen_files() -> None:
    """Gives the worker its own position in each file that is open for reading.

    An inherited file shares its position with the rank's, which evaluation may be reading from.
    """
    for file in psutil.Process().open_files():
        if file.mode == "r":
            with suppress(OSError):
                own = os.open(f"/proc/self/fd/{file.fd}", os.O_RDONLY)
                os.lseek(own, file.position, os.SEEK_SET)
                os.dup2(own, file.fd, inheritable=False)
                os.close(own)
