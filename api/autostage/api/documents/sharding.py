"""How weights are sharded and sent, on which the runtime and the planner must agree."""

import math
from collections.abc import Sequence

SMALL_ELEMENTS = 2**19
"""Weights below this size share a message, since copying one takes less time than starting a collective."""
_NOTABLE_ELEMENTS = 2**14


def padding(shape: Sequence[int], replicas: int, dimension: int) -> float:
    """Returns the padding that equal shards along `dimension` need, as a fraction of the weight's size."""
    return -shape[dimension] % replicas / max(shape[dimension], 1) if shape else 0.0


def shard_dimension(shape: Sequence[int], replicas: int) -> int:
    """Returns 0, unless that needs much padding and another dimension divides evenly.

    Only dimension 0 can be sharded unevenly. It needs much padding in stacked experts, which may be fewer
    than the replicas.
    """
    if math.prod(shape) < _NOTABLE_ELEMENTS or padding(shape, replicas, 0) < 0.01:
        return 0
    return next((dimension for dimension, size in enumerate(shape) if size % replicas == 0), 0)
