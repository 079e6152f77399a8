"""Simulates one training step, event by event. Every candidate plan is judged here."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from autostage.placement.schedules.pass_order import PassOrder
from autostage.placement.simulation import events
from autostage.placement.simulation.edges import Edges, chained

Ports = Mapping[Any, float]
"""The part of each shared port's capacity that some traffic takes while it has the port to itself."""


class ChunkSeconds(NamedTuple):
    """A chunk's times for one micro-batch. Transfers are timed as if nothing else used their links."""

    forward: float
    backward: float
    """B, or I and W together."""
    weight_gradients: float = 0.0
    """The part of `backward` that is W, if the schedule splits it."""
    output_transfer: float = 0.0
    """To the next chunk."""
    gradient_transfer: float = 0.0
    """To the chunk before."""
    output_latency: float = 0.0
    """It delays the arrival, and leaves the link free."""
    gradient_latency: float = 0.0


class EdgeSeconds(NamedTuple):
    """The transfer times of one edge, for chunks that form a graph. The fields are as in `ChunkSeconds`."""

    output_transfer: float
    gradient_transfer: float
    output_latency: float
    gradient_latency: float


class StageSeconds(NamedTuple):
    """The times that a stage spends once in a step, outside its passes."""

    before: float = 0.0
    """Gathering sharded weights."""
    after: float = 0.0
    """The part of the replicas' gradient exchange that cannot start until the stage's passes are over."""
    update: float = 0.0
    """Summing tied gradients and the optimizer's step, which wait for every stage."""
    overlapped: float = 0.0
    """The part of the exchange that starts with the stage's last pass."""


class Contention:
    """Which traffic shares which ports. Traffic on an overloaded port slows down in proportion."""

    def __init__(self, outputs: Sequence[Ports], gradients: Sequence[Ports], exchanges: Sequence[Ports]):
        """Each sequence has an entry for each channel. In a chain the first two have one for each chunk."""
        channels = [*outputs, *gradients, *exchanges]
        users: dict[Hashable, list[tuple[int, float]]] = {}
        for channel, ports in enumerate(channels):
            for port, part in ports.items():
                users.setdefault(port, []).append((channel, part))
        # Ports with the same users act as one, and one that cannot be overloaded does nothing.
        shared = dict.fromkeys(
            tuple(using) for using in users.values() if sum(part for _, part in using) > 1 + 1e-9
        )
        uses = sorted((channel, port, part) for port, using in enumerate(shared) for channel, part in using)
        counts = Counter(channel for channel, _, _ in uses)
        self.first_use = np.cumsum([0, *(counts[channel] for channel in range(len(channels)))])
        self.port = np.array([port for _, port, _ in uses], dtype=np.int64)
        self.part = np.array([part for _, _, part in uses], dtype=float)
        self.channels = len(counts)


def simulate(
    order: PassOrder,
    chunks: Sequence[ChunkSeconds],
    stages: Sequence[StageSeconds],
    contention: Contention | None = None,
) -> float:
    """Returns a chain's step time. Sends do not block, and each direction of a cut carries one at a time."""
    table = np.array(chunks, dtype=float)
    transfers = np.concatenate([table[:-1, 3:], table[1:, 3:]], axis=1).take((0, 5, 2, 7), axis=1)
    contention = contention or Contention([{}] * len(chunks), [{}] * len(chunks), [{}] * len(stages))
    return _step_seconds(order, table, stages, chained(order.stage_of), transfers, contention)


def simulate_graph(
    order: PassOrder,
    chunks: Sequence[ChunkSeconds],
    stages: Sequence[StageSeconds],
    edges: Edges,
    transfers: Sequence[EdgeSeconds],
    contention: Contention,
) -> float:
    """Like `simulate`, for chunks that form a graph."""
    table = np.array(transfers, dtype=float).reshape(-1, 4)
    return _step_seconds(order, np.array(chunks, dtype=float), stages, edges, table, contention)


def _step_seconds(
    order: PassOrder,
    chunks: events.Array,
    stages: Sequence[StageSeconds],
    edges: Edges,
    transfers: events.Array,
    contention: Contention,
) -> float:
    position = order.first_pass[:-1].copy()
    seconds = events.play(
        len(order.passes) * (6 + 5 * contention.channels),
        order.passes,
        order.first_pass,
        position,
        chunks,
        np.array(stages, dtype=float),
        *edges,
        transfers,
        contention.first_use,
        contention.port,
        contention.part,
    )
    for stage in np.flatnonzero(position < order.first_pass[1:]).tolist():
        stuck = order.of_stages[stage][position[stage] - order.first_pass[stage]]
        raise ValueError(f"the order deadlocks: stage {stage} never gets to {stuck}")
    return float(seconds)
