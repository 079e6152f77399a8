"""The best contiguous split: exact where the graph has few enough cuts, and else by local search."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from autostage.placement.search.reordering import coarsen, orders
from autostage.placement.search.reordering.dag import ROUNDING, Dag, Indices
from autostage.placement.search.reordering.ideals import Ideals, OutOfSteps, StepCounter, progress, speeds
from autostage.placement.search.reordering.moves import after_moves

_FEW_IDEALS = 500
_FEW_LOOSE = 4
_FIRST_WINDOW = 16
_ORDERS_PER_START = 4
_PATIENCE = 12
_AGREEING_STARTS = 3


@dataclass(frozen=True)
class PartitionLimits:
    """Limits on counted work, so that the result does not depend on the machine."""

    steps: int = 200_000_000
    """Steps of the kernels."""
    visits: int = 120_000
    """Visits of the interpreter to a vertex or an edge. Each round of the local search visits all."""
    ideals: int = 150_000
    """A graph with more is not solved exactly."""
    vertices: int = 3_000
    """A graph with more has its light vertices joined first."""
    compiles: bool = True
    """Whether the work may set off the kernels' compilation."""


@dataclass(frozen=True)
class DagPartition:
    """The best assignment of a `Dag`'s vertices that was found, with its highest load and a lower bound."""

    assignment: Indices | None
    """Each vertex's device. None if no split was found that fits in memory."""
    load_seconds: float
    lower_bound_seconds: float
    """Equals the load if that is proven best, and is infinite if nothing can fit."""


