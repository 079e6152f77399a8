"""Local refinement in the manner of Fiduccia and Mattheyses.

A pass makes one move after another, even at a small loss, and locks what it has moved at a loss. When it
stops finding better placements it goes back to its best one. A move's true gain comes from playing the step,
which is too dear to do for all: moves are drawn, and played only if their loads leave them a chance.
"""

from typing import NamedTuple

import numpy as np

from autostage.placement.branched import list_schedule, moves
from autostage.placement.branched.chunking import BACKWARD, FORWARD, Array, Chunks, Tables, cost, divide
from autostage.placement.branched.groups import Indices
from autostage.placement.branched.list_schedule import Rule, faults, play
from autostage.placement.branched.task import NO_PASSES, Task
from autostage.placement.compiled import Kernel

_PATIENCE, _LOCKED_TRIES = 600, 20
_USUAL_LOSS = 0.003
"""The part of the step that a move may lose, in the mean."""
_LOAD_WEIGHT = 0.3
"""Many moves leave the step as it is. Evening out the loads then counts, since it prepares a gain."""
_CHUNK_PRICE = 0.0003
"""A part of the step, so that no needless chunk stays."""
_HOPE = 0.01
"""The part of the step by which a move may shorten the waiting."""


class Refinement(NamedTuple):
    step_seconds: float
    placement: Indices
    effort: float
    """In the units of `Budget`."""


def _copy(source: Array, target: Array) -> None:
    for index in range(len(target)):
        target[index] = source[index]


def _find_loads(tables: Tables, chunks: Chunks, count: int, ends: Array, loads: Array) -> None:
    """When each device would be done, if it never waited after its first pass."""
    for device in range(len(loads)):
        loads[device] = -1.0
    for chunk in range(count):
        start, device = 0.0, chunks.device[chunk]
        for edge in range(chunks.first_edge[chunk], chunks.first_edge[chunk + 1]):
            start = max(start, ends[chunks.ends[edge, 0]] + chunks.transfer[edge, 0])
        ends[chunk] = start + chunks.seconds[chunk, 0]
        loads[device] = start if loads[device] < 0 else min(loads[device], start)
    for device in range(len(loads)):
        work = chunks.devices[device, FORWARD] + chunks.devices[device, BACKWARD]
        loads[device] = max(loads[device], 0.0) + tables.microbatches * work


def _outlook(loads: Array, idle: float) -> tuple[float, float]:
    """A smooth maximum of the loads, and the best score to hope for with about so much waiting beside it."""
    top = powers = 0.0
    for load in loads:
        top, powers = max(top, load), powers + load**8
    smooth = np.sqrt(np.sqrt(np.sqrt(powers / len(loads))))
    return smooth, max(top, smooth * (1 - _HOPE) + idle) + _LOAD_WEIGHT * smooth


def _refine(
    tables: Tables,
    placement: Array,
    chunks: Chunks,
    rule: Rule,
    no_passes: Array,
    work: Array,
    draws: Array,
    rows: Array,
    times: Array,
) -> tuple[float, int, int]:
    """Leaves the fastest in `placement`. Returns its seconds, the moves costed and the chunks played."""
    groups, devices = work.shape
    current, trial, kept, locked_until, starts = rows[0, :-1], rows[1, :-1], rows[2, :-1], rows[3], rows[4]
    loads, trial_loads, ends = times[0, :devices], times[1, :devices], times[2]
    fastest = best = now = np.inf
    idle, price, count, pass_ends, costed, played = 0.0, 1.0, np.int64(0), 0, 0, 0
    _copy(placement, kept)
    for index in range(len(draws)):
        if index >= pass_ends:
            _copy(kept, trial)
            limit, pass_ends = np.inf, index + _PATIENCE
        else:
            _copy(current, trial)
            moves.change(trial, starts, count, devices, draws[index])
            _copy(loads, trial_loads)
            moved = locked = 0
            for group in range(groups):
                if trial[group] != current[group]:
                    trial_loads[current[group]] -= tables.microbatches * work[group, current[group]]
                    trial_loads[trial[group]] += tables.microbatches * work[group, trial[group]]
                    moved, locked = moved + 1, locked + (locked_until[group] > index)
            limit = now * (1 - _USUAL_LOSS * np.log(1 - draws[index, -1]))
            if locked or not moved or _outlook(trial_loads, idle)[1] * price > limit:
                continue
        trial_count = divide(tables, trial, chunks)
        cost(tables, chunks, trial_count)
        _find_loads(tables, chunks, trial_count, ends, trial_loads)
        smooth, hoped = _outlook(trial_loads, idle)
        factor, trial_price = faults(tables, chunks, trial_count), 1 + _CHUNK_PRICE * trial_count
        costed += 1
        if hoped * factor * trial_price > limit:
            continue
        seconds = play(tables, chunks, trial_count, rule, no_passes)
        played += trial_count
        if seconds * factor < fastest:
            fastest = seconds * factor
            _copy(trial, placement)
        score = (seconds + _LOAD_WEIGHT * smooth) * factor * trial_price
        if score > limit:
            continue
        if score < best:
            best, pass_ends = score, index + _PATIENCE
            _copy(trial, kept)
        for group in range(groups):
            if score > now and trial[group] != current[group]:
                locked_until[group] = index + _LOCKED_TRIES
        now, idle, price, count = score, seconds - smooth, trial_price, trial_count
        _copy(trial, current)
        _copy(trial_loads, loads)
        _copy(chunks.start, starts)
    return fastest, costed, played


_refined = Kernel(
    _refine, _copy, _find_loads, _outlook, *moves.HELPERS, *list_schedule.HELPERS, allocates=False
)


def refined(task: Task, placement: Indices, tries: int, rng: np.random.Generator) -> Refinement:
    """The fastest placement that is met in so many tries."""
    placement, draws = np.array(placement, dtype=np.int64), rng.random((tries + 1, moves.DRAWS + 1))
    scratch = np.zeros((5, len(placement) + 1), dtype=np.int64), np.zeros((3, len(placement) + task.devices))
    steps = len(draws) * task.judging_steps / 3
    seconds, costed, played = _refined(
        steps, task.tables, placement, task.chunks, task.rule, NO_PASSES, task.work_seconds, draws, *scratch
    )
    return Refinement(
        seconds, placement, 50 + tries * (0.2 + task.groups.count / 500) + task.effort(costed, played)
    )
