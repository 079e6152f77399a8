"""A graph as flat arrays, and coarser forms of it in which heavy transfers are hidden inside vertices."""

import math
from typing import NamedTuple

import numpy as np

from autostage.placement.search.reordering.dag import Dag, Floats, Indices
from benchmarks.partitioning.balance import coarsening_kernels

_SHRINK = 0.6
_STALLED = 0.95
_CALL_STEPS = 5_000
"""What the interpreter spends on a level."""


class GraphLevel(NamedTuple):
    """The graph at one level of coarsening."""

    seconds: Floats
    size_bytes: Floats
    first_transfer: Indices
    transfers: Indices
    """Those of vertex v are `transfers[first_transfer[v]:first_transfer[v + 1]]`."""
    first_end: Indices
    ends: Indices
    """Likewise, the vertices of each transfer."""
    transfer_seconds: Floats

    @property
    def vertices(self) -> int:
        return len(self.seconds)


class CoarseningSettings(NamedTuple):
    """How to coarsen. Weights are in units of the mean weight on the coarsest level."""

    vertices: int
    """On the coarsest level."""
    heaviest: float
    padding: float
    """Light pairs are joined first. Adding this to their weight leaves more say to their transfers."""
    noise: float


def finest(dag: Dag) -> GraphLevel:
    vertex, transfer = dag.ends.T
    order = np.argsort(vertex, kind="stable")
    return GraphLevel(
        np.array(dag.seconds, dtype=float, order="C"),
        np.array(dag.size_bytes, dtype=float),
        np.searchsorted(vertex[order], np.arange(dag.vertices + 1)),
        transfer[order],
        np.searchsorted(transfer, np.arange(len(dag.transfers) + 1)),
        vertex.copy(),
        dag.transfer_seconds,
    )


class Coarsener:
    """Builds ever coarser levels of one graph."""

    def __init__(self, dag: Dag, random: np.random.Generator) -> None:
        self._random = random
        self._keys = random.integers(1, 2**62, dag.vertices, dtype=np.intp)
        work = dag.seconds.min(axis=1)
        weight = work / (work.sum() or 1)
        if dag.memory_binds:
            weight = np.maximum(weight, dag.size_bytes / min(dag.room_bytes.sum(), 1e300))
        self._weight = weight + 0.02 / dag.vertices
        self.steps = 0

    def hierarchy(
        self, level: GraphLevel, side: Indices, settings: CoarseningSettings
    ) -> tuple[list[GraphLevel], list[Indices]]:
        """`level` and ever coarser ones, and for all but the last what each vertex became in the next.

        Only vertices with the same `side` are joined.
        """
        levels, groups, weight = [level], [], self._weight
        while levels[-1].vertices > settings.vertices:
            group, count = self._groups(levels[-1], side, weight, settings)
            if count > _STALLED * len(group):
                break
            levels.append(self._contracted(levels[-1], group, count))
            groups.append(group)
            weight, side = np.bincount(group, weight).astype(float), lifted(side, group, count)
        return levels, groups

    def _groups(
        self, level: GraphLevel, side: Indices, weight: Floats, settings: CoarseningSettings
    ) -> tuple[Indices, int]:
        count = level.vertices
        partner, rating, group = np.empty(count, np.intp), np.empty(count), np.zeros(count, np.intp)
        noise = 1 + settings.noise * self._random.random(count)
        cap, padding = settings.heaviest / settings.vertices, settings.padding / settings.vertices
        choices = (partner, rating, np.zeros(count), np.empty(count, np.intp))
        steps = coarsening_kernels.choose(math.inf, tuple(level), side, weight, noise, cap, padding, choices)
        self.steps += _CALL_STEPS + 12 * count + steps // 2
        order, leader = np.argsort(-rating, kind="stable"), np.arange(count)
        fewest = max(settings.vertices, int(_SHRINK * count))
        return group, coarsening_kernels.gather(
            math.inf, order, partner, weight.copy(), cap, fewest, leader, group
        )

    def _contracted(self, fine: GraphLevel, group: Indices, count: int) -> GraphLevel:
        transfers, ends, devices = len(fine.transfer_seconds), fine.first_end[-1], fine.seconds.shape[1]
        coarse = (
            np.zeros((count, devices)),
            np.zeros(count),
            np.zeros(count + 1, np.intp),
            np.zeros(ends, np.intp),
            np.zeros(transfers + 1, np.intp),
            np.zeros(ends, np.intp),
            np.zeros(transfers),
        )
        table = np.zeros((2 << transfers.bit_length(), 2), np.intp)
        kept = coarsening_kernels.contract(
            math.inf, tuple(fine), group, coarse, self._keys, np.zeros(count, np.intp), table
        )
        self.steps += int(ends) + fine.seconds.size // 8
        return GraphLevel(*coarse[:4], coarse[4][: kept + 1], coarse[5], coarse[6][:kept])


def lifted(values: Indices, group: Indices, count: int) -> Indices:
    """For each group, the value of its last member."""
    coarse = np.empty(count, np.intp)
    coarse[group] = values
    return coarse