def best_split(dag: Dag, limits: PartitionLimits | None = None, deadline: float = math.inf) -> DagPartition:
    """Returns the best split found. The search ends early at `deadline`, a `time.monotonic` value."""
    limits = limits or PartitionLimits()
    group = coarsen.cycles(dag)
    acyclic = dag.contracted(group)
    room = dag.room_bytes
    if dag.size_bytes.sum() > room.sum() or acyclic.size_bytes.max() > room.max():
        return DagPartition(None, math.inf, math.inf)
    roomy = replace(acyclic, memory_bytes=room * np.inf)
    if acyclic.memory_binds and coarsen.dominated(roomy).max() < 0.8 * coarsen.dominated(acyclic).max():
        # Without memory limits the graph coarsens much further, and its best split often fits anyway.
        half = replace(limits, steps=limits.steps // 2, visits=limits.visits // 2)
        assignment, bound = _solve(roomy, half, deadline)
        if (acyclic.held_bytes(assignment) > room).any():
            assignment, bound = _solve(acyclic, half, deadline, bound)
    else:
        assignment, bound = _solve(acyclic, limits, deadline)
    if (acyclic.held_bytes(assignment) > room).any():
        return DagPartition(None, math.inf, bound)
    load = float(acyclic.loads(assignment).max())
    return DagPartition(assignment[group], load, load if bound >= load * (1 - 4 * ROUNDING) else bound)


def lower_bound(dag: Dag) -> float:
    """The slowest vertex, or the work spread evenly."""
    return float(max(dag.seconds.min(axis=1).max(), progress(dag).sum() / speeds(dag).sum()))


def thinned(dag: Dag, vertices: int) -> tuple[Dag, Indices]:
    """Returns the graph coarsened to at most `vertices`, and the vertex that each old one became."""
    group, turn = np.arange(dag.vertices), 0
    while dag.vertices > vertices:
        joined = coarsen.light(
            dag, 2 ** (turn // 2) / vertices, backward=turn % 2 == 1, unconnected=turn >= 6
        )
        dag, group, turn = dag.contracted(joined), joined[group], turn + 1
    return dag, group


def _solve(dag: Dag, limits: PartitionLimits, deadline: float, bound: float = 0.0) -> tuple[Indices, float]:
    group = coarsen.dominated(dag)
    safe = dag.contracted(group)
    bound = max(bound, lower_bound(dag), lower_bound(safe))
    if _FEW_LOOSE < len(safe.loose) < safe.vertices <= limits.vertices:
        # Each vertex without edges doubles the number of cuts, so the bound is proven without them.
        inputs = replace(limits, steps=limits.steps // 8, visits=0)
        bound = max(bound, _solve(safe.without_loose(), inputs, deadline)[1])
        if math.isinf(bound):
            return np.zeros_like(group), bound
    thin, joined = thinned(safe, limits.vertices)
    search = _PartitionSearch(thin, limits, deadline, bound)
    search.run()
    if thin is safe:
        return search.best[group], math.inf if search.bound >= safe.overflow_seconds else search.bound
    return after_moves(safe, search.best[joined])[group], bound


class _PartitionSearch:
    """The state of one search: its best assignment, its lower bound and the work that it may still do."""

    def __init__(self, dag: Dag, limits: PartitionLimits, deadline: float, bound: float) -> None:
        self._dag, self._limits, self._deadline, self.bound = dag, limits, deadline, bound
        self._counter = StepCounter(urgency=float(limits.compiles))
        self._ideals = Ideals(dag, max(limits.ideals, 64 * _FIRST_WINDOW * dag.devices), self._counter)
        self._orders = orders.varied(dag)
        self._rounds = max(limits.visits // (dag.vertices + len(dag.edges) + 8 * dag.devices), 2)
        self._round_steps = limits.steps // min(self._rounds, 16)
        self._stride = 1
        self._own_order = next(self._orders)
        self.best = self._even_split(self._own_order)
        self._score = dag.score(self.best)

    def run(self) -> None:
        start = self._cut(self._own_order)
        if self._solve_exactly(_FEW_IDEALS):
            return
        self._improve(min(start, self._fresh_start(), key=self._dag.score))
        if self._limits.ideals > _FEW_IDEALS and self._solve_exactly(self._limits.ideals):
            return
        agreeing = 0
        while agreeing < _AGREEING_STARTS and self._goes_on():
            record = self._score
            reached = self._improve(self._fresh_start())
            agreeing = 0 if self._score < record else agreeing + math.isclose(reached, record)

    def _goes_on(self) -> bool:
        return self._rounds > 0 and self._worth_trying()

    def _worth_trying(self) -> bool:
        open_gap = self._score > self.bound * (1 + ROUNDING)
        return open_gap and self._counter.steps < self._limits.steps and time.monotonic() < self._deadline

    def _keep_if_best(self, assignment: Indices) -> float:
        score = self._dag.score(assignment)
        if score < self._score * (1 - ROUNDING):
            self.best, self._score = assignment, score
        return score

    def _even_split(self, order: Indices) -> Indices:
        """Equal work or, if that does not fit, equally full devices."""
        dag, splits = self._dag, []
        room = np.minimum(dag.room_bytes, dag.size_bytes.sum() + 1)
        for amounts, shares in ((progress(dag), speeds(dag)), (dag.size_bytes, room)):
            middles = np.cumsum(amounts[order]) - amounts[order] / 2
            borders = np.cumsum(shares)[:-1] / shares.sum() * amounts.sum()
            splits.append(np.searchsorted(borders, np.maximum.accumulate(middles))[np.argsort(order)])
        return min(splits, key=dag.score)

    def _thresholds(self, score: float) -> list[float]:
        """Returns rising bounds to try. A tight one rules out most cuts, so failing at it costs little."""
        ladder = [self.bound * (1 + gap) for gap in (0.01, 0.04, 0.16, 0.64, 3)]
        return sorted(
            {score, *(step for step in (*ladder, self._dag.overflow_seconds) if self.bound < step < score)}
        )

    def _cut(self, order: Indices) -> Indices:
        """The best split of one order."""
        self._rounds -= 1
        split = self._even_split(order)
        score = self._keep_if_best(split)
        while self._worth_trying():
            self._ideals.take_prefixes(order, self._stride)
            try:
                for threshold in self._thresholds(score):
                    if (found := self._ideals.best_split(threshold, self._round_steps)) is not None:
                        self._keep_if_best(found)
                        return found
                break
            except OutOfSteps:
                self._stride = min(2 * self._stride, self._dag.vertices)
        return split

    def _fresh_start(self) -> Indices:
        starts = [self._cut(next(self._orders)) for _ in range(_ORDERS_PER_START) if self._rounds > 4]
        return min(starts, key=self._dag.score, default=self.best)

    def _solve_exactly(self, ideals: int) -> bool:
        ideals = min(ideals, self._limits.ideals)
        if ideals <= self._dag.vertices or not self._worth_trying():
            return False
        if not self._ideals.take_all(self._own_order, ideals):
            return False
        stop = self._counter.steps + (self._limits.steps - self._counter.steps) * 3 // 4
        with suppress(OutOfSteps):
            for threshold in self._thresholds(self._score):
                if time.monotonic() >= self._deadline:
                    return False
                found = self._ideals.best_split(threshold, stop - self._counter.steps)
                self.bound = threshold if found is None else self._keep_if_best(found)
                if found is not None:
                    break
            return True
        return False

    def _improve(self, split: Indices) -> float:
        """Each round lays the split out in another order, and chooses all cuts anew from near the old ones.

        Every other round evens the loads out below the top one, which makes room for a later round.
        """
        dag, window, idle, squares = self._dag, _FIRST_WINDOW, 0, False
        widest, score = self._ideals.capacity // dag.devices, dag.score(split)
        while idle < _PATIENCE and self._goes_on():
            self._rounds -= 1
            order = next(self._orders)
            order = order[np.argsort(split[order], kind="stable")]
            began = self._counter.steps
            self._ideals.take_prefixes(order, self._stride)
            for position in np.unique(np.searchsorted(split[order], np.arange(1, dag.devices))).tolist():
                self._ideals.add_window(order, position, window)
            try:
                found = self._ideals.best_split(score * (1 + ROUNDING), self._round_steps, squares)
            except OutOfSteps:
                found, self._stride = (
                    None,
                    min(self._stride * (2 if window <= _FIRST_WINDOW else 1), dag.vertices),
                )
                window = widest = max(window // 2, 2)
            split = after_moves(dag, split if found is None else found)
            previous, score = score, self._keep_if_best(split)
            idle, squares = 0 if score < previous * (1 - 1e-6) else idle + 1, not squares
            if idle and 6 * (self._counter.steps - began) < self._round_steps:
                window = min(2 * window, widest)
        return score
