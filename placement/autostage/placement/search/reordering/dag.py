"""The partitioning problem: the least highest load, with no edge that leads to an earlier device."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

ROUNDING = 1e-11
"""Relative. Sums of the same numbers in another order differ by less."""


@dataclass(frozen=True, eq=False)
class Dag:
    """A graph whose vertices have times and sizes, with the devices that it is to be divided between."""

    seconds: Floats
    """A row for each vertex, and a column for each device in pipeline order."""
    size_bytes: Floats
    memory_bytes: Floats
    """For each device; may be infinite."""
    edges: Indices
    """Rows of (earlier, later). Vertices on a cycle end up on one device."""
    transfers: dict[tuple[int, ...], float]
    """The seconds that a value costs each device that holds some, but not all, of the vertices that make
    or read it. See `sum_transfers`."""
    relays: bool = False
    """Values pass through the devices on their way, so each device pays for all that cross its two cuts."""

    @property
    def vertices(self) -> int:
        return self.seconds.shape[0]

    @property
    def devices(self) -> int:
        return self.seconds.shape[1]

    @cached_property
    def predecessors(self) -> list[list[int]]:
        return _lists(self.edges[:, ::-1].tolist(), self.vertices)

    @cached_property
    def successors(self) -> list[list[int]]:
        return _lists(self.edges.tolist(), self.vertices)

    @cached_property
    def transfer_seconds(self) -> Floats:
        return np.array(list(self.transfers.values()), dtype=float)

    @cached_property
    def transfer_ends(self) -> Indices:
        """How many vertices each transfer joins."""
        return np.array([len(ends) for ends in self.transfers], dtype=np.intp)

    @cached_property
    def ends(self) -> Indices:
        """Rows of (vertex, transfer), by rising transfer."""
        vertices = np.fromiter(chain.from_iterable(self.transfers), dtype=np.intp)
        return np.stack([vertices, np.repeat(np.arange(len(self.transfers)), self.transfer_ends)], axis=1)

    @cached_property
    def transfers_of(self) -> list[list[int]]:
        return _lists(self.ends.tolist(), self.vertices)

    @cached_property
    def overflow_seconds(self) -> float:
        """More than any load. Charging it for a full device lets one search find room, and then speed."""
        return 4 * float(self.seconds.max(axis=1).sum() + self.transfer_seconds.sum()) or 1.0

    @cached_property
    def room_bytes(self) -> Floats:
        return np.maximum(self.memory_bytes * (1 + ROUNDING), ROUNDING)

    @property
    def memory_binds(self) -> bool:
        return bool(self.size_bytes.sum() > self.room_bytes.min())

    @cached_property
    def loose(self) -> list[int]:
        """The vertices without edges, which may be on any device."""
        return np.setdiff1d(np.arange(self.vertices), self.edges).tolist()

    def ends_on(self, assignment: Indices) -> Indices:
        """For each transfer and device, how many of its vertices are there."""
        cells = self.ends[:, 1] * self.devices + assignment[self.ends[:, 0]]
        return np.bincount(cells, minlength=len(self.transfers) * self.devices).reshape(-1, self.devices)

    def loads(self, assignment: Indices) -> Floats:
        work = np.bincount(assignment, self.seconds[np.arange(self.vertices), assignment], self.devices)
        held = self.ends_on(assignment)
        if self.relays:
            before = held.cumsum(axis=1)
            leaving = self.transfer_seconds @ ((before > 0) & (before < self.transfer_ends[:, None]))
            return work + leaving + np.roll(leaving, 1)
        return work + self.transfer_seconds @ ((held > 0) & (held < self.transfer_ends[:, None]))

    def held_bytes(self, assignment: Indices) -> Floats:
        return np.bincount(assignment, self.size_bytes, self.devices).astype(float)

    def score(self, assignment: Indices) -> float:
        """Returns the highest load if everything fits in memory, and else at least `overflow_seconds`."""
        fullness = self.held_bytes(assignment) / self.room_bytes
        return float((self.loads(assignment) + self.overflow_seconds * fullness * (fullness > 1)).max())

    def between(self, first: int, last: int) -> "Dag":
        """Adds edges to an acyclic graph, so that no vertex comes before `first` or after `last`."""
        added = [(first, v) for v, sources in enumerate(self.predecessors) if not sources]
        added += [(v, last) for v, readers in enumerate(self.successors) if not readers]
        return replace(self, edges=np.concatenate([self.edges, added]))

    def without_loose(self) -> "Dag":
        """Returns the graph without the vertices that have no edges. Its best split is a lower bound."""
        kept = np.unique(self.edges)
        label = {vertex: index for index, vertex in enumerate(kept.tolist())}
        values = (([label[v] for v in ends if v in label], s) for ends, s in self.transfers.items())
        return Dag(
            self.seconds[kept],
            self.size_bytes[kept],
            self.memory_bytes,
            np.searchsorted(kept, self.edges),
            sum_transfers(values),
            self.relays,
        )

    def contracted(self, group: Indices) -> "Dag":
        """Returns the graph with one vertex for each group. Groups are numbered from 0 without gaps."""
        count, label = int(group.max()) + 1, group.tolist()
        seconds = np.zeros((count, self.devices))
        np.add.at(seconds, group, self.seconds)
        earlier, later = group[self.edges].T
        pairs = np.unique((earlier * count + later)[earlier != later])
        return replace(
            self,
            seconds=seconds,
            size_bytes=np.bincount(group, self.size_bytes, count).astype(float),
            edges=np.stack(np.divmod(pairs, count), axis=1),
            transfers=sum_transfers(([label[v] for v in ends], s) for ends, s in self.transfers.items()),
        )


def sum_transfers(values: Iterable[tuple[Iterable[int], float]]) -> dict[tuple[int, ...], float]:
    """Builds `Dag.transfers` from each value's maker and readers, and its seconds.

    A sender pays once however many devices read the value, and each of those pays once however many of its
    vertices do. So it makes no difference which vertex is the maker.
    """
    total: dict[tuple[int, ...], float] = defaultdict(float)
    for vertices, seconds in values:
        if seconds and len(distinct := set(vertices)) > 1:
            total[tuple(sorted(distinct))] += seconds
    return dict(total)


def _lists(pairs: list[list[int]], count: int) -> list[list[int]]:
    lists: list[list[int]] = [[] for _ in range(count)]
    for owner, item in pairs:
        lists[owner].append(item)
    return lists
