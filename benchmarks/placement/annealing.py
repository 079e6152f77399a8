"""Simulated annealing over placements, with the moves and the judges of the product's search."""

import math
import time
from typing import NamedTuple

import numpy as np

from autostage.placement.jit import Kernel
from autostage.placement.placers.learned.local_search import list_schedule, moves
from autostage.placement.placers.learned.local_search.chunking import (
    BACKWARD,
    FORWARD,
    UPDATE,
    Array,
    ChunkArrays,
    CostTables,
    cost,
    divide,
)
from autostage.placement.placers.learned.local_search.groups import Indices
from autostage.placement.placers.learned.local_search.list_schedule import PriorityRule, penalty, play
from autostage.placement.placers.learned.local_search.moves import (
    BorderTable,
    change,
    find_runs,
    rebalance,
    sum_loads,
    uniform,
)
from autostage.placement.placers.learned.local_search.refine import FOR_SEARCH, find_max_waits
from autostage.placement.placers.learned.local_search.task import NO_PASSES, PlacementTask
from autostage.placement.placers.learned.local_search.to_split import split_of
from benchmarks.placement.round_robin import assign_round_robin

_TURN_SECONDS = 0.005
"""The work between two readings of the clock. Calling compiled code costs a twentieth of that."""
_ROUND_ROBIN = moves.FOLD + 1
"""A move of its own, after those that it shares with the product's refinement."""
_HOTTEST = 0.008
_FINALISTS = 4
"""How many placements a search of one second simulates. That is not counted in its time."""


class Tuning(NamedTuple):
    """The annealer's settings. The defaults are the best that was found for 8 devices and one second."""

    hot: float = 0.002
    cold: float = 0.0003
    """Temperatures, as parts of the step."""
    odds: tuple[float, ...] = (3, 2, 1, 2, 1.5, 2, 0.5, 1, 3, 0.7, 0)
    """The weight of each kind of move."""
    rebalancing: float = 0.6
    """How often a move that upsets the loads is followed by stretching the runs to restore them."""
    chunk_price: float = 0.0005
    """A part of the step. Needless chunks slow the scheduler down, and with it the search."""
    smoothing: float = 0.3
    """The weight of all the devices' floors beside the step, which only the slowest of them decides."""
    opening: float = 0.12
    """The part of the time that goes to round-robin moves alone."""
    walkers: int = 8
    """The annealing chains share the time, and the worse half stops at each of a few even intervals."""


def find_floors(tables: CostTables, chunks: ChunkArrays, count: int, firsts: Array, floors: Array) -> None:
    """For each device, a time that the step must take: it cannot work before its first pass is ready."""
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
    update = held[:, UPDATE].max()
    for device in range(len(held)):
        forward = backward = np.inf
        for chunk in range(count):
            if chunks.device[chunk] == device:
                forward, backward = min(forward, firsts[chunk, 0]), min(backward, firsts[chunk, 1])
        floors[device] = 0.0
        if forward < np.inf:
            backward = max(forward + tables.microbatches * held[device, FORWARD], backward)
            floors[device] = backward + tables.microbatches * held[device, BACKWARD] + update


def soft_max(amounts: Array) -> float:
    total = 0.0
    for amount in amounts:
        total += amount**4
    return float(total / len(amounts)) ** 0.25


def _advance(
    tables: CostTables,
    chunks: ChunkArrays,
    rule: PriorityRule,
    passes: Array,
    border_table: BorderTable,
    placements: Array,
    scores: Array,
    odds: Array,
    settings: tuple[float, float, float, float],
    proposals: int,
    rng: Array,
) -> None:
    """`placements` and `scores` hold the present one and the best."""
    temperature, rebalancing, chunk_price, smoothing = settings
    now, best, groups, devices = placements[0], placements[1], placements.shape[1], len(border_table.loads)
    trial, firsts = now.copy(), np.zeros((groups, 2))
    starts, trial_starts = np.zeros(groups + 1, np.int64), np.zeros(groups + 1, np.int64)
    loads, trial_loads, floors = np.zeros(devices), np.zeros(devices), np.zeros(devices)
    max_waits, runs = np.zeros(devices), find_runs(now, starts)
    sum_loads(border_table, now, starts, runs, loads)
    for _ in range(proposals):
        for group in range(groups):
            trial[group] = now[group]
        move = np.searchsorted(odds, uniform(rng) * odds[-1])
        if move == _ROUND_ROBIN:
            assign_round_robin(border_table, trial, rng)
        else:
            change(border_table, now, starts, runs, move, trial, rng)
        trial_runs = find_runs(trial, trial_starts)
        sum_loads(border_table, trial, trial_starts, trial_runs, trial_loads)
        if moves.SLIDE < move < _ROUND_ROBIN and uniform(rng) < rebalancing:
            for device in range(devices):
                trial_loads[device] = (loads[device] or loads.mean()) / (trial_loads[device] or 1.0)
            rebalance(border_table, trial, trial_starts, trial_runs, trial_loads, rng)
            trial_runs = find_runs(trial, trial_starts)
            sum_loads(border_table, trial, trial_starts, trial_runs, trial_loads)

        # The worst that will be accepted is drawn first, so that bounds can refuse most moves.
        limit = scores[0] * (1 - temperature * np.log(1 - uniform(rng)))
        if tables.microbatches * (trial_loads.max() + smoothing * soft_max(trial_loads)) > limit:
            continue
        changes = 0
        for group in range(groups):
            changes += trial[group] != now[group]
        if not changes:
            continue
        count = divide(tables, trial, chunks)
        cost(tables, chunks, count)
        factor, price = penalty(tables, chunks, count), 1 + chunk_price * count
        find_floors(tables, chunks, count, firsts, floors)
        smooth = smoothing * soft_max(floors)
        if (floors.max() * factor + smooth) * price > limit:
            continue
        find_max_waits(tables, chunks, (limit / price - smooth) / factor, max_waits)
        seconds = play(tables, chunks, count, rule, passes, max_waits) * factor
        if seconds < scores[1]:
            scores[1] = seconds
            for group in range(groups):
                best[group] = trial[group]
        if (seconds + smooth) * price <= limit:
            scores[0] = (seconds + smooth) * price
            for group in range(groups):
                now[group] = trial[group]
            runs = find_runs(now, starts)
            sum_loads(border_table, now, starts, runs, loads)


