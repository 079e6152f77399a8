"""A few slots that namespaces take in turn, so that one's flood does not hold up the others."""

import asyncio
from collections import Counter, deque

Line = deque[asyncio.Future[None]]


class Turns:
    def __init__(self, slots: int) -> None:
        self._free, self._most = slots, max(slots - 1, 1)
        """One namespace leaves a slot for the others."""
        self._held = Counter[str]()
        self._lines: dict[str, tuple[Line, Line]] = {}

    async def take(self, namespace: str, urgent: bool = False) -> None:
        """Follow with `give_back`. What is urgent passes only its own namespace's."""
        turn = asyncio.get_running_loop().create_future()
        self._lines.setdefault(namespace, (deque(), deque()))[not urgent].append(turn)
        self._hand_out()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.give_back(namespace)
            raise

    def give_back(self, namespace: str) -> None:
        self._free += 1
        self._held -= Counter([namespace])
        if namespace in self._lines:  # to the end of the round
            self._lines[namespace] = self._lines.pop(namespace)
        self._hand_out()

    def _hand_out(self) -> None:
        while self._free:
            namespace = next((name for name in self._lines if self._held[name] < self._most), None)
            if namespace is None:
                return
            urgent, usual = lines = self._lines.pop(namespace)
            turn = (urgent or usual).popleft()
            if urgent or usual:
                self._lines[namespace] = lines
            if not turn.cancelled():
                self._free -= 1
                self._held[namespace] += 1
                turn.set_result(None)
