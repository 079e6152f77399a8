"""Coarsens a `Dag` by grouping vertices. Each function numbers its groups for `Dag.contracted`."""

from collections import defaultdict, deque

import numpy as np

from autostage.placement.search.reordering.dag import Dag, Indices
from autostage.placement.search.reordering.orders import by_rank

_MANY_NEIGHBOURS = 64


def numbered(labels: Indices | list[int]) -> Indices:
    """Numbers the groups in the order of their first vertices, which keeps the graph's own order."""
    _, first, group = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[group]


def cycles(dag: Dag) -> Indices:
    """The strongly connected components, by Kosaraju's two passes."""
    seen, finished = [False] * dag.vertices, []
    for root in range(dag.vertices):
        path = [] if seen[root] else [(root, iter(dag.successors[root]))]
        seen[root] = True
        while path:
            vertex = next((v for v in path[-1][1] if not seen[v]), None)
            if vertex is None:
                finished.append(path.pop()[0])
            else:
                seen[vertex] = True
                path.append((vertex, iter(dag.successors[vertex])))
    label = [-1] * dag.vertices
    for root in reversed(finished):
        pending = [root]
        for vertex in pending:
            if label[vertex] < 0:
                label[vertex] = root
                pending += dag.predecessors[vertex]
    return numbered(label)


def dominated(dag: Dag) -> Indices:
    """Joins a vertex to a neighbour if, in any split, moving it there is legal and raises no load.

    That holds when the transfers between just those two cost at least the vertex's own time plus its
    transfers that leave the neighbour out. So the best split stays as good as it was.
    """
    memory_binds = dag.memory_binds
    seconds, size = dag.seconds.max(axis=1).tolist(), dag.size_bytes.tolist()
    before, after = ([set(row) for row in rows] for rows in (dag.predecessors, dag.successors))
    ends, cost = [set(row) for row in dag.transfers], dag.transfer_seconds.tolist()
    transfers = [set(row) for row in dag.transfers_of]

    def host_of(vertex: int) -> int | None:
        private: dict[int, float] = defaultdict(float, dict.fromkeys(before[vertex] | after[vertex], 0.0))
        for transfer in transfers[vertex]:
            if len(ends[transfer]) == 2:
                private[sum(ends[transfer]) - vertex] += cost[transfer]
        for host, saved in private.items():
            if (
                saved >= seconds[vertex]
                and saved >= seconds[vertex] + sum(cost[t] for t in transfers[vertex] if host not in ends[t])
                and before[vertex] - {host} <= before[host]
                and after[vertex] - {host} <= after[host]
            ):
                return host
        return None

    label, joined, pending = list(range(dag.vertices)), [], deque(range(dag.vertices))
    while pending:
        vertex = pending.popleft()
        neighbours = len(transfers[vertex]) + len(before[vertex]) + len(after[vertex])
        if label[vertex] != vertex or (memory_binds and size[vertex]) or neighbours > _MANY_NEIGHBOURS:
            continue
        if (host := host_of(vertex)) is None:
            continue
        label[vertex] = host
        joined.append(vertex)
        seconds[host] += seconds[vertex]
        size[host] += size[vertex]
        for source in before[vertex]:
            after[source].remove(vertex)
        for reader in after[vertex]:
            before[reader].remove(vertex)
        for transfer in transfers[vertex]:
            ends[transfer].remove(vertex)
            ends[transfer].add(host)
            if len(ends[transfer]) > 1:
                transfers[host].add(transfer)
            else:
                transfers[host].remove(transfer)
        pending += [host, *before[vertex], *after[vertex]]
    for vertex in reversed(joined):
        label[vertex] = label[label[vertex]]
    return numbered(label)


def light(dag: Dag, share: float, backward: bool, unconnected: bool) -> Indices:
    """Joins vertices to their nearest source, or reader, while those joined are within `share` of all.

    This may lose the best split. With `unconnected`, vertices that no edge connects are joined too.
    """
    weight = dag.seconds.sum(axis=1) / (dag.seconds.sum() or 1)
    if dag.memory_binds:
        weight = (weight + dag.size_bytes / dag.size_bytes.sum()) / 2
    order = by_rank(dag, np.arange(dag.vertices, dtype=float))[:: -1 if backward else 1]
    before = dag.successors if backward else dag.predecessors
    label, totals = [0] * dag.vertices, list[float]()
    for vertex, own in zip(order.tolist(), weight[order].tolist(), strict=True):
        # No source is in a later group than this one, so the groups' numbers stay a topological order.
        group = len(totals) - 1 if unconnected else max((label[v] for v in before[vertex]), default=-1)
        if group < 0 or totals[group] + own > share:
            group = len(totals)
            totals.append(min(own, share / 2))
        else:
            totals[group] += own
        label[vertex] = group
    return numbered(label)
