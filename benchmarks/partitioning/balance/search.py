"""Evens out the devices' loads by multilevel local search on a shrinking pool of assignments.

A *cycle* coarsens the graph, and then improves an assignment on each level from the coarsest to the finest.
No one temperature, sharpness or coarsening suits all graphs, so each cycle draws its own.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from autostage.placement.search.reordering import coarsen
from autostage.placement.search.reordering import partition as contiguous
from autostage.placement.search.reordering.dag import ROUNDING, Dag, Indices
from benchmarks.partitioning.balance.assignment import LevelAssignment, LoadPenalty
from benchmarks.partitioning.balance.levels import Coarsener, CoarseningSettings, finest, lifted

STEPS_PER_SECOND = 50_000_000
"""Roughly, on one core."""

_RESTARTING_SHARE = 0.3
_CYCLES_PER_MEMBER = 20
_LARGEST_POOL = 48
_IDLE_CYCLES_PER_VERTEX = 20
_FEWEST_SWEEPS, _MOST_SWEEPS = 4, 500
_MOST_PER_DEVICE = 16
"""Vertices on the coarsest level."""


class _Found(NamedTuple):
    excess_bytes: float
    top_seconds: float
    assignment: Indices


_rank = attrgetter("excess_bytes", "top_seconds")


def balanced(
    dag: Dag, starts: Sequence[Indices], effort: int, deadline: float = math.inf, restarts: bool = True
) -> Indices:
    """Each vertex's device. No worse by `dag.score` than any start; overfull only if all found were.

    `effort` is in counted steps, so the result is the same on any machine, unless `deadline`, a
    `time.monotonic` value, comes first. Without `restarts`, the starts are only refined and recombined.
    The search takes no notice of `dag.edges` and `dag.relays`.
    """
    if dag.devices == 1:
        return np.zeros(dag.vertices, np.intp)
    search = _Search(dag, int(effort), deadline)
    if not len(starts):
        return search.run([search.first_start()], restarts)
    given = sorted((np.array(start, dtype=np.intp) for start in starts), key=dag.score)
    return min(given[0], search.run(given, restarts), key=dag.score)


def lower_bound(dag: Dag) -> float:
    """No assignment that fits has a lower top load. Infinite if it is plain that none fits."""
    if dag.size_bytes.sum() > dag.room_bytes.sum() or dag.size_bytes.max() > dag.room_bytes.max():
        return math.inf
    free = replace(dag, edges=dag.edges[:0], memory_bytes=np.full(dag.devices, math.inf), relays=False)
    return max(contiguous.lower_bound(dag), contiguous.lower_bound(free.contracted(coarsen.dominated(free))))


def compile_kernels() -> None:
    """For a caller that times the search."""
    chain: dict[tuple[int, ...], float] = {(vertex, vertex + 1): 1.0 for vertex in range(99)}
    balanced(Dag(np.ones((100, 2)), np.zeros(100), np.ones(2), np.zeros((0, 2), np.intp), chain), [], 50_000)


class _Search:
    def __init__(self, dag: Dag, effort: int, deadline: float) -> None:
        self._dag, self._effort, self._deadline = dag, max(effort, 1), deadline
        self._random = np.random.default_rng(0)
        self._level, self._coarsener = finest(dag), Coarsener(dag, self._random)
        self._room_bytes = np.array(dag.room_bytes, dtype=float)
        self._steps = 0
        # More effort buys longer cycles and more of them, in equal measure.
        self._offers_per_level = 1.5 * math.sqrt(self._effort)

    def first_start(self) -> Indices:
        """The better of two plain assignments or, since the numbering may mean nothing, one made afresh."""
        dag = self._dag
        in_turn = np.arange(dag.vertices) * dag.devices // dag.vertices
        plain = min(in_turn, np.full(dag.vertices, dag.seconds.sum(axis=0).argmin()), key=dag.score)
        split = LevelAssignment(self._level, plain, self._room_bytes)
        fresh = self._restart(_Found(split.excess_bytes, split.top_seconds, plain))
        return min(plain, fresh.assignment, key=dag.score)

    def run(self, starts: list[Indices], restarts: bool) -> Indices:
        """The best start comes first."""
        pool: list[_Found] = []
        for start in starts:
            if not pool or (self._spent < 0.5 and not self._is_late()):
                pool.append(self._finished(LevelAssignment(self._level, start.copy(), self._room_bytes)))
        pool.sort(key=_rank)
        perfect = (0, contiguous.lower_bound(self._dag) * (1 + ROUNDING))
        cycles, idle, patience = 0, 0, _IDLE_CYCLES_PER_VERTEX * self._dag.vertices
        while self._spent < 1 and idle < patience and _rank(pool[0]) > perfect and not self._is_late():
            record = _rank(pool[0])
            if restarts and self._spent < _RESTARTING_SHARE and cycles % 4:
                pool.append(self._restart(pool[0]))
            else:
                self._improve_one(pool)
            pool.sort(key=_rank)
            cycles, idle = cycles + 1, 0 if _rank(pool[0]) < record else idle + 1
            cycles_left = cycles * max(1 - self._spent, 0) / self._spent
            del pool[min(1 + int(cycles_left / _CYCLES_PER_MEMBER), _LARGEST_POOL) :]
        return pool[0].assignment

    @property
    def _spent(self) -> float:
        return (self._steps + self._coarsener.steps) / self._effort

    def _is_late(self) -> bool:
        return time.monotonic() >= self._deadline

    def _between(self, low: float, high: float) -> float:
        return float(low * (high / low) ** self._random.random())

    def _seed(self) -> int:
        return int(self._random.random() * 2**31)

    def _restart(self, best: _Found) -> _Found:
        """Coarsening across the cuts of `best` scrambles it, unless there is too little to coarsen."""
        vertices, devices = self._dag.vertices, self._dag.devices
        start = best
        if vertices <= _MOST_PER_DEVICE * devices:
            scattered = self._random.integers(devices, size=vertices)
            start = best._replace(assignment=scattered)
        child = self._cycle(start, np.zeros(vertices, np.intp), temperature=self._between(0.003, 0.06))
        return best if child is start else child

    def _improve_one(self, pool: list[_Found]) -> None:
        """Half of the time the coarse levels keep another member's cuts too, so it can adopt them."""
        index, mate = self._random.integers(len(pool), size=2).tolist()
        side = pool[index].assignment
        if self._random.random() < 0.5:
            side = side * self._dag.devices + pool[mate].assignment
        child = self._cycle(pool[index], side, temperature=self._between(0.0005, 0.03))
        pool[index] = min(child, pool[index], key=_rank)

    def _cycle(self, parent: _Found, side: Indices, temperature: float) -> _Found:
        between = self._between
        settings = CoarseningSettings(
            vertices=int(between(1.5, _MOST_PER_DEVICE) * self._dag.devices),
            heaviest=between(1.5, 10),
            padding=between(0.02, 5),
            noise=between(0.2, 4),
        )
        levels, groups = self._coarsener.hierarchy(self._level, side, settings)
        assignment = parent.assignment.copy()
        for level, group in zip(levels[1:], groups, strict=True):
            assignment = lifted(assignment, group, level.vertices)
        # What fits may be far slower than an overfull parent.
        top = parent.top_seconds * (between(1, 30) if parent.excess_bytes else 1)
        penalty = LoadPenalty(top, sharpness=between(12, 160), overflow_weight=between(0.5, 12))
        for level, group in zip(levels[:0:-1], groups[::-1], strict=True):
            if self._is_late():
                return parent
            split = self._annealed(
                LevelAssignment(level, assignment, self._room_bytes), penalty, temperature, temperature / 2
            )
            while split.top_seconds < 0.9 * penalty.top_seconds and not (
                split.excess_bytes and parent.excess_bytes
            ):
                # Far below its top, the penalty is too flat to guide the search.
                penalty = penalty._replace(top_seconds=split.top_seconds)
                self._annealed(split, penalty, temperature, temperature / 2)
            split.fm_passes(penalty, int(4 * self._offers_per_level), self._seed())
            self._steps += split.steps
            assignment, temperature = split.assignment[group], temperature / 2
            penalty = LoadPenalty(penalty.top_seconds, penalty.sharpness * 1.2, penalty.overflow_weight * 1.5)
        split = LevelAssignment(self._level, assignment, self._room_bytes)
        return self._finished(self._annealed(split, penalty, temperature, temperature / 10))

    def _annealed(
        self, split: LevelAssignment, penalty: LoadPenalty, first_temperature: float, last_temperature: float
    ) -> LevelAssignment:
        sweeps = min(max(int(self._offers_per_level / len(split.assignment)), _FEWEST_SWEEPS), _MOST_SWEEPS)
        split.anneal(penalty, np.linspace(first_temperature, last_temperature, sweeps), self._seed())
        return split

    def _finished(self, split: LevelAssignment) -> _Found:
        """In the end only the top load counts, and before that, that all fits."""
        max_steps = min(self._effort // 32, STEPS_PER_SECOND // 8)
        split.fm_passes(
            LoadPenalty(split.top_seconds, sharpness=100, overflow_weight=30), max_steps, self._seed()
        )
        if split.excess_bytes:
            split.fm_passes(
                LoadPenalty(self._dag.overflow_seconds, sharpness=8, overflow_weight=30),
                max_steps,
                self._seed(),
            )
        split.fm_passes(
            LoadPenalty(split.top_seconds, sharpness=1000, overflow_weight=1e4), max_steps, self._seed()
        )
        self._steps += split.steps
        return _Found(split.excess_bytes, split.top_seconds, split.assignment)
