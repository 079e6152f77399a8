"""Topological orders whose prefixes make good cuts."""

import heapq
from collections.abc import Iterator
from itertools import count

import numpy as np

from autostage.placement.search.reordering.dag import Dag, Floats, Indices


def by_rank(dag: Dag, rank: Floats, backward: bool = False, deep: bool = False) -> Indices:
    """The order nearest to `rank`. If `deep`, a branch is followed to its end before another is begun.

    Going deep puts a dead end right after its source, and going deep backward puts a source right before
    its reader.
    """
    before, after = (dag.successors, dag.predecessors) if backward else (dag.predecessors, dag.successors)
    key = (-rank if backward else rank).tolist()
    waiting = [len(sources) for sources in before]
    ready = sorted((0, key[vertex], vertex) for vertex, left in enumerate(waiting) if not left)
    order = []
    while ready:
        order.append(heapq.heappop(ready)[2])
        for vertex in after[order[-1]]:
            waiting[vertex] -= 1
            if not waiting[vertex]:
                heapq.heappush(ready, (-len(order) * deep, key[vertex], vertex))
    return np.array(order[::-1] if backward else order, dtype=np.intp)


def positions(order: Indices) -> Floats:
    return np.argsort(order).astype(float)


def varied(dag: Dag) -> Iterator[Indices]:
    """Yields the vertices' own order, and then endless random ones from a fixed seed."""
    random = np.random.default_rng(0)
    own = np.arange(dag.vertices, dtype=float)
    yield by_rank(dag, own)
    partners = _partners_of_loose_vertices(dag)
    for turn in count():
        backward = turn % 2 == 1
        rank = own if turn < 2 else random.random(dag.vertices)
        rank = positions(by_rank(dag, rank, not backward, deep=True))
        if turn % 3 == 2:
            # Branches advance side by side, each at its own pace.
            rank = _depths(dag, np.argsort(rank), random.exponential(size=dag.vertices) ** (turn % 4))
            order = by_rank(dag, rank, backward)
        else:
            order = by_rank(dag, rank, backward, deep=True)
        rank = positions(order)
        for vertex, near in partners:
            rank[vertex] = rank[near[random.integers(len(near))]] + random.random() - 0.5
        yield np.argsort(rank, kind="stable")


def _depths(dag: Dag, order: Indices, lengths: Floats) -> Floats:
    depth = lengths.tolist()
    for vertex in order.tolist():
        depth[vertex] += max((depth[source] for source in dag.predecessors[vertex]), default=0)
    for vertex in order[::-1].tolist():
        if dag.successors[vertex] and not dag.predecessors[vertex]:
            depth[vertex] = min(depth[reader] for reader in dag.successors[vertex])
    return np.array(depth)


def _partners_of_loose_vertices(dag: Dag) -> list[tuple[int, list[int]]]:
    """Lists each vertex without edges, with those that it exchanges values with and so belongs near.

    Each is listed after the loose ones among its partners.
    """
    ends = list(dag.transfers)
    loose = set(dag.loose)
    near = {v: sorted({other for t in dag.transfers_of[v] for other in ends[t]} - {v}) for v in loose}
    partners = []
    pending = [vertex for vertex in sorted(loose) if not loose.issuperset(near[vertex])]
    for vertex in pending:
        if vertex in loose:
            partners.append((vertex, [other for other in near[vertex] if other not in loose]))
            loose.remove(vertex)
            pending += [other for other in near[vertex] if other in loose]
    return partners
