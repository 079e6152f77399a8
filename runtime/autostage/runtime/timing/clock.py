"""Divides a rank's time between what it does, without waiting for a GPU on the way.

On a GPU each change of activity is an event on the stream. A wait of the host then counts only for as
long as it leaves the GPU without work, and a transfer only for as long as kernels wait for it.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum, auto
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from autostage.runtime.torch_private import after_backward


class Activity(IntEnum):
    """The kinds of work and waiting that a rank's time is divided into."""

    COMPUTE = auto()
    COMMUNICATION = auto()
    IDLE = auto()
    DATA_WAIT = auto()
    CHECKPOINT = auto()
    RECEIVE = auto()
    """Idle until the other stages have made the data, and communication from then on."""
    EVALUATION = auto()
    """No part of a step."""


class Interval(NamedTuple):
    """A stretch of a rank's time with one activity."""

    activity: Activity
    label: str
    """The pass or the update that it is part of, or that it waits to start."""
    seconds: float


class ActivityClock:
    """Records what a rank is doing, as a list of intervals. Time outside any `doing` block is compute."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.accelerator.current_stream(device) if device.type != "cpu" else None
        self._spare_events: list[torch.Event] = []
        self._marks: list[tuple[Activity, str, Any]] = []
        self._mark(Activity.COMPUTE, "")

    @contextmanager
    def doing(self, activity: Activity, label: str = "") -> Iterator[None]:
        outer, outer_label, _ = self._marks[-1]
        label = label or outer_label
        if outer is Activity.EVALUATION or (activity, label) == (outer, outer_label):
            yield
            return
        self._mark(activity, label)
        yield
        self._mark(outer, outer_label)

    @contextmanager
    def exchanging_gradients(self, output: torch.Tensor) -> Iterator[None]:
        """Wraps a backward pass from `output`, and counts its final wait for DDP as communication."""
        with ExitStack() as stack:

            def begin_to_wait() -> None:
                stack.enter_context(self.doing(Activity.COMMUNICATION))

            stack.enter_context(output.register_hook(lambda _: after_backward(begin_to_wait)))
            yield

    def take(self) -> list[Interval]:
        """Returns the intervals since the last call. It waits for the GPU to finish its queued work."""
        self._mark(*self._marks[-1][:2])
        marks, self._marks = self._marks, self._marks[-1:]
        if self._stream is None:
            return [Interval(*one[:2], other[2] - one[2]) for one, other in pairwise(marks)]
        marks[-1][2].synchronize()
        self._spare_events += [event for _, _, event in marks[:-1]]
        return [Interval(*one[:2], one[2].elapsed_time(other[2]) / 1000) for one, other in pairwise(marks)]

    def _mark(self, activity: Activity, label: str) -> None:
        if self._stream is None:
            self._marks.append((activity, label, time.perf_counter()))
            return
        event = self._spare_events.pop() if self._spare_events else torch.Event(enable_timing=True)
        event.record(self._stream)
        self._marks.append((activity, label, event))
