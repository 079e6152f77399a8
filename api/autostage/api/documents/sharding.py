"""Chooses the dimension along which replicas shard a weight. The runtime and the planner must agree on it."""

import math
from collections.abc import Sequence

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
