"""Local refinement in the manner of Fiduccia and Mattheyses.

A pass makes one move after another, even at a small loss, and locks what it has moved at a loss. When it
stops finding better placements it goes back to its best one. A move's true gain comes from playing the step,
which is too dear to do for all: moves are drawn, and played only if their loads leave them a chance.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from autostage.placement.branched import list_schedule, moves
from autostage.placement.branched.chunking import BACKWARD, FORWARD, Array, Chunks, Tables, cost, divide
from autostage.placement.branched.groups import Indices
from autostage.placement.branched.list_schedule import Rule, faults, play
from autostage.placement.branched.moves import Line, find_runs, sum_loads, uniform
from autostage.placement.branched.task import NO_PASSES, Task
from autostage.placement.compiled import Kernel

_PATIENCE, _LOCKED_TRIES = 1000, 20
_LOAD_WEIGHT, _CHUNK_PRICE = 0.3, 0.0005
"""Only the slowest device decides the step, so the score also counts the others' loads, and the chunks."""
_RESTORING = 0.6
"""How often a move that upsets the loads is followed by stretching the runs to restore them."""
_HOPE = 0.02
"""The part of the step by which one move is expected to shorten the devices' waiting, at most."""
_ODDS = np.repeat(np.arange(moves.FOLD + 1), (12, 8, 4, 8, 6, 8, 2, 4, 12, 3))


class Refinement(NamedTuple):
    step_seconds: float
    placement: Indices
    effort: float
    """In the units of `Budget`."""


def _copy(source: Array, target: Array) -> None:
    for index in range(len(target)):
        target[index] = source[index]


def _find_floors(tables: Tables, chunks: Chunks, count: int, starts: Array, floors: Array) -> None:
    """For each device, a time that the step must take, since its first F and its first B must be ready."""
    seconds, ends = chunks.seconds, chunks.ends
    for chunk in range(count):
        ready = 0.0
        for edge in range(chunks.first_edge[chunk], chunks.first_edge[chunk + 1]):
            ready = max(
                ready, starts[0, ends[edge, 0]] + seconds[ends[edge, 0], 0] + chunks.transfer[edge, 0]
            )
        starts[0, chunk], starts[1, chunk] = ready, ready + seconds[chunk, 0]
    for edge in range(chunks.first_edge[count] - 1, -1, -1):
        ready = starts[1, ends[edge, 1]] + seconds[ends[edge, 1], 1] + chunks.transfer[edge, 1]
        starts[1, ends[edge, 0]] = max(starts[1, ends[edge, 0]], ready)
    for device in range(len(floors)):
        forward = backward = np.inf
        for chunk in range(count):
            if chunks.device[chunk] == device:
                forward, backward = min(forward, starts[0, chunk]), min(backward, starts[1, chunk])
        backward = max(forward + tables.microbatches * chunks.devices[device, FORWARD], backward)
        floors[device] = (
            backward + tables.microbatches * chunks.devices[device, BACKWARD] if forward < np.inf else 0.0
        )


def _top_and_mean(amounts: Array) -> tuple[float, float]:
    """The mean is of fourth powers, so it leans to the largest."""
    top = powers = 0.0
    for index in range(len(amounts)):
        square = amounts[index] * amounts[index]
        top, powers = max(top, amounts[index]), powers + square * square
    return top, np.sqrt(np.sqrt(powers / len(amounts)))


