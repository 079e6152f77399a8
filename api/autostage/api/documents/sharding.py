"""Along which dimension replicas divide a weight. The runtime does it, and the planner counts on it."""

import math
from collections.abc import Sequence

_NOTABLE_ELEMENTS = 2**14


def padding(shape: Sequence[int], replicas: int, dimension: int) -> float:
    """What gathering it in equal shards adds, as a part of its size."""
    return -shape[dimension] % replicas / max(shape[dimension], 1) if shape else 0.0


def shard_dimension(shape: Sequence[int], replicas: int) -> int:
    """Only the first can be divided unevenly, and stacked experts may be fewer than the replicas."""
    if math.prod(shape) < _NOTABLE_ELEMENTS or padding(shape, replicas, 0) < 0.01:
        return 0
    return next((dimension for dimension, size in enumerate(shape) if size % replicas == 0), 0)
