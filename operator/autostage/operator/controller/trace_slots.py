"""Limits the trace pods of each namespace. They have no queue, and a flood of them would fill the nodes."""

from collections.abc import Callable

from autostage.operator.core.objects import Key


class TraceSlots:
    def __init__(self, slots: int, wake: Callable[[Key], None]) -> None:
        self._slots, self._wake = slots, wake
        self._holders: dict[str, set[Key]] = {}
        self._waiting: dict[str, dict[Key, None]] = {}

    def take(self, key: Key, anyway: bool = False) -> bool:
        """If there is no slot, the job is woken once it has been given one."""
        holders = self._holders.setdefault(key[0], set())
        if anyway or len(holders) < self._slots:
            holders.add(key)
            self._waiting.get(key[0], {}).pop(key, None)
        elif key not in holders:
            self._waiting.setdefault(key[0], {})[key] = None
        return key in holders

    def leave(self, key: Key) -> None:
        holders, waiting = self._holders.get(key[0], set()), self._waiting.get(key[0], {})
        holders.discard(key)
        waiting.pop(key, None)
        while waiting and len(holders) < self._slots:
            self.take(following := next(iter(waiting)))
            self._wake(following)
        if not holders:
            self._holders.pop(key[0], None)
            self._waiting.pop(key[0], None)
