"""Random changes to a placement, in the arrays that numba compiles.

A *run* is a longest stretch of groups on one device. Lengths are shares of the whole graph's work.
"""

from typing import NamedTuple

import numpy as np

from autostage.placement.branched.chunking import BACKWARD, FORWARD, Array
from autostage.placement.branched.task import Task

SHIFT, SLIDE, CARVE, EXCHANGE, GIVE_RUN, SWAP_RUNS, SWAP_DEVICES, DISSOLVE, MOVE_RUN, FOLD = range(10)
_IDLE_SHARE = 0.05
"""Of the length, spread evenly over the groups, so that those with no work can be hit too."""
_MULTIPLIER, _MODULUS = 48271, 2**31 - 1
"""Park and Miller's."""
_SCALES = 4.0
"""Lengths range from a device's share down to e to the minus this of it."""


class Line(NamedTuple):
    """For each border between groups."""

    progress: Array
    traffic: Array
    loads: Array
    """A row for each device: its seconds for all the groups before."""
    scratch: Array


def line_of(task: Task) -> Line:
    totals, chain = task.tables.totals, task.candidate.chain
    loads = totals[:, :, FORWARD] + totals[:, :, BACKWARD]
    work = (loads / np.maximum(loads[:, -1:], 1e-30)).mean(axis=0)
    progress = (1 - _IDLE_SHARE) * work + np.linspace(0, _IDLE_SHARE, len(work))
    traffic = chain.cut(task.groups.positions, task.candidate.shape.micro_batch_size).output_bytes
    return Line(progress, np.ascontiguousarray(traffic, dtype=float), loads, np.zeros((2, len(work))))


def stream(rng: np.random.Generator) -> Array:
    """The state that the moves draw from. numpy's own generator would be slow to compile."""
    return rng.integers(1, _MODULUS, size=1)


def uniform(rng: Array) -> float:
    """Between 0 and 1, never either."""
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


def paint(placement: Array, one: int, other: int, device: int) -> None:
    for group in range(min(one, other), max(one, other)):
        placement[group] = device


