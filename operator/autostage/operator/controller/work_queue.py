"""A queue of jobs to look at, in which a job waits once and is never with two workers at a time.

Namespaces take turns, so one's flood does not hold up the others. Within one, jobs under way go before
new ones: a job that gets through quickly needs fewer writes of its status.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from autostage.operator.core.objects import Key

_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 30
_MOST_PASSES = 32
"""Then a new job has its turn, however busy the others keep the line."""


class _Line:
    def __init__(self) -> None:
        self.under_way, self.new = deque[Key](), deque[Key]()
        self._passes = 0

    def pop(self) -> Key:
        passes = bool(self.under_way) and self._passes < _MOST_PASSES
        self._passes = self._passes + 1 if passes and self.new else 0
        return (self.under_way if passes else self.new).popleft()


class WorkQueue:
    def __init__(self, is_new: Callable[[Key], bool] = lambda key: False) -> None:
        self._is_new = is_new
        self._lines: dict[str, _Line] = {}
        self._ready = asyncio.Semaphore(0)
        self._dirty: set[Key] = set()
        self._active_since: dict[Key, float] = {}
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._errors: dict[Key, int] = {}

    def __len__(self) -> int:
        return len(self._dirty)

    @property
    def longest_active_seconds(self) -> float:
        now = time.monotonic()
        return now - min(self._active_since.values(), default=now)

    def add(self, key: Key) -> None:
        if key not in self._dirty:
            self._dirty.add(key)
            if key not in self._active_since:
                self._line_up(key)

    async def take(self) -> Key:
        """Follow with `done` or `retry`."""
        await self._ready.acquire()
        line = self._lines.pop(next(iter(self._lines)))
        key = line.pop()
        if line.under_way or line.new:
            self._lines[key[0]] = line
        self._dirty.remove(key)
        self._active_since[key] = time.monotonic()
        if timer := self._timers.pop(key, None):
            timer.cancel()
        return key

    def done(self, key: Key, again_in_seconds: float | None = None) -> None:
        self._errors.pop(key, None)
        self._release(key, again_in_seconds)

    def retry(self, key: Key) -> None:
        errors = self._errors.get(key, 0)
        self._errors[key] = min(errors + 1, 20)
        self._dirty.discard(key)  # The look's own writes must not bring the next one on at once.
        self._release(key, min(_FIRST_RETRY_SECONDS * 2**errors, _LAST_RETRY_SECONDS))

    def _line_up(self, key: Key) -> None:
        line = self._lines.setdefault(key[0], _Line())
        (line.new if self._is_new(key) else line.under_way).append(key)
        self._ready.release()

    def _release(self, key: Key, delay_seconds: float | None) -> None:
        del self._active_since[key]
        if key in self._dirty:
            self._line_up(key)
        elif delay_seconds is not None:
            self._timers[key] = asyncio.get_running_loop().call_later(delay_seconds, self.add, key)
