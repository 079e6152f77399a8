"""What a process did on the stand-in: its host syncs, transfers, contexts and attention kernels."""

import json
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

LOG_VARIABLE = "STAND_IN_LOG"
"""Names a file to which every process appends its events, one JSON object to a line."""


@dataclass(frozen=True)
class Event:
    kind: Literal["sync", "transfer", "context", "attention"]
    name: str
    """The cause of a sync, the collective (`all_reduce`, `send`, ...), or the attention kernel."""
    device: int
    rank: int | None
    step: int
    """How many optimizer steps the process had ended. Step 0 includes start-up, and the last one the end."""
    thread: str
    caller: str
    """The innermost line of Python outside torch."""
    dtype: str = ""
    payload_bytes: int = 0
    """The size of a transfer's whole tensor: the gathered one, or the one to scatter."""
    sent_bytes: int = 0
    """What this rank sends for it, if the ranks form a ring."""


class Events(list[Event]):
    def where(self, **fields: object) -> "Events":
        return Events(e for e in self if all(getattr(e, name) == value for name, value in fields.items()))

    def syncs(self) -> Counter[tuple[int | None, int]]:
        """By rank and step."""
        return Counter((event.rank, event.step) for event in self.where(kind="sync"))

    def sent_bytes(self) -> Counter[tuple[str, str]]:
        """By collective and dtype."""
        totals = Counter[tuple[str, str]]()
        for event in self.where(kind="transfer"):
            totals[event.name, event.dtype] += event.sent_bytes
        return +totals

    @classmethod
    def parse(cls, lines: Iterable[str]) -> "Events":
        return cls(Event(**json.loads(line)) for line in lines)


_recordings: list[Events] = []
_step, _nodes_at_last_step = 0, -1


@contextmanager
def recording() -> Iterator[Events]:
    """Collects the events of this process."""
    _recordings.append(events := Events())
    try:
        yield events
    finally:
        _recordings.pop()


def record(kind: str, name: str, device: int, **sizes: object) -> None:
    log = os.environ.get(LOG_VARIABLE)
    if not (log or _recordings):
        return
    import torch.distributed as dist

    rank = dist.get_rank() if dist.is_initialized() else None
    event = Event(kind, name, device, rank, _step, threading.current_thread().name, _caller(), **sizes)
    for events in _recordings:
        events.append(event)
    if log:
        with Path(log).open("a") as file:  # At once, since ranks end by being killed.
            file.write(json.dumps(vars(event)) + "\n")


def after_optimizer_step(*_: object) -> None:
    """Optimizers that step with no forward pass between them share one training step."""
    global _step, _nodes_at_last_step
    import torch

    nodes = torch.autograd._get_sequence_nr()
    _step, _nodes_at_last_step = _step + (nodes != _nodes_at_last_step), nodes


def _caller() -> str:
    skipped = (str(Path(__file__).parent), str(Path(sys.modules["torch"].__file__).parent))
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(skipped):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
