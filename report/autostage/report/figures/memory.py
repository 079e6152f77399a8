"""Each device's peak memory, predicted against measured."""

from itertools import groupby
from typing import NamedTuple

from autostage.report.inputs import ReportInputs

_MOST_SINGLE_DEVICES, _MOST_ROWS = 16, 32


class MemoryRow(NamedTuple):
    """One row of the table: a device, or consecutive devices of one stage."""

    stage: int
    ranks: list[int]
    nodes: list[str]
    predicted_bytes: int | None
    """None for a replica with smaller micro-batches, since only the largest have a prediction."""
    measured_bytes: list[int]
    capacity_bytes: int | None


class MemoryFigure(NamedTuple):
    """The page's section on memory."""

    rows: list[MemoryRow]
    most_bytes: int


def memory_figure(inputs: ReportInputs) -> MemoryFigure:
    plan = inputs.plan
    measured = inputs.measurements.memory_bytes if inputs.measurements else []
    node_of = {rank: pod.node for pod in plan.pods for rank in pod.ranks}
    capacities = {node.name: node.device_memory_bytes for node in plan.nodes}
    by_node = len({(plan.dims.position(rank).stage, node) for rank, node in node_of.items()}) <= _MOST_ROWS

    def figures(rank: int) -> tuple[int, int | None, int | None]:
        position = plan.dims.position(rank)
        stage, replica = position.stage, position.replica
        fullest = not plan.replica_sizes or plan.replica_sizes[replica] == max(plan.replica_sizes)
        return stage, plan.stages[stage].peak_memory_bytes if fullest else None, capacities.get(node_of[rank])

    def row_of(rank: int) -> tuple[object, ...]:
        if measured and plan.devices <= _MOST_SINGLE_DEVICES:
            return (rank,)
        return figures(rank), node_of[rank] if measured and by_node else None

    rows = []
    for _, group in groupby(range(plan.devices), row_of):
        ranks = list(group)
        stage, predicted, capacity = figures(ranks[0])
        nodes = list(dict.fromkeys(node_of[rank] for rank in ranks))
        rows.append(
            MemoryRow(stage, ranks, nodes, predicted, [measured[r] for r in ranks if measured], capacity)
        )
    sizes = [
        size or 0 for row in rows for size in (row.predicted_bytes, row.capacity_bytes, *row.measured_bytes)
    ]
    return MemoryFigure(rows, max(1, *sizes))
