"""Random changes to a placement, in the arrays that numba compiles.

A *run* is a longest stretch of groups on one device. Lengths are shares of the whole graph's work.
"""

from typing import NamedTuple

import numpy as np

from autostage.placement.placers.learned.local_search.chunking import BACKWARD, FORWARD, Array
from autostage.placement.placers.learned.local_search.task import PlacementTask

SHIFT, SLIDE, CARVE, EXCHANGE, GIVE_RUN, SWAP_RUNS, SWAP_DEVICES, DISSOLVE, MOVE_RUN, FOLD = range(10)
_IDLE_SHARE = 0.05
"""The part of the length that is spread evenly over the groups, so that moves also reach those with no
work."""
_MULTIPLIER, _MODULUS = 48271, 2**31 - 1
"""The constants of Park and Miller's random generator."""
_SCALES = 4.0
"""Lengths range from a device's share down to e to the minus this of it."""


class BorderTable(NamedTuple):
    """The running work and the traffic at each border between groups."""

    progress: Array
    traffic: Array
    loads: Array
    """A row for each device: its seconds for all the groups before."""
    scratch: Array


def borders_of(task: PlacementTask) -> BorderTable:
    totals, chain = task.tables.totals, task.candidate.chain
    loads = totals[:, :, FORWARD] + totals[:, :, BACKWARD]
    work = (loads / np.maximum(loads[:, -1:], 1e-30)).mean(axis=0)
    progress = (1 - _IDLE_SHARE) * work + np.linspace(0, _IDLE_SHARE, len(work))
    traffic = chain.cut(task.groups.positions, task.candidate.config.micro_batch_size).output_bytes
    return BorderTable(progress, np.ascontiguousarray(traffic, dtype=float), loads, np.zeros((2, len(work))))


def stream(rng: np.random.Generator) -> Array:
    """The state that the moves draw from. numpy's own generator would be slow to compile."""
    return rng.integers(1, _MODULUS, size=1)


def uniform(rng: Array) -> float:
    """Returns a random number strictly between 0 and 1."""
    rng[0] = rng[0] * _MULTIPLIER % _MODULUS
    return rng[0] / _MODULUS


def below(rng: Array, count: int) -> int:
    return int(uniform(rng) * count)


def find_runs(placement: Array, starts: Array) -> int:
    count = 0
    for group in range(len(placement)):
        if group == 0 or placement[group] != placement[group - 1]:
            starts[count] = group
            count += 1
    starts[count] = len(placement)
    return count


def assign(placement: Array, one: int, other: int, device: int) -> None:
    for group in range(min(one, other), max(one, other)):
        placement[group] = device


