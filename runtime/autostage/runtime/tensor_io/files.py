"""Reads and writes tensors' bytes in small steps, each of which counts as progress.

Nothing is mapped, as mapped pages count as a rank's memory.
"""

import io
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from autostage.runtime.tensor_io.replicated import as_bytes

_STEP_BYTES = 2**20
_SYNC_BYTES = 2**25
"""Left to the end, one sync would write all that the page cache holds, with no sign of progress."""


class StoredTensor(NamedTuple):
    """A tensor whose elements lie in a file as they would in memory."""

    path: Path
    position: int
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]

    def read(self, offsets: Sequence[int], into: torch.Tensor, advance: Callable[[], None]) -> None:
        """Reads the part that starts at `offsets` and has the shape of `into`, and no other byte."""
        if not into.numel():
            return
        order = sorted(range(into.ndim), key=lambda dimension: -self.strides[dimension])
        into, strides = into.permute(order), [self.strides[dimension] for dimension in order]
        outer, run = into.ndim, 1
        while outer and (into.shape[outer - 1] == 1 or strides[outer - 1] == run):
            outer -= 1
            run *= into.shape[outer]
        direct = into.is_cpu and into.is_contiguous() and into.dtype == self.dtype
        staged = into if direct else torch.empty(into.shape, dtype=self.dtype)
        memory, run_bytes = as_bytes(staged).numpy().data, run * self.dtype.itemsize
        first = sum(map(math.prod, zip(offsets, self.strides, strict=True)))
        steps = ([row * strides[at] for row in range(into.shape[at])] for at in range(outer))
        with self.path.open("rb", buffering=0) as file:
            for number, step in enumerate(product(*steps)):
                position = self.position + (first + sum(step)) * self.dtype.itemsize
                rest = memory[number * run_bytes : (number + 1) * run_bytes]
                while rest:
                    if not (count := os.preadv(file.fileno(), [rest[:_STEP_BYTES]], position)):
                        raise OSError(f"{self.path} ends early")
                    rest, position = rest[count:], position + count
                    advance()
        if not direct:
            into.copy_(staged)


class _ProgressFile(io.FileIO):
    """A file that reports progress for each small write, and syncs at intervals."""

    def __init__(self, path: Path, advance: Callable[[], None]) -> None:
        super().__init__(path, "w")
        self._advance, self._unsynced = advance, 0

    def write(self, data: Any) -> int:
        count = os.write(self.fileno(), memoryview(data)[:_STEP_BYTES])
        self._unsynced += count
        if self._unsynced >= _SYNC_BYTES:
            os.fsync(self.fileno())
            self._unsynced = 0
        self._advance()
        return count


@contextmanager
def writing(path: Path, advance: Callable[[], None]) -> Iterator[BinaryIO]:
    """Opens a file for writing. It is synced to the disk when the block ends."""
    with io.BufferedWriter(_ProgressFile(path, advance)) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
