"""The hot loops that make a coarser level. See `levels.GraphLevel` for the arrays."""

from typing import Any

from autostage.placement.jit import Kernel

_WIDE = 24
"""A transfer with more ends says little about any two of them, and rating all pairs would be slow."""


def _choose(level: Any, side: Any, weight: Any, noise: Any, cap: float, padding: float, choices: Any) -> int:
    """Finds, for each vertex, the neighbour on its side with the highest affinity, and that affinity.

    One that has no such neighbour takes the vertex before it, or graphs with few transfers would not shrink.
    """
    _, _, first_transfer, transfers, first_end, ends, cost = level
    partner, rating, shared, met = choices
    steps = 0
    for vertex in range(len(weight)):
        count = 0
        for at in range(first_transfer[vertex], first_transfer[vertex + 1]):
            start, stop = first_end[transfers[at]], first_end[transfers[at] + 1]
            share = cost[transfers[at]] / (stop - start - 1)
            for end in range(start, stop if stop - start <= _WIDE and share > 0 else start):
                if shared[ends[end]] == 0:
                    met[count] = ends[end]
                    count += 1
                shared[ends[end]] += share
                steps += 1
        partner[vertex], rating[vertex] = vertex, -1.0
        for index in range(count):
            other = met[index]
            both = weight[vertex] + weight[other]
            affinity = shared[other] * noise[vertex] * noise[other] / (both + padding)
            shared[other] = 0.0
            if other != vertex and side[other] == side[vertex] and both <= cap and affinity > rating[vertex]:
                partner[vertex], rating[vertex] = other, affinity
        if rating[vertex] < 0 and vertex > 0 and side[vertex - 1] == side[vertex]:
            partner[vertex], rating[vertex] = vertex - 1, 0.0
    return steps


def _gather(order: Any, partner: Any, weight: Any, cap: float, fewest: int, leader: Any, group: Any) -> int:
    """In this order, lone vertices join their partner until `fewest` groups are left. Returns their number.

    `group` starts as zeros, and marks those that have company until the groups are numbered.
    """
    left = len(order)
    for vertex in order:
        host = leader[partner[vertex]]
        if left > fewest and group[vertex] == 0 and host != vertex and weight[host] + weight[vertex] <= cap:
            leader[vertex], group[vertex], group[host] = host, 1, 1
            weight[host] += weight[vertex]
            left -= 1
    count = 0
    for vertex in range(len(order)):
        if leader[vertex] == vertex:
            group[vertex] = count
            count += 1
    for vertex in range(len(order)):
        group[vertex] = group[leader[vertex]]
    return count


def _contract(fine: Any, group: Any, coarse: Any, keys: Any, seen: Any, table: Any) -> int:
    """Fills `coarse`, which starts as zeros, and returns how many transfers it has.

    Transfers whose ends' random `keys` have the same exclusive or are taken to be the same. A coincidence
    would only mislead the search on this level.
    """
    fine_seconds, fine_size, _, _, fine_first_end, fine_ends, fine_cost = fine
    seconds, size, first_transfer, transfers, first_end, ends, cost = coarse
    for vertex in range(len(group)):
        size[group[vertex]] += fine_size[vertex]
        for device in range(seconds.shape[1]):
            seconds[group[vertex], device] += fine_seconds[vertex, device]
    count = 0
    for transfer in range(len(fine_cost)):
        stop, key = first_end[count], 0
        for end in range(fine_first_end[transfer], fine_first_end[transfer + 1]):
            vertex = group[fine_ends[end]]
            if seen[vertex] <= transfer:
                seen[vertex], ends[stop] = transfer + 1, vertex
                key ^= keys[vertex]
                stop += 1
        if stop - first_end[count] < 2:
            continue
        slot = key & len(table) - 1
        while table[slot, 0] != 0 and table[slot, 0] != key:
            slot = slot + 1 & len(table) - 1
        if table[slot, 0] == 0:
            table[slot, 0], table[slot, 1], first_end[count + 1] = key, count, stop
            count += 1
        cost[table[slot, 1]] += fine_cost[transfer]
    for end in range(first_end[count]):
        first_transfer[ends[end]] += 1
    for vertex in range(len(size)):
        first_transfer[vertex + 1] += first_transfer[vertex]
    for transfer in range(count):
        for end in range(first_end[transfer], first_end[transfer + 1]):
            first_transfer[ends[end]] -= 1
            transfers[first_transfer[ends[end]]] = transfer
    return count


choose, gather, contract = Kernel(_choose), Kernel(_gather), Kernel(_contract)
