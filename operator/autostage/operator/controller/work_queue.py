"""The queue of jobs to reconcile, modelled on client-go's workqueue.

Namespaces are served round-robin, so that a flood in one does not hold up the others. Within a namespace,
jobs that have a status go before new ones: a job that gets through quickly needs fewer status writes.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from autostage.operator.core.objects import Key

_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 30
_MAX_OVERTAKES = 32
"""After so many started jobs in a row, a new job goes next, so that new jobs cannot starve."""


class _NamespaceQueue:
    """One namespace's waiting jobs, in two priorities."""

    def __init__(self) -> None:
        self.started, self.new = deque[Key](), deque[Key]()
        self._overtakes = 0

    def pop(self) -> Key:
        overtakes = bool(self.started) and self._overtakes < _MAX_OVERTAKES
        self._overtakes = self._overtakes + 1 if overtakes and self.new else 0
        return (self.started if overtakes else self.new).popleft()


class WorkQueue:
    """Holds each job at most once, and never gives one job to two workers at a time."""

    def __init__(self, is_new: Callable[[Key], bool] = lambda key: False) -> None:
        self._is_new = is_new
        self._by_namespace: dict[str, _NamespaceQueue] = {}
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
                self._enqueue(key)

    async def get(self) -> Key:
        """Waits for the next job. The caller must follow with `done` or `retry`."""
        await self._ready.acquire()
        queue = self._by_namespace.pop(next(iter(self._by_namespace)))
        key = queue.pop()
        if queue.started or queue.new:
            self._by_namespace[key[0]] = queue
        self._dirty.remove(key)
        self._active_since[key] = time.monotonic()
        if timer := self._timers.pop(key, None):
            timer.cancel()
        return key

    def done(self, key: Key, again_in_seconds: float | None = None) -> None:
        self._errors.pop(key, None)
        self._release(key, again_in_seconds)

    def retry(self, key: Key) -> None:
        """Requeues a job whose reconcile failed, with exponential back-off."""
        errors = self._errors.get(key, 0)
        self._errors[key] = min(errors + 1, 20)
        self._dirty.discard(key)  # Or the failed reconcile's own writes would cut the back-off short.
        self._release(key, min(_FIRST_RETRY_SECONDS * 2**errors, _LAST_RETRY_SECONDS))

    def _enqueue(self, key: Key) -> None:
        queue = self._by_namespace.setdefault(key[0], _NamespaceQueue())
        (queue.new if self._is_new(key) else queue.started).append(key)
        self._ready.release()

    def _release(self, key: Key, delay_seconds: float | None) -> None:
        del self._active_since[key]
        if key in self._dirty:
            self._enqueue(key)
        elif delay_seconds is not None:
            self._timers[key] = asyncio.get_running_loop().call_later(delay_seconds, self.add, key)