def border_near(border_table: BorderTable, share: float, rng: Array) -> int:
    """Returns the border nearest to a share of the work or, half the time, a cheaper one nearby."""
    progress, last = border_table.progress, len(border_table.progress) - 1
    border, beyond = 0, last
    while border < beyond:
        middle = (border + beyond) // 2
        border, beyond = (middle + 1, beyond) if progress[middle] < share else (border, middle)
    if border > 0 and share - progress[border - 1] < progress[border] - share:
        border -= 1
    if uniform(rng) < 0.5:
        reach, middle = 1 + below(rng, 1 + last // 64), border
        for other in range(max(middle - reach, 1), min(middle + reach + 1, last)):
            if border_table.traffic[other] < border_table.traffic[border]:
                border = other
    return border


def border_from(border_table: BorderTable, border: int, length: float, rng: Array) -> int:
    """Returns a border about `length` away, and at least one group, in the direction of the length's sign."""
    other = border_near(border_table, border_table.progress[border] + length, rng)
    if length > 0:
        return min(max(other, border + 1), len(border_table.progress) - 1)
    return max(min(other, border - 1), 0)


def run_of(placement: Array, starts: Array, runs: int, device: int, rng: Array) -> int:
    """Returns a random run of the device, or any run if it has none."""
    first = below(rng, runs)
    for step in range(runs):
        if placement[starts[(first + step) % runs]] == device:
            return (first + step) % runs
    return first


def carve(
    border_table: BorderTable, trial: Array, start: int, stop: int, length: float, device: int, rng: Array
) -> float:
    """Gives the device a part of a run, at an end or within. Returns the part's length."""
    one = below(rng, stop - start) + start + (length < 0)
    if uniform(rng) < 0.5:
        one = start if length > 0 else stop
    other = min(max(border_from(border_table, one, length, rng), start), stop)
    assign(trial, one, other, device)
    return abs(border_table.progress[other] - border_table.progress[one])


def change(
    border_table: BorderTable, now: Array, starts: Array, runs: int, move: int, trial: Array, rng: Array
) -> None:
    """Applies one random move to `trial`, which comes as a copy of `now`, whose runs begin at `starts`."""
    devices, progress = len(border_table.loads), border_table.progress
    run = below(rng, runs)
    start, stop, own = starts[run], starts[run + 1], now[starts[run]]
    other = (own + 1 + below(rng, devices - 1)) % devices
    length = np.exp(-_SCALES * uniform(rng)) / devices * (1 if uniform(rng) < 0.5 else -1)
    if move <= SLIDE and runs > 1:
        first = 1 + below(rng, runs - 1)
        last = first if move == SHIFT else min(first + 1 + below(rng, devices), runs - 1)
        for index in range(first, last + 1):
            moved = border_from(border_table, starts[index], length / 2, rng)
            assign(trial, starts[index], moved, now[starts[index] - (length > 0)])
    elif move <= EXCHANGE:
        if runs > 2 and uniform(rng) < 0.5:  # A device nearby can take a branch without a longer way.
            other = now[starts[min(max(run + below(rng, 5) - 2, 0), runs - 1)]]
        given = carve(border_table, trial, start, stop, length, other, rng)
        if move == EXCHANGE:
            back = run_of(now, starts, runs, other, rng)
            given = given if uniform(rng) < 0.5 else -given
            carve(border_table, trial, starts[back], starts[back + 1], given, own, rng)
    elif move == GIVE_RUN:
        assign(trial, start, stop, other)
    elif move == SWAP_RUNS:
        second = (run + 1) % runs if uniform(rng) < 0.5 else below(rng, runs)
        assign(trial, start, stop, now[starts[second]])
        assign(trial, starts[second], starts[second + 1], own)
    elif move == SWAP_DEVICES:
        for group in range(len(now)):
            if now[group] == own or now[group] == other:
                trial[group] = own + other - now[group]
    elif move == DISSOLVE:
        middle = min(max(start + below(rng, 2 * (stop - start + 1)) - (stop - start) // 2, start), stop)
        assign(trial, start, middle, now[max(start - 1, 0)])
        assign(trial, middle, stop, now[min(stop, len(now) - 1)])
    elif move == MOVE_RUN:
        # The runs in between keep their lengths, and so every device its load.
        second = min(max(run + below(rng, 2 * devices + 1) - devices, 0), runs - 1)
        part = (progress[stop] - progress[start]) * min(2 * uniform(rng), 1.0)
        step = 1 if second > run else -1
        near = starts[run + (step > 0)]
        edge = border_near(border_table, progress[near] - step * part, rng)
        for index in range(run + step, second + step, step):
            far = border_near(border_table, progress[starts[index + (step > 0)]] - step * part, rng)
            assign(trial, edge, far, now[starts[index]])
            edge = far
        assign(trial, edge, starts[second + (step > 0)], own)
    else:
        # Some runs shrink, and their devices take the same turns again, forwards or backwards.
        count = min(2 + below(rng, devices), runs)
        run = below(rng, runs - count + 1)
        part, backwards, edge = 0.1 + 0.8 * uniform(rng), uniform(rng) < 0.5, starts[run]
        share = progress[edge]
        for turn in range(2 * count):
            index = run + (2 * count - 1 - turn if backwards and turn >= count else turn % count)
            share += (progress[starts[index + 1]] - progress[starts[index]]) * (
                part if turn < count else 1 - part
            )
            far = (
                max(border_near(border_table, share, rng), edge)
                if turn < 2 * count - 1
                else starts[run + count]
            )
            assign(trial, edge, far, now[starts[index]])
            edge = far


def sum_loads(border_table: BorderTable, placement: Array, starts: Array, runs: int, loads: Array) -> None:
    for device in range(len(loads)):
        loads[device] = 0.0
    for run in range(runs):
        device = placement[starts[run]]
        loads[device] += border_table.loads[device, starts[run + 1]] - border_table.loads[device, starts[run]]


def rebalance(
    border_table: BorderTable, trial: Array, starts: Array, runs: int, scale: Array, rng: Array
) -> None:
    """Stretches each device's runs by its `scale`, and fits them to the graph again."""
    owners, ends, total = border_table.scratch[0], border_table.scratch[1], 0.0
    for run in range(runs):
        owners[run] = trial[starts[run]]
        total += (border_table.progress[starts[run + 1]] - border_table.progress[starts[run]]) * scale[
            trial[starts[run]]
        ]
        ends[run] = total
    edge = 0
    for run in range(runs):
        far = max(border_near(border_table, ends[run] / total, rng), edge) if run < runs - 1 else len(trial)
        assign(trial, edge, far, int(owners[run]))
        edge = far


HELPERS = (
    below,
    find_runs,
    assign,
    border_near,
    border_from,
    run_of,
    carve,
    uniform,
    change,
    sum_loads,
    rebalance,
)
