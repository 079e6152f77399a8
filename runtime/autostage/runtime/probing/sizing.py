"""Finds a link's latency and rate in about the same time, whatever its speed."""

from collections.abc import Callable
from statistics import median
from typing import NamedTuple

CallTimer = Callable[[int, int], float]
"""(bytes, calls) -> seconds for one call. All ranks get the same answer, so they decide alike."""

SMALLEST_BYTES = 4
_FIRST_BYTES = 2**14
_SAMPLES = 5
_GROWTH = 4
_MOST_CALLS = 1000
_LONGEST_SAMPLE_SECONDS = 2.0


class LinkReading(NamedTuple):
    """A link's times for the smallest call and for one large one."""

    call_seconds: float
    """The time of the smallest call."""
    size_bytes: int
    transfer_seconds: float
    """What `size_bytes` add to that."""


def measure_link(timer: CallTimer, seconds: float, largest_bytes: int) -> LinkReading:
    timer(SMALLEST_BYTES, 1)  # The first call makes the connections.
    calls = _calls(seconds / 50, timer(SMALLEST_BYTES, 2))
    # Whatever else the machine does can only add to a latency.
    call_seconds = min(timer(SMALLEST_BYTES, calls) for _ in range(_SAMPLES))
    sample_seconds = max(seconds / 10, min(8 * call_seconds, _LONGEST_SAMPLE_SECONDS))
    size = min(_FIRST_BYTES, largest_bytes)
    while True:
        taken = timer(size, 1)
        if taken > 0.7 * sample_seconds:  # A hiccup must not pass for a slow link.
            taken = min(taken, timer(size, 1))
        if taken > 0.7 * sample_seconds or size == largest_bytes:
            break
        size = min(int(size * min(sample_seconds / taken, _GROWTH)), largest_bytes)
        size -= size % SMALLEST_BYTES
    calls = _calls(sample_seconds, taken)
    taken = median(timer(size, calls) for _ in range(_SAMPLES))
    return LinkReading(call_seconds, size, max(taken - call_seconds, taken / 2))


def _calls(wanted_seconds: float, call_seconds: float) -> int:
    return min(max(int(wanted_seconds / call_seconds), 1), _MOST_CALLS)