_advanced = Kernel(
    _advance,
    find_floors,
    find_max_waits,
    soft_max,
    assign_round_robin,
    *moves.HELPERS,
    *list_schedule.HELPERS,
)


class Walker:
    """One annealing chain, with its present and its best placement."""

    def __init__(
        self, task: PlacementTask, border_table: BorderTable, start: Indices, tuning: Tuning
    ) -> None:
        self._task, self._border_table, self._tuning = task, border_table, tuning
        self._placements = np.array([start, start], dtype=np.int64)
        self._scores = np.repeat(task.seconds(start[None]), 2)
        """The scores of the present placement, with its penalties, and of the best one, without them."""
        chunks = task.chunks.of_group[len(start) - 1] + 1
        self._scores[0] *= (1 + tuning.smoothing) * (1 + tuning.chunk_price * chunks)

    @property
    def best(self) -> Indices:
        return self._placements[1]

    @property
    def best_seconds(self) -> float:
        return float(self._scores[1])

    def advance(self, spent: float, proposals: int, rng: Array) -> None:
        """`spent` is the part of the time that has passed."""
        task, tuning = self._task, self._tuning
        odds = (
            np.arange(len(tuning.odds)) == _ROUND_ROBIN if spent < tuning.opening else np.array(tuning.odds)
        )
        temperature = tuning.hot * (tuning.cold / tuning.hot) ** spent
        settings = (temperature, tuning.rebalancing, tuning.chunk_price, tuning.smoothing)
        state = (self._border_table, self._placements, self._scores, odds.cumsum(dtype=float), settings)
        _advanced(
            math.inf, task.tables, task.chunks, FOR_SEARCH.rule_for(task), NO_PASSES, *state, proposals, rng
        )


def annealed(
    task: PlacementTask, start: Indices, seconds: float, seed: int = 0, tuning: Tuning | None = None
) -> Indices:
    """The best placement seen in so much of this process's CPU time, compilation apart."""
    tuning, rng, border_table = (
        tuning or tuning_for(task.devices, seconds),
        moves.stream(np.random.default_rng(seed)),
        moves.borders_of(task),
    )
    everyone = [Walker(task, border_table, start, tuning) for _ in range(tuning.walkers)]
    walkers = list(everyone)
    walkers[0].advance(0.0, 0, rng)
    began, rounds, proposals, turn = time.process_time(), math.log2(tuning.walkers) + 1, 100, 0
    while (spent := ((now := time.process_time()) - began) / seconds) < 1:
        if turn == len(walkers):
            walkers.sort(key=lambda walker: walker.best_seconds)
            walkers, turn = walkers[: max(tuning.walkers >> int(spent * rounds), 1)], 0
        walkers[turn].advance(spent, proposals, rng)
        proposals += 1 + proposals // 8 if time.process_time() - now < _TURN_SECONDS else -(proposals // 8)
        turn += 1
    finalists = sorted(everyone, key=lambda walker: walker.best_seconds)[
        : math.ceil(_FINALISTS * seconds**0.5)
    ]
    return min((walker.best for walker in finalists), key=lambda placement: _verdict(task, placement))


def _verdict(task: PlacementTask, placement: Indices) -> tuple[bool, float]:
    split = split_of(task, placement)
    return not split.fits, split.step_seconds


def tuning_for(devices: int, seconds: float) -> Tuning:
    """With more time, or fewer devices and so cheaper moves, it pays to run hotter and wider."""
    usual = Tuning()
    hot = min(usual.hot * (8 / devices) ** 2 * seconds**0.3, _HOTTEST)
    walkers = max(round(usual.walkers * seconds**0.6), 1)
    return usual._replace(hot=hot, cold=min(usual.cold * (hot / usual.hot) ** 0.4, hot), walkers=walkers)
