"""Local refinement of a placement, in the manner of Fiduccia and Mattheyses.

A pass makes one move after another, even at a small loss, and locks what it has moved at a loss. When it
stops finding better placements it goes back to its best one. A move's true gain comes from scheduling the
step, which is too slow to do for all: moves are drawn at random, and scheduled only if a bound on their loads
allows a gain. A device's *floor* is a lower bound on the step from its work alone.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from autostage.placement.jit import Kernel
from autostage.placement.placers.learned.local_search import levelling, list_schedule, moves
from autostage.placement.placers.learned.local_search.chunking import (
    AFTER,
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
from autostage.placement.placers.learned.local_search.moves import BorderTable, find_runs, sum_loads, uniform
from autostage.placement.placers.learned.local_search.task import NO_PASSES, PlacementTask

_LOCKED_TRIES = 20
_LOAD_WEIGHT, _CHUNK_PRICE = 0.3, 0.0005
"""Only the slowest device decides the step, so the score also counts the others' loads, and the chunks."""
_RESTORING = 0.6
"""How often a move that upsets the loads is followed by restoring them."""
_MAX_EXPECTED_GAIN = 0.02
"""The part of the step by which one move is expected to shorten the devices' waiting, at most."""
_LEVEL = moves.FOLD + 1
"""A move that only levels the devices' floors."""
_SEEN, _KEYS, _KEY_FACTOR = 2048, 2**31 - 1, 1_000_003
_ABANDONED_PART = 0.3
"""The usual fraction of a step that is scheduled before the step is abandoned as too slow."""


class RefineSettings(NamedTuple):
    """The moves that refinement draws, and how it prunes them."""

    odds: Array
    """Each kind of move, as often as it should be drawn."""
    pass_tries: int
    """A pass ends after so many moves without a better placement."""
    levels: bool
    """Whether loads are restored by `levelling`, or by stretching all the runs."""
    prunes: bool
    """Whether a move is dropped as soon as it looks hopeless, or is known to be."""
    spacing: float

    def rule_for(self, task: PlacementTask) -> PriorityRule:
        return task.rule._replace(spacing=self.spacing)


FOR_IMITATION = RefineSettings(
    np.repeat(np.arange(_LEVEL), (12, 8, 4, 8, 6, 8, 2, 4, 12, 3)), 1000, False, False, 1.0
)
"""These make the placements that the policy imitates, so any change alters the weights that training
gives."""
FOR_SEARCH = RefineSettings(
    np.repeat(np.arange(_LEVEL + 1), (12, 6, 6, 8, 6, 9, 1, 3, 12, 2, 8)), 2000, True, True, 0.75
)
"""These find better placements in the same time."""


class ScoredPlacement(NamedTuple):
    """A placement with its estimated step time, and the effort that finding it took."""

    step_seconds: float
    placement: Indices
    effort: float
    """In the units of `Budget`."""


def _copy(source: Array, target: Array) -> None:
    for index in range(len(target)):
        target[index] = source[index]


def _find_floors(tables: CostTables, chunks: ChunkArrays, count: int, starts: Array, floors: Array) -> None:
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
    """Returns the maximum, and a mean of fourth powers, which leans to the largest."""
    top = powers = 0.0
    for index in range(len(amounts)):
        square = amounts[index] * amounts[index]
        top, powers = max(top, amounts[index]), powers + square * square
    return top, np.sqrt(np.sqrt(powers / len(amounts)))


def _stretch(
    border_table: BorderTable, trial: Array, starts: Array, runs: int, loads: Array, scale: Array, rng: Array
) -> None:
    """Stretches the trial's runs towards `loads`. `scale` comes holding the trial's own loads."""
    mean = _top_and_mean(loads)[1]
    for device in range(len(loads)):
        scale[device] = (loads[device] or mean) / (scale[device] or 1.0)
    moves.rebalance(border_table, trial, starts, runs, scale, rng)


def _first_new_border(starts: Array, trial_starts: Array, runs: int) -> int:
    for run in range(1, runs):
        if starts[run] != trial_starts[run]:
            return int(trial_starts[run])
    return 0


def _key_of(placement: Array, starts: Array, runs: int, devices: int) -> int:
    key = 0
    for run in range(runs):
        key = (key * _KEY_FACTOR + starts[run] * devices + placement[starts[run]] + 1) % _KEYS
    return key


def find_max_waits(tables: CostTables, chunks: ChunkArrays, seconds: float, max_waits: Array) -> None:
    """How long each device may wait in a step that takes no more than `seconds`."""
    held, update = chunks.devices, 0.0
    for device in range(len(held)):
        update = max(update, held[device, UPDATE])
    for device in range(len(held)):
        busy = tables.microbatches * (held[device, FORWARD] + held[device, BACKWARD])
        max_waits[device] = seconds - update - held[device, AFTER] - busy


