"""Which chunks feed which, and the channels that their outputs and gradients take."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.int64]


class Edges(NamedTuple):
    """The edges between chunks and the channel that each takes, as arrays for the simulator's loop."""

    first: Table
    """Where each chunk's edges begin in `listed`: a row for those from its sources, one for its readers'."""
    listed: Table
    channel: Table
    """For each edge: a row for its outputs, and one for its gradients."""
    receiver: Table
    """The stage at the end of each channel. The last ones are each stage's own, for its collectives."""


@lru_cache(maxsize=64)
def chained(stage_of: tuple[int, ...]) -> Edges:
    """Returns a chain's edges. Each chunk has a channel for its outputs, and one for its gradients."""
    count = len(stage_of)
    channels = [(chunk, count + chunk + 1) for chunk in range(count - 1)]
    return _edges(stage_of, list(pairwise(range(count))), channels, [*stage_of[1:], 0, 0, *stage_of[:-1]])


def branching(
    stage_of: Sequence[int], pairs: Sequence[tuple[int, int]]
) -> tuple[Edges, list[tuple[int, int]]]:
    """`pairs` are of source and reader. All that one stage sends to another takes one channel.

    Also returns the sending and the receiving stage of each channel.
    """
    numbers: dict[tuple[int, int], int] = {}
    channels = [
        tuple(numbers.setdefault((stage_of[a], stage_of[b]), len(numbers)) for a, b in (pair, pair[::-1]))
        for pair in pairs
    ]
    return _edges(stage_of, pairs, channels, [receiver for _, receiver in numbers]), list(numbers)


def _edges(
    stage_of: Sequence[int],
    pairs: Sequence[tuple[int, int]],
    channels: Sequence[tuple[int, ...]],
    receivers: Sequence[int],
) -> Edges:
    owners = np.array(pairs, dtype=np.int64).reshape(-1, 2).T[::-1]
    first = [np.searchsorted(np.sort(side), np.arange(len(stage_of) + 1)) for side in owners]
    tables = (
        first,
        np.argsort(owners, axis=1, kind="stable"),
        np.reshape(channels, (-1, 2)).T,
        [*receivers, *range(max(stage_of) + 1)],
    )
    return Edges(*(np.ascontiguousarray(table, dtype=np.int64) for table in tables))
