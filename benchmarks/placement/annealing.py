"""Simulated annealing over placements, judged by the product's list scheduler."""

import math
import time
from typing import NamedTuple

import numpy as np

from autostage.placement.branched import list_schedule
from autostage.placement.branched.chunking import (
    BACKWARD,
    FORWARD,
    UPDATE,
    Array,
    Chunks,
    Tables,
    cost,
    divide,
)
from autostage.placement.branched.groups import Indices
from autostage.placement.branched.list_schedule import Rule, faults, play
from autostage.placement.branched.task import NO_PASSES, Task
from autostage.placement.compiled import Kernel
from benchmarks.placement import moves
from benchmarks.placement.moves import Line, change, find_runs, rebalance, sum_loads

_TURN_SECONDS = 0.005
"""Between two looks at the clock. A call into compiled code takes a twentieth of it."""


class Tuning(NamedTuple):
    hot: float = 0.01
    cold: float = 0.0005
    """Temperatures, as parts of the step."""
    odds: tuple[float, ...] = (6, 2, 2, 2, 1, 1, 0.5, 1, 2, 0.5)
    """Of each kind of move."""
    rebalancing: float = 0.15
    """How often a move that upsets the loads is followed by stretching the runs to restore them."""
    chunk_price: float = 0.0
    """A part of the step. Needless chunks slow the scheduler down, and with it the search."""
    walkers: int = 1
    """They share the time, and the worse half stops at each of a few even intervals."""


def floor_seconds(tables: Tables, chunks: Chunks, count: int, firsts: Array) -> float:
    """No more than `play` gives, and much cheaper: no device works before its first pass is ready."""
    held, seconds, ends = chunks.devices, chunks.seconds, chunks.ends
    for chunk in range(count):
        ready = 0.0
        for edge in range(chunks.first_edge[chunk], chunks.first_edge[chunk + 1]):
            source = ends[edge, 0]
            ready = max(ready, firsts[source, 0] + seconds[source, 0] + chunks.transfer[edge, 0])
        firsts[chunk, 0], firsts[chunk, 1] = ready, ready + seconds[chunk, 0]
    for edge in range(chunks.first_edge[count] - 1, -1, -1):
        source, reader = ends[edge, 0], ends[edge, 1]
        back = firsts[reader, 1] + seconds[reader, 1] + chunks.transfer[edge, 1]
        firsts[source, 1] = max(firsts[source, 1], back)
    floor = update = 0.0
    for device in range(len(held)):
        forward = backward = np.inf
        for chunk in range(count):
            if chunks.device[chunk] == device:
                forward, backward = min(forward, firsts[chunk, 0]), min(backward, firsts[chunk, 1])
        if forward < np.inf:
            backwards = tables.microbatches * held[device, BACKWARD]
            forwards = tables.microbatches * held[device, FORWARD]
            floor = max(floor, max(forward + forwards, backward) + backwards)
            update = max(update, held[device, UPDATE])
    return floor + update


