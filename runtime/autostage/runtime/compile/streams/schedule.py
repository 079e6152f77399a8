"""Puts ops on as few streams as let all independent ones overlap, with as few waits as keep their order.

The streams are a minimum chain cover of the order between tasks. By Dilworth's theorem that is as many as
the most tasks that are independent of each other. A maximum matching of each task to a later one finds it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment


@dataclass
class StreamTask:
    """Ops that run one after the other on one stream."""

    ops: list[int]
    stream: int
    """The stream's index. 0 is the caller's stream."""
    waits: list[int]
    """The earlier tasks on other streams that it must wait for."""


def schedule(dependencies: Sequence[Sequence[int]], cheap: Sequence[bool]) -> list[StreamTask]:
    """Returns the tasks in launch order. `dependencies` gives the earlier ops that each op must follow.

    The first task comes before all others, and the last, which has no ops, after all. Both are on stream 0.
    """
    members, follows = _tasks(dependencies, cheap)
    direct = _without_implied(follows)
    streams = _chain_cover(follows[1:-1, 1:-1], direct[1:-1, 1:-1])
    streams = [0, *streams, 0]
    return [
        StreamTask(ops, stream, [t for t in np.flatnonzero(direct[task]).tolist() if streams[t] != stream])
        for task, (ops, stream) in enumerate(zip(members, streams, strict=True))
    ]


def _tasks(
    dependencies: Sequence[Sequence[int]], cheap: Sequence[bool]
) -> tuple[list[list[int]], NDArray[np.bool_]]:
    """Each task's ops, and for each pair of tasks whether the first follows the second by any path.

    A wait costs about as much as a cheap op, so such an op joins a task that has all it needs already.
    """
    members: list[list[int]] = [[]]
    reach, task_of = [1], list[int]()  # For each task, itself and those before it, as bits.
    for op, sources in enumerate(dependencies):
        needed = 1
        for source in sources:
            needed |= reach[task_of[source]]
        task = needed.bit_length() - 1
        if not (cheap[op] and reach[task] == needed):
            task = len(members)
            members.append([])
            reach.append(needed | 1 << task)
        members[task].append(op)
        task_of.append(task)
    count = len(members) + 1
    rows = [np.frombuffer(bits.to_bytes(count // 8 + 1, "little"), np.uint8) for bits in reach]
    follows = np.unpackbits(np.array(rows), axis=1, count=count, bitorder="little")
    return [*members, []], np.tril(np.vstack([follows, np.ones(count)]), -1).astype(bool)


def _without_implied(follows: NDArray[np.bool_]) -> NDArray[np.bool_]:
    paths = follows.astype(np.float32)
    return follows & (paths @ paths == 0)


def _chain_cover(follows: NDArray[np.bool_], direct: NDArray[np.bool_]) -> list[int]:
    """Returns each task's stream, from the maximum matching with the most direct neighbours.

    Each direct neighbour on the same stream saves a wait.
    """
    count = len(follows)
    later, earlier = linear_sum_assignment(follows * (count + 1) + direct, maximize=True)
    streams, opened = list[int](), 0
    for task, before in zip(later, earlier, strict=True):
        streams.append(streams[before] if follows[task, before] else opened)
        opened += not follows[task, before]
    return streams