def _refine(
    tables: CostTables,
    chunks: ChunkArrays,
    rule: PriorityRule,
    no_passes: Array,
    border_table: BorderTable,
    settings: RefineSettings,
    rows: Array,
    times: Array,
    paths: Array,
    seen: Array,
    tries: int,
    usual_loss: float,
    rng: Array,
) -> tuple[float, int, float]:
    """Leaves the fastest first in `rows`. Returns its seconds, the moves costed and the chunks played.

    `seen` is a hash table of placements' keys, each with a score that it does not beat.
    """
    devices, groups = len(border_table.loads), len(border_table.progress) - 1
    fastest, current, trial, kept = rows[0, :groups], rows[1, :groups], rows[2, :groups], rows[3, :groups]
    locked_until, starts, trial_starts = rows[4], rows[5], rows[6]
    loads, trial_loads, max_waits = times[2, :devices], times[3, :devices], times[4, :devices]
    floors, trial_floors = times[5, :devices], times[6, :devices]
    fastest_seconds = best = now = np.inf
    runs, pass_ends, costed, played, waiting, floor = find_runs(fastest, starts), 0, 0, 0.0, 0.0, 0.0
    is_sound = False
    _copy(fastest, kept)
    for index in range(tries + 1):
        if index >= pass_ends:
            _copy(kept, trial)
            limit, pass_ends = np.inf, index + settings.pass_tries
            trial_runs = find_runs(trial, trial_starts)
        else:
            _copy(current, trial)
            move = settings.odds[moves.below(rng, len(settings.odds))]
            if move != _LEVEL:
                moves.change(border_table, current, starts, runs, move, trial, rng)
            trial_runs = find_runs(trial, trial_starts)
            sum_loads(border_table, trial, trial_starts, trial_runs, trial_loads)
            if move == _LEVEL or ((settings.levels or move > moves.SLIDE) and uniform(rng) < _RESTORING):
                if settings.levels:
                    # A device that must wait longer for its first pass should get less.
                    part = uniform(rng) / tables.microbatches
                    for device in range(devices):
                        trial_loads[device] += part * floors[device] - loads[device]
                    shifted = min(runs, trial_runs) if move <= moves.SLIDE else 0
                    fixed = _first_new_border(starts, trial_starts, shifted)
                    levelling.level(tables, border_table, trial, trial_starts, trial_loads, fixed, paths, rng)
                else:
                    _stretch(border_table, trial, trial_starts, trial_runs, loads, trial_loads, rng)
                trial_runs = find_runs(trial, trial_starts)
                sum_loads(border_table, trial, trial_starts, trial_runs, trial_loads)
            limit = now * (1 - usual_loss * np.log(uniform(rng)))
            top, mean = _top_and_mean(trial_loads)
            if tables.microbatches * (top + _LOAD_WEIGHT * mean) > limit:
                continue
            for device in range(devices):
                top = max(top, floors[device] + tables.microbatches * (trial_loads[device] - loads[device]))
            if settings.prunes and is_sound and top > floor * (1 + _MAX_EXPECTED_GAIN) + waiting:
                continue
            free = 0
            for group in range(groups):
                free += trial[group] != current[group] and locked_until[group] <= index
            if not free:
                continue
        key = _key_of(trial, trial_starts, trial_runs, devices)
        known = seen[key % len(seen)]
        if settings.prunes and known[0] == key and known[1] > limit:
            continue
        count = divide(tables, trial, chunks)
        cost(tables, chunks, count)
        _find_floors(tables, chunks, count, times, trial_floors)
        top, mean = _top_and_mean(trial_floors)
        factor, price = penalty(tables, chunks, count), 1 + _CHUNK_PRICE * count
        costed += 1
        known[0] = key
        known[1] = (
            max(top, mean * (1 - _MAX_EXPECTED_GAIN) + waiting) * factor + _LOAD_WEIGHT * mean
        ) * price
        if known[1] > limit:
            continue
        allowed = (limit / price - _LOAD_WEIGHT * mean) / factor
        find_max_waits(tables, chunks, allowed if settings.prunes else np.inf, max_waits)
        seconds = play(tables, chunks, count, rule, no_passes, max_waits) * factor
        played += count if seconds < np.inf else _ABANDONED_PART * count
        if seconds < fastest_seconds:
            fastest_seconds = seconds
            _copy(trial, fastest)
        score = (seconds + _LOAD_WEIGHT * mean) * price
        known[1] = score if seconds < np.inf else limit * (1 + usual_loss / 2)
        if score > limit:
            continue
        if score < best:
            best, pass_ends = score, index + settings.pass_tries
            _copy(trial, kept)
        for group in range(groups):
            if score > now and trial[group] != current[group]:
                locked_until[group] = index + _LOCKED_TRIES
        _copy(trial, current)
        _copy(trial_floors, floors)
        now, floor, waiting, runs = score, mean, seconds / factor - mean, find_runs(current, starts)
        is_sound = factor == 1
        sum_loads(border_table, current, starts, runs, loads)
    return fastest_seconds, costed, played


_HELPERS = (_copy, _find_floors, _top_and_mean, _stretch, _first_new_border, _key_of, find_max_waits)
_refined = Kernel(
    _refine, *_HELPERS, *moves.HELPERS, *levelling.HELPERS, *list_schedule.HELPERS, allocates=False
)
_borders_of = lru_cache(maxsize=2)(moves.borders_of)


def refined(
    task: PlacementTask,
    placement: Indices,
    tries: int,
    usual_loss: float,
    rng: np.random.Generator,
    settings: RefineSettings = FOR_IMITATION,
) -> ScoredPlacement:
    """Returns the fastest placement met in so many tries.

    A move may lose `usual_loss` of the step on average.
    """
    rows, times = (
        np.zeros((7, len(placement) + 1), dtype=np.int64),
        np.zeros((7, len(placement) + task.devices)),
    )
    rows[0, :-1] = placement
    arguments = (task.tables, task.chunks, settings.rule_for(task), NO_PASSES, _borders_of(task), settings)
    scratch = (rows, times, np.zeros((2, task.devices), dtype=np.int64), np.zeros((_SEEN, 2)))
    steps = tries * task.steps_per_placement / 3
    seconds, costed, played = _refined(steps, *arguments, *scratch, tries, usual_loss, moves.stream(rng))
    effort = 50 + tries * (1 + task.groups.count / 300) + task.effort(costed, round(played))
    return ScoredPlacement(seconds, rows[0, :-1].copy(), effort)