def border_near(line: Line, share: float, rng: Array) -> int:
    """Half of the time it looks around for one with less traffic."""
    progress, last = line.progress, len(line.progress) - 1
    border, beyond = 0, last
    while border < beyond:
        middle = (border + beyond) // 2
        border, beyond = (middle + 1, beyond) if progress[middle] < share else (border, middle)
    if border > 0 and share - progress[border - 1] < progress[border] - share:
        border -= 1
    if uniform(rng) < 0.5:
        reach, middle = 1 + below(rng, 1 + last // 64), border
        for other in range(max(middle - reach, 1), min(middle + reach + 1, last)):
            if line.traffic[other] < line.traffic[border]:
                border = other
    return border


def border_from(line: Line, border: int, length: float, rng: Array) -> int:
    """At least one group away, in the direction of the length's sign."""
    other = border_near(line, line.progress[border] + length, rng)
    if length > 0:
        return min(max(other, border + 1), len(line.progress) - 1)
    return max(min(other, border - 1), 0)


def run_of(placement: Array, starts: Array, runs: int, device: int, rng: Array) -> int:
    """One of the device's, or any if it has none."""
    first = below(rng, runs)
    for step in range(runs):
        if placement[starts[(first + step) % runs]] == device:
            return (first + step) % runs
    return first


def carve(line: Line, trial: Array, start: int, stop: int, length: float, device: int, rng: Array) -> float:
    """Gives the device a part of a run, at an end or within. Returns the part's length."""
    one = below(rng, stop - start) + start + (length < 0)
    if uniform(rng) < 0.5:
        one = start if length > 0 else stop
    other = min(max(border_from(line, one, length, rng), start), stop)
    paint(trial, one, other, device)
    return abs(line.progress[other] - line.progress[one])


def change(line: Line, now: Array, starts: Array, runs: int, move: int, trial: Array, rng: Array) -> None:
    """`trial` comes as a copy of `now`, whose runs begin at `starts`."""
    devices, progress = len(line.loads), line.progress
    run = below(rng, runs)
    start, stop, own = starts[run], starts[run + 1], now[starts[run]]
    other = (own + 1 + below(rng, devices - 1)) % devices
    length = np.exp(-_SCALES * uniform(rng)) / devices * (1 if uniform(rng) < 0.5 else -1)
    if move <= SLIDE and runs > 1:
        first = 1 + below(rng, runs - 1)
        last = first if move == SHIFT else min(first + 1 + below(rng, devices), runs - 1)
        for index in range(first, last + 1):
            moved = border_from(line, starts[index], length / 2, rng)
            paint(trial, starts[index], moved, now[starts[index] - (length > 0)])
    elif move <= EXCHANGE:
        if runs > 2 and uniform(rng) < 0.5:  # A device nearby can take a branch without a longer way.
            other = now[starts[min(max(run + below(rng, 5) - 2, 0), runs - 1)]]
        given = carve(line, trial, start, stop, length, other, rng)
        if move == EXCHANGE:
            back = run_of(now, starts, runs, other, rng)
            given = given if uniform(rng) < 0.5 else -given
            carve(line, trial, starts[back], starts[back + 1], given, own, rng)
    elif move == GIVE_RUN:
        paint(trial, start, stop, other)
    elif move == SWAP_RUNS:
        second = (run + 1) % runs if uniform(rng) < 0.5 else below(rng, runs)
        paint(trial, start, stop, now[starts[second]])
        paint(trial, starts[second], starts[second + 1], own)
    elif move == SWAP_DEVICES:
        for group in range(len(now)):
            if now[group] == own or now[group] == other:
                trial[group] = own + other - now[group]
    elif move == DISSOLVE:
        middle = min(max(start + below(rng, 2 * (stop - start + 1)) - (stop - start) // 2, start), stop)
        paint(trial, start, middle, now[max(start - 1, 0)])
        paint(trial, middle, stop, now[min(stop, len(now) - 1)])
    elif move == MOVE_RUN:
        # The runs in between keep their lengths, and so every device its load.
        second = min(max(run + below(rng, 2 * devices + 1) - devices, 0), runs - 1)
        part = (progress[stop] - progress[start]) * min(2 * uniform(rng), 1.0)
        step = 1 if second > run else -1
        near = starts[run + (step > 0)]
        edge = border_near(line, progress[near] - step * part, rng)
        for index in range(run + step, second + step, step):
            far = border_near(line, progress[starts[index + (step > 0)]] - step * part, rng)
            paint(trial, edge, far, now[starts[index]])
            edge = far
        paint(trial, edge, starts[second + (step > 0)], own)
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
            far = max(border_near(line, share, rng), edge) if turn < 2 * count - 1 else starts[run + count]
            paint(trial, edge, far, now[starts[index]])
            edge = far


def sum_loads(line: Line, placement: Array, starts: Array, runs: int, loads: Array) -> None:
    for device in range(len(loads)):
        loads[device] = 0.0
    for run in range(runs):
        device = placement[starts[run]]
        loads[device] += line.loads[device, starts[run + 1]] - line.loads[device, starts[run]]


def rebalance(line: Line, trial: Array, starts: Array, runs: int, scale: Array, rng: Array) -> None:
    """Stretches each device's runs by its `scale`, and fits them to the graph again."""
    owners, ends, total = line.scratch[0], line.scratch[1], 0.0
    for run in range(runs):
        owners[run] = trial[starts[run]]
        total += (line.progress[starts[run + 1]] - line.progress[starts[run]]) * scale[trial[starts[run]]]
        ends[run] = total
    edge = 0
    for run in range(runs):
        far = max(border_near(line, ends[run] / total, rng), edge) if run < runs - 1 else len(trial)
        paint(trial, edge, far, int(owners[run]))
        edge = far


HELPERS = (
    below,
    find_runs,
    paint,
    border_near,
    border_from,
    run_of,
    carve,
    uniform,
    change,
    sum_loads,
    rebalance,
)
