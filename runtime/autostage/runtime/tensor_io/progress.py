"""Makes one rank's reading, writing or drawing count as progress for the whole gang."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist

from autostage.runtime.distributed.context import ParallelContext

ROUND_SECONDS = 0.25


class SharedProgress:
    """Tells every rank's watchdog that some rank is still making progress with long I/O.

    The ranks all-reduce their status in short rounds, so no wait comes near a process group's timeout. If any
    has advanced in a round, all call `tick`. Work that hangs stops those calls.
    """

    def __init__(self, parallel: ParallelContext, tick: Callable[[], None]) -> None:
        self._parallel, self._tick = parallel, tick
        self._advances = self._reported = 0
        self.advanced_at = time.monotonic()
        self.working: list[int] = []
        """The ranks that the others are waiting for."""

    def advance(self) -> None:
        self._advances += 1

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Wraps work that ends with a barrier. Every rank must enter it, from one thread at a time."""
        done = threading.Event()
        reporter = threading.Thread(target=self._report_until, args=[done], daemon=True)
        reporter.start()
        try:
            yield
        finally:
            done.set()
        reporter.join()
        self._round(working=False)
        while self.working:
            self._round(working=False)

    def _report_until(self, done: threading.Event) -> None:
        with suppress(RuntimeError):  # A broken link fails the next round too, in the caller's thread.
            while not done.wait(ROUND_SECONDS):
                self._round(working=True)

    def _round(self, working: bool) -> None:
        parallel, advances = self._parallel, self._advances
        status = torch.zeros(parallel.dims.devices + 1, dtype=torch.int32)
        status[parallel.rank], status[-1] = working, advances > self._reported
        self._reported = advances
        if parallel.dims.devices > 1:
            dist.all_reduce(status, group=parallel.io_group)
        *flags, advanced = status.tolist()
        self.working = [rank for rank, flag in enumerate(flags) if flag]
        if advanced:
            self.advanced_at = time.monotonic()
            self._tick()
