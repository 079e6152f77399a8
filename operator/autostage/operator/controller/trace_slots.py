"""Limits the trace pods of each namespace. No quota covers them, and a flood of them would fill the nodes."""

from collections.abc import Callable

from autostage.operator.core.objects import Key


class TraceSlots:
    """A semaphore for each namespace, which jobs acquire first come, first served."""

    def __init__(self, slots: int, wake: Callable[[Key], None]) -> None:
        self._slots, self._wake = slots, wake
        self._holders: dict[str, set[Key]] = {}
        self._waiting: dict[str, dict[Key, None]] = {}

    def acquire(self, key: Key, force: bool = False) -> bool:
        """Returns whether the job has a slot. If not, it is enqueued again once it has been given one.

        `force` is for a job whose trace pod exists already.
        """
        holders = self._holders.setdefault(key[0], set())
        if force or len(holders) < self._slots:
            holders.add(key)
            self._waiting.get(key[0], {}).pop(key, None)
        elif key not in holders:
            self._waiting.setdefault(key[0], {})[key] = None
        return key in holders

    def release(self, key: Key) -> None:
        holders, waiting = self._holders.get(key[0], set()), self._waiting.get(key[0], {})
        holders.discard(key)
        waiting.pop(key, None)
        while waiting and len(holders) < self._slots:
            self.acquire(following := next(iter(waiting)))
            self._wake(following)
        if not holders:
            self._holders.pop(key[0], None)
            self._waiting.pop(key[0], None)
