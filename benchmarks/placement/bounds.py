"""A step time that no placement of whole ops can beat, whatever its order of passes. Links count as free."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from autostage.api.documents.graph import Graph
from autostage.placement.costs.ops import OpTimes
from autostage.placement.costs.timing import WEIGHT_GRADIENT_PART
from autostage.placement.hardware.device import Device

Floats = NDArray[np.float64]


def longest_paths(graph: Graph, seconds: Floats) -> Floats:
    """Returns the length of the longest path to the end of each op."""
    ends = np.zeros(len(graph.ops))
    for index, op in enumerate(graph.ops):
        ends[index] = ends[op.inputs].max(initial=0) + seconds[index]
    return ends


def lower_bound_seconds(graph: Graph, devices: Sequence[Device], microbatches: int) -> float:
    counts, times = Counter(devices), OpTimes(graph, 1)
    seconds = np.array([times.seconds(device, 1) for device in counts])
    forward, backward = seconds.min(axis=0).T
    shared = _shared_seconds(seconds.sum(axis=2), np.array(list(counts.values())))
    # Every micro-batch takes an op's device in turn, and the first must get there.
    queued = longest_paths(graph, forward) - forward + microbatches * (forward + backward)
    round_trip = longest_paths(graph, forward + (1 - WEIGHT_GRADIENT_PART) * backward)
    return float(max(microbatches * shared, queued.max(), round_trip.max()))


def _shared_seconds(seconds: Floats, counts: NDArray[np.int64]) -> float:
    """The busiest device's work, were ops divisible. `seconds` has a row for each kind of device.

    Put any price on each kind's time. Each op costs at least its cheapest, and the devices together offer
    their prices' sum each second. The prices that are tried include the best ones for two kinds.
    """
    timed = seconds[:, seconds.min(axis=0) > 0]
    prices = 1 / np.column_stack([timed, seconds.sum(axis=1)]).T
    return max(float((price[:, None] * seconds).min(axis=0).sum() / (price @ counts)) for price in prices)
