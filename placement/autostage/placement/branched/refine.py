"""Local refinement in the manner of Fiduccia and Mattheyses.

A pass makes one move after another, even at a loss, and locks the groups that it has moved. It ends by going
back to the best placement on its way. Gains come from playing the step, which is too dear to do for every
move: each turn draws a few, and plays only those whose loads leave them a chance.
"""

import numpy as np

from autostage.placement.branched import list_schedule, moves
from autostage.placement.branched.chunking import BACKWARD, FORWARD, Array, Chunks, Tables, cost, divide
from autostage.placement.branched.groups import Indices
from autostage.placement.branched.list_schedule import Rule, faults, play
from autostage.placement.branched.task import NO_PASSES, Task
from autostage.placement.compiled import Kernel

SETTINGS = np.array([0.3, 30, 12, 0.01, 0.1])


def _outlook(tables: Tables, chunks: Chunks, count: int, times: Array) -> tuple[float, float]:
    """A time that the step cannot beat, and a smooth measure of its heaviest loads."""
    devices = len(chunks.devices)
    first = times[count:]
    for device in range(devices):
        first[device] = np.inf
    for chunk in range(count):
        start = 0.0
        for edge in range(chunks.first_edge[chunk], chunks.first_edge[chunk + 1]):
            start = max(start, times[chunks.ends[edge, 0]] + chunks.transfer[edge, 0])
        times[chunk] = start + chunks.seconds[chunk, 0]
        first[chunks.device[chunk]] = min(first[chunks.device[chunk]], start)
    bound = powers = 0.0
    for device in range(devices):
        if first[device] < np.inf:
            load = tables.microbatches * (chunks.devices[device, FORWARD] + chunks.devices[device, BACKWARD])
            load += first[device]
            bound, load = max(bound, load), load * load
            load *= load
            powers += load * load
    return bound, np.sqrt(np.sqrt(np.sqrt(powers / devices)))


def _refine(
    tables: Tables, placement: Array, chunks: Chunks, rule: Rule, passes: Array, draws: Array, settings: Array
) -> tuple[float, int]:
    smoothing, turn_length, patience, tolerance, optimism = (
        settings[0],
        settings[1],
        settings[2],
        settings[3],
        settings[4],
    )
    groups, devices = len(placement), len(chunks.devices)
    rows, times = np.zeros((6, groups + 1), np.int64), np.zeros(groups + devices)
    current, trial, chosen, kept, starts, locked = (
        rows[0, :groups],
        rows[1, :groups],
        rows[2, :groups],
        rows[3, :groups],
        rows[4],
        rows[5],
    )
    for group in range(groups):
        current[group] = placement[group]
    fastest = best = now = gap = np.inf
    chosen_score, chosen_gap, drawn, losses, count, played = np.inf, 0.0, 0, 0, 0, 0
    for index in range(len(draws)):
        for group in range(groups):
            trial[group] = current[group]
        if index:
            moves.change(trial, starts, count, devices, draws[index])
        changed = blocked = 0
        for group in range(groups):
            changed += trial[group] != current[group]
            blocked += trial[group] != current[group] and locked[group]
        if index and (blocked or not changed):
            continue
        trial_count = divide(tables, trial, chunks)
        cost(tables, chunks, trial_count)
        bound, smooth = _outlook(tables, chunks, trial_count, times)
        factor = faults(tables, chunks, trial_count)
        limit = min(chosen_score, best * (1 + tolerance))
        if not index or (max(bound, smooth + gap - optimism * gap) + smoothing * smooth) * factor < limit:
            seconds = play(tables, chunks, trial_count, rule, passes)
            played += 1
            if seconds * factor < fastest:
                fastest = seconds * factor
                for group in range(groups):
                    placement[group] = trial[group]
            if (score := (seconds + smoothing * smooth) * factor) < limit:
                chosen_score, chosen_gap = score, seconds - smooth
                for group in range(groups):
                    chosen[group] = trial[group]
        drawn += 1
        if chosen_score >= now and drawn < turn_length:
            continue
        improves = chosen_score < best
        losses = 0 if improves else losses + 1
        if improves:
            best, best_gap = chosen_score, chosen_gap
        ends = losses >= patience
        if chosen_score < np.inf or ends:
            for group in range(groups):
                locked[group] = (
                    not ends
                    and not improves
                    and (locked[group] or (chosen_score > now and chosen[group] != current[group]))
                )
                current[group] = kept[group] if ends else chosen[group]
                if improves:
                    kept[group] = chosen[group]
            now, gap = (best, best_gap) if ends else (chosen_score, chosen_gap)
            count = divide(tables, current, chunks)
            for chunk in range(count + 1):
                starts[chunk] = chunks.start[chunk]
        chosen_score, drawn, losses = np.inf, 0, 0 if ends else losses
    return fastest, played


_refined = Kernel(_refine, _outlook, *moves.HELPERS, *list_schedule.HELPERS)


def refined(task: Task, placement: Indices, tries: int, rng: np.random.Generator) -> tuple[float, Indices]:
    """The fastest placement met in so many tries, after its seconds."""
    placement, draws = np.array(placement, dtype=np.int64), rng.random((tries + 1, moves.DRAWS))
    steps = len(draws) * task.judging_steps / 2
    seconds, played = _refined(
        steps, task.tables, placement, task.chunks, task.rule, NO_PASSES, draws, SETTINGS
    )
    return seconds, placement
