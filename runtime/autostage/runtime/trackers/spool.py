"""The nameless file through which rank 0 hands steps to the trackers' processes.

Unlike a pipe it never makes the writer wait, and a tracker that has failed can read it again from the start.
Its lines are JSON: the job, then the steps, and at last whether training finished.
"""

import json
import math
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import Any

from autostage.runtime.trackers.interface import StepValues, TrackedJob

_ENDINGS = {b"\ntrue\n": True, b"\nfalse\n": False}
_BLOCK_BYTES = 2**16
_BATCH_SECONDS, _POLL_SECONDS = 1.0, 0.05


class SpoolWriter:
    """Rank 0's end. Nothing is buffered, so a process that it forks cannot write a line again."""

    def __init__(self, job: TrackedJob) -> None:
        self.descriptor, path = tempfile.mkstemp(prefix="autostage-trackers-")
        os.unlink(path)  # noqa: PTH108
        self._append(job.model_dump(mode="json"))

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        numbers = {
            name: float(value)
            for name, value in values.items()
            if name != "step" and isinstance(value, int | float) and math.isfinite(value)
        }
        self._append(StepValues(step, time.time(), numbers))

    def end(self, finished: bool) -> None:
        self._append(finished)

    def close(self) -> None:
        os.close(self.descriptor)

    def _append(self, item: Any) -> None:
        line = json.dumps(item).encode() + b"\n"
        while line:
            line = line[os.write(self.descriptor, line) :]


class SpoolReader:
    """A tracker's end. All ends share one file position, so it reads at offsets of its own."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.job = TrackedJob.model_validate_json(next(self._lines())[0])

    @property
    def finished(self) -> bool | None:
        """Whether training finished, or None while it goes on."""
        tail = os.pread(self._descriptor, 8, os.fstat(self._descriptor).st_size - 8)
        return next((finished for ending, finished in _ENDINGS.items() if tail.endswith(ending)), None)

    def batches(self) -> Iterator[list[StepValues]]:
        """Yields all steps from the first, and waits for more until training ends."""
        for lines in self._lines():
            if steps := [StepValues(*json.loads(line)) for line in lines if line.startswith(b"[")]:
                yield steps

    def wait(self, seconds: float) -> None:
        """Sleeps for that long, or until training ends."""
        deadline = time.monotonic() + seconds
        while self.finished is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _lines(self) -> Iterator[list[bytes]]:
        offset, unfinished = 0, b""
        while True:
            has_ended = self.finished is not None
            block = os.pread(self._descriptor, _BLOCK_BYTES, offset)
            offset += len(block)
            *lines, unfinished = (unfinished + block).split(b"\n")
            if lines:
                yield lines
            if len(block) < _BLOCK_BYTES:
                if has_ended:
                    return
                self.wait(_BATCH_SECONDS)