def _advance(
    tables: Tables,
    chunks: Chunks,
    rule: Rule,
    passes: Array,
    line: Line,
    placements: Array,
    scores: Array,
    odds: Array,
    settings: tuple[float, float, float],
    proposals: int,
    rng: np.random.Generator,
) -> None:
    temperature, rebalancing, chunk_price = settings
    now, best, groups, devices = placements[0], placements[1], placements.shape[1], len(line.loads)
    trial, firsts = now.copy(), np.zeros((groups, 2))
    starts, trial_starts = np.zeros(groups + 1, np.int64), np.zeros(groups + 1, np.int64)
    loads, trial_loads = np.zeros(devices), np.zeros(devices)
    runs = find_runs(now, starts)
    sum_loads(line, now, starts, runs, loads)
    for _ in range(proposals):
        for group in range(groups):
            trial[group] = now[group]
        move = np.searchsorted(odds, rng.random() * odds[-1])
        change(line, now, starts, runs, move, trial, rng)
        trial_runs = find_runs(trial, trial_starts)
        sum_loads(line, trial, trial_starts, trial_runs, trial_loads)
        if move > moves.SLIDE and rng.random() < rebalancing:
            for device in range(devices):
                trial_loads[device] = (loads[device] or loads.mean()) / (trial_loads[device] or 1.0)
            rebalance(line, trial, trial_starts, trial_runs, trial_loads, rng)
            trial_runs = find_runs(trial, trial_starts)
            sum_loads(line, trial, trial_starts, trial_runs, trial_loads)

        # The worst that will be accepted is drawn first, so that bounds can refuse most moves.
        limit = scores[0] * (1 - temperature * np.log(1 - rng.random()))
        if tables.microbatches * trial_loads.max() > limit:
            continue
        changes = 0
        for group in range(groups):
            changes += trial[group] != now[group]
        if not changes:
            continue
        count = divide(tables, trial, chunks)
        cost(tables, chunks, count)
        factor, price = faults(tables, chunks, count), 1 + chunk_price * count
        if floor_seconds(tables, chunks, count, firsts) * factor * price > limit:
            continue
        seconds = play(tables, chunks, count, rule, passes) * factor
        if seconds < scores[1]:
            scores[1] = seconds
            for group in range(groups):
                best[group] = trial[group]
        if seconds * price <= limit:
            scores[0] = seconds * price
            for group in range(groups):
                now[group] = trial[group]
            runs = find_runs(now, starts)
            sum_loads(line, now, starts, runs, loads)


_advanced = Kernel(_advance, floor_seconds, *moves.HELPERS, *list_schedule.HELPERS)


class Walker:
    def __init__(self, task: Task, start: Indices, tuning: Tuning, rng: np.random.Generator) -> None:
        self._task, self._tuning, self._rng = task, tuning, rng
        self._line, self._odds = moves.line_of(task), np.cumsum(tuning.odds, dtype=float)
        self._placements = np.array([start, start], dtype=np.int64)
        self._scores = np.repeat(task.seconds(start[None]), 2)
        """Of the present placement with its chunks' price, and of the best one without."""
        self._scores[0] *= 1 + tuning.chunk_price * (task.chunks.of_group[len(start) - 1] + 1)

    @property
    def best(self) -> Indices:
        return self._placements[1]

    @property
    def best_seconds(self) -> float:
        return float(self._scores[1])

    def advance(self, temperature: float, proposals: int, compiled: bool = True) -> None:
        task, settings = self._task, (temperature, self._tuning.rebalancing, self._tuning.chunk_price)
        arguments = (
            task.tables,
            task.chunks,
            task.rule,
            NO_PASSES,
            self._line,
            self._placements,
            self._scores,
        )
        _advanced(math.inf if compiled else 0, *arguments, self._odds, settings, proposals, self._rng)


def annealed(
    task: Task, start: Indices, seconds: float, seed: int = 0, tuning: Tuning | None = None
) -> Indices:
    """The best placement seen in so much of this process's CPU time, compilation apart."""
    tuning, rng = tuning or tuning_for(seconds), np.random.default_rng(seed)
    walkers = [Walker(task, start, tuning, rng) for _ in range(tuning.walkers)]
    walkers[0].advance(tuning.hot, 0)
    began, rounds, proposals = time.process_time(), math.log2(tuning.walkers) + 1, 100
    while (spent := (time.process_time() - began) / seconds) < 1:
        walkers.sort(key=lambda walker: walker.best_seconds)
        del walkers[max(tuning.walkers >> int(spent * rounds), 1) :]
        for walker in walkers:
            turn = time.process_time()
            walker.advance(tuning.hot * (tuning.cold / tuning.hot) ** spent, proposals)
            proposals += (
                1 + proposals // 8 if time.process_time() - turn < _TURN_SECONDS else -(proposals // 8)
            )
    return min(walkers, key=lambda walker: walker.best_seconds).best


def tuning_for(seconds: float) -> Tuning:
    return Tuning()
