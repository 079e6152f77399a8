"""Keeps the watchdog and the stall clock from taking a long compilation for a hang."""

import threading
import time
from collections.abc import Callable

LIMIT_SECONDS = 3600
"""After this long in one compilation the heartbeat stops, so that a real hang is noticed."""
_TICK_SECONDS = 0.5


class CompileHeartbeat:
    """A thread that reports progress for the rank between `begin` and `end`."""

    def __init__(self, tick: Callable[[], None]) -> None:
        self._tick, self._until = tick, 0.0
        self._closed = threading.Event()
        threading.Thread(target=self._keep_ticking, daemon=True).start()

    def begin(self, seconds: float = LIMIT_SECONDS) -> None:
        self._until = time.monotonic() + seconds

    def end(self) -> None:
        self._until = 0.0

    def close(self) -> None:
        self._closed.set()

    def _keep_ticking(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            if time.monotonic() < self._until:
                self._tick()
