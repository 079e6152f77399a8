"""Adds up how long a rank computes in a step, leaving out its waits for other stages."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class BusyTime:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._seconds = 0.0
        self._spans: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def counting(self) -> Iterator[None]:
        if not self._on_gpu:
            began = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - began
            return
        # Kernels run after their call has returned, so only the stream knows their time.
        first, last = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        first.record()
        yield
        last.record()
        self._spans.append((first, last))

    def take_seconds(self) -> float:
        """Since the last call."""
        if self._spans:
            self._spans[-1][1].synchronize()
        seconds = self._seconds + sum(first.elapsed_time(last) for first, last in self._spans) / 1000
        self._seconds, self._spans = 0.0, []
        return seconds