def _refine(
    tables: Tables,
    chunks: Chunks,
    rule: Rule,
    no_passes: Array,
    line: Line,
    rows: Array,
    times: Array,
    tries: int,
    usual_loss: float,
    rng: Array,
) -> tuple[float, int, int]:
    """Leaves the fastest first in `rows`. Returns its seconds, the moves costed and the chunks played."""
    devices, groups = len(line.loads), len(line.progress) - 1
    fastest, current, trial, kept = rows[0, :groups], rows[1, :groups], rows[2, :groups], rows[3, :groups]
    locked_until, starts, trial_starts = rows[4], rows[5], rows[6]
    loads, trial_loads, floors = times[2, :devices], times[3, :devices], times[4, :devices]
    fastest_seconds = best = now = np.inf
    runs, pass_ends, costed, played, waiting = find_runs(fastest, starts), 0, 0, 0, 0.0
    _copy(fastest, kept)
    for index in range(tries + 1):
        if index >= pass_ends:
            _copy(kept, trial)
            limit, pass_ends = np.inf, index + _PATIENCE
        else:
            _copy(current, trial)
            move = _ODDS[moves.below(rng, len(_ODDS))]
            moves.change(line, current, starts, runs, move, trial, rng)
            trial_runs = find_runs(trial, trial_starts)
            sum_loads(line, trial, trial_starts, trial_runs, trial_loads)
            if move > moves.SLIDE and uniform(rng) < _RESTORING:
                mean = _top_and_mean(loads)[1]
                for device in range(devices):
                    trial_loads[device] = (loads[device] or mean) / (trial_loads[device] or 1.0)
                moves.rebalance(line, trial, trial_starts, trial_runs, trial_loads, rng)
                sum_loads(line, trial, trial_starts, find_runs(trial, trial_starts), trial_loads)
            limit = now * (1 - usual_loss * np.log(uniform(rng)))
            top, mean = _top_and_mean(trial_loads)
            if tables.microbatches * (top + _LOAD_WEIGHT * mean) > limit:
                continue
            free = 0
            for group in range(groups):
                free += trial[group] != current[group] and locked_until[group] <= index
            if not free:
                continue
        count = divide(tables, trial, chunks)
        cost(tables, chunks, count)
        _find_floors(tables, chunks, count, times, floors)
        top, mean = _top_and_mean(floors)
        factor, price = faults(tables, chunks, count), 1 + _CHUNK_PRICE * count
        costed += 1
        if (max(top, mean * (1 - _HOPE) + waiting) * factor + _LOAD_WEIGHT * mean) * price > limit:
            continue
        seconds = play(tables, chunks, count, rule, no_passes) * factor
        played += count
        if seconds < fastest_seconds:
            fastest_seconds = seconds
            _copy(trial, fastest)
        score = (seconds + _LOAD_WEIGHT * mean) * price
        if score > limit:
            continue
        if score < best:
            best, pass_ends = score, index + _PATIENCE
            _copy(trial, kept)
        for group in range(groups):
            if score > now and trial[group] != current[group]:
                locked_until[group] = index + _LOCKED_TRIES
        _copy(trial, current)
        now, waiting, runs = score, seconds / factor - mean, find_runs(current, starts)
        sum_loads(line, current, starts, runs, loads)
    return fastest_seconds, costed, played


_refined = Kernel(
    _refine, _copy, _find_floors, _top_and_mean, *moves.HELPERS, *list_schedule.HELPERS, allocates=False
)
_line_of = lru_cache(maxsize=2)(moves.line_of)


def refined(
    task: Task, placement: Indices, tries: int, usual_loss: float, rng: np.random.Generator
) -> Refinement:
    """The fastest placement met in so many tries. A move may lose `usual_loss` of the step in the mean."""
    rows, times = (
        np.zeros((7, len(placement) + 1), dtype=np.int64),
        np.zeros((5, len(placement) + task.devices)),
    )
    rows[0, :-1] = placement
    scratch = (task.chunks, task.rule, NO_PASSES, _line_of(task), rows, times)
    steps = tries * task.judging_steps / 3
    seconds, costed, played = _refined(steps, task.tables, *scratch, tries, usual_loss, moves.stream(rng))
    effort = 50 + tries * (0.5 + task.groups.count / 300) + task.effort(costed, played)
    return Refinement(seconds, rows[0, :-1].copy(), effort)
