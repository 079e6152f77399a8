"""Local search that moves single vertices, even past several cuts, which moving one cut cannot do."""

import numpy as np

from autostage.placement.search.reordering.dag import ROUNDING, Dag, Indices


def after_moves(dag: Dag, assignment: Indices) -> Indices:
    """Sweeps over the vertices once, and makes each move that lowers the larger load of its two devices."""
    if dag.relays:  # The devices in between would change too.
        return assignment
    device, loads, held = (
        assignment.tolist(),
        dag.loads(assignment).tolist(),
        dag.held_bytes(assignment).tolist(),
    )
    ends_on, ends, cost = dag.ends_on(assignment), dag.transfer_ends.tolist(), dag.transfer_seconds.tolist()
    room = dag.room_bytes.tolist()

    def score(at: int, load: float, size_bytes: float) -> float:
        return load + dag.overflow_seconds * size_bytes / room[at] if size_bytes > room[at] else load

    def changed(vertex: int, at: int, sign: int) -> tuple[float, float]:
        load = loads[at] + sign * dag.seconds[vertex, at]
        for transfer in dag.transfers_of[vertex]:
            now = int(ends_on[transfer, at])
            load += cost[transfer] * ((0 < now + sign < ends[transfer]) - (0 < now < ends[transfer]))
        return load, held[at] + sign * dag.size_bytes[vertex]

    for vertex in _movable(dag, assignment):
        first = max((device[source] for source in dag.predecessors[vertex]), default=0)
        last = min((device[reader] for reader in dag.successors[vertex]), default=dag.devices - 1)
        home = device[vertex]
        idlest = min(range(first, last + 1), key=lambda at: score(at, loads[at], held[at]))
        left = changed(vertex, home, -1)
        for away in sorted({first, last, idlest, max(first, home - 1), min(last, home + 1)} - {home}):
            joined = changed(vertex, away, 1)
            before = max(score(at, loads[at], held[at]) for at in (home, away))
            if max(score(home, *left), score(away, *joined)) < before * (1 - ROUNDING):
                (loads[home], held[home]), (loads[away], held[away]) = left, joined
                ends_on[dag.transfers_of[vertex], home] -= 1
                ends_on[dag.transfers_of[vertex], away] += 1
                device[vertex] = away
                break
    return np.array(device, dtype=np.intp)


def _movable(dag: Dag, assignment: Indices) -> list[int]:
    earlier, later = dag.edges.T
    first, last = np.zeros_like(assignment), np.full_like(assignment, dag.devices - 1)
    np.maximum.at(first, later, assignment[earlier])
    np.minimum.at(last, earlier, assignment[later])
    return np.flatnonzero(first < last).tolist()
