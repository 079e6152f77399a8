"""A semaphore that serves namespaces in turn, so that one's flood does not hold up the others."""

import asyncio
from collections import Counter, deque

Waiters = deque[asyncio.Future[None]]


class FairSemaphore:
    """Hands out its slots round-robin over the namespaces that wait."""

    def __init__(self, slots: int) -> None:
        self._free, self._most = slots, max(slots - 1, 1)
        """One namespace never holds all of several slots."""
        self._held = Counter[str]()
        self._waiters: dict[str, tuple[Waiters, Waiters]] = {}

    async def acquire(self, namespace: str, urgent: bool = False) -> None:
        """Waits for a slot, which `release` returns. An urgent caller passes only its own namespace's."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(namespace, (deque(), deque()))[not urgent].append(waiter)
        self._wake_waiters()
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self.release(namespace)
            raise

    def release(self, namespace: str) -> None:
        self._free += 1
        self._held -= Counter([namespace])
        if namespace in self._waiters:  # Its next waiter goes to the end of the round.
            self._waiters[namespace] = self._waiters.pop(namespace)
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        while self._free:
            namespace = next((name for name in self._waiters if self._held[name] < self._most), None)
            if namespace is None:
                return
            urgent, usual = lines = self._waiters.pop(namespace)
            waiter = (urgent or usual).popleft()
            if urgent or usual:
                self._waiters[namespace] = lines
            if not waiter.cancelled():
                self._free -= 1
                self._held[namespace] += 1
                waiter.set_result(None)
