"""The hot loops that move vertices between devices. `GraphLevel` and `LevelAssignment` have the arrays.

The highest load alone gives no credit for relieving any other device, so moves are judged by the devices'
total *penalty*, which grows about exponentially with the load.
"""

from typing import Any

from autostage.placement.jit import Kernel

_PARTNERS = 3
_IDLE_PASSES = 2
_PATIENCE = 8


def _penalty(load: float, held: float, room: float, coefficients: Any) -> float:
    """Its slope is about 1 at the highest load. The linear term keeps transfers low on idle devices too."""
    per_top, sharpness, overflow_weight, overflow_base = coefficients
    rise = 1 + (load * per_top - 1) * (sharpness * 0.125)
    rise = 0.0 if rise < 0 else 1e9 if rise > 1e9 else rise
    rise *= rise
    rise *= rise
    penalty = rise * rise * (1 / sharpness) + 0.02 * load * per_top
    return penalty + overflow_base + overflow_weight * (held - room) if held > room else penalty


def _draw(seed: int) -> int:
    """31 random bits, the same whether compiled or not. `bits * n >> 31` is below n."""
    return (seed * 1103515245 + 12345) & 0x7FFFFFFF


def _tally(level: Any, split: Any) -> None:
    """Fills the arrays of `split`, which start as zeros, from its assignment."""
    seconds, size, _, _, first_end, ends, cost = level
    device, load, held, ends_on, added_load, members, population, slot = split
    for vertex in range(len(device)):
        at = device[vertex]
        load[at] += seconds[vertex, at]
        held[at] += size[vertex]
        members[at, population[at]], slot[vertex] = vertex, population[at]
        population[at] += 1
    for transfer in range(len(cost)):
        start, stop = first_end[transfer], first_end[transfer + 1]
        for end in range(start, stop):
            ends_on[transfer, device[ends[end]]] += 1
        for at in range(len(load)):
            if 0 < ends_on[transfer, at] < stop - start:
                load[at] += cost[transfer]
            for end in range(start, stop):
                others = ends_on[transfer, at] - (device[ends[end]] == at)
                added_load[ends[end], at] += cost[transfer] * (
                    int(others == 0) - int(others == stop - start - 1)
                )


def _move(vertex: int, away: int, level: Any, split: Any) -> int:
    """Returns the steps taken."""
    _, size, first_transfer, transfers, first_end, ends, cost = level
    device, load, held, ends_on, added_load, members, population, slot = split
    home, steps = device[vertex], 4
    load[home] -= added_load[vertex, home]
    load[away] += added_load[vertex, away]
    held[home] -= size[vertex]
    held[away] += size[vertex]
    population[home] -= 1
    last = members[home, population[home]]
    members[home, slot[vertex]], slot[last] = last, slot[vertex]
    members[away, population[away]], slot[vertex], device[vertex] = vertex, population[away], away
    population[away] += 1
    for at in range(first_transfer[vertex], first_transfer[vertex + 1]):
        transfer = transfers[at]
        start, stop = first_end[transfer], first_end[transfer + 1]
        left, met, rest = ends_on[transfer, home] - 1, ends_on[transfer, away], stop - start - 2
        ends_on[transfer, home], ends_on[transfer, away] = left, met + 1
        steps += 1
        if 1 < left < rest and 1 < met < rest:
            continue
        steps += (stop - start) // 2
        for end in range(start, stop):
            other = ends[end]
            if other != vertex:
                here, there = left - (device[other] == home), met - (device[other] == away)
                added_load[other, home] += cost[transfer] * (int(here == 0) + int(here == rest))
                added_load[other, away] -= cost[transfer] * (int(there == 0) + int(there == rest))
    return steps


def _anneal(
    level: Any, split: Any, room: Any, coefficients: Any, temperatures: Any, noise: Any, seed: int
) -> int:
    """At each temperature, offers each vertex one move or swap, accepted by the rule of Metropolis."""
    seconds, size, first_transfer, transfers, first_end, ends, _ = level
    device, load, held, _, added_load, members, population, _ = split
    steps = 0
    for temperature in temperatures:
        steps += len(device)
        for vertex in range(len(device)):
            home, seed = device[vertex], _draw(seed)
            away, degree = home, first_transfer[vertex + 1] - first_transfer[vertex]
            if degree > 0:
                transfer = transfers[first_transfer[vertex] + (seed * degree >> 31)]
                start, seed = first_end[transfer], _draw(seed)
                away = device[ends[start + (seed * (first_end[transfer + 1] - start) >> 31)]]
            seed = _draw(seed)
            other = seed * (len(load) - 1) >> 31
            away = other + (other >= home) if away == home else away
            seed = _draw(seed)
            allowed = temperature * noise[seed * len(noise) >> 31]
            limit = allowed + _penalty(load[home], held[home], room[home], coefficients)
            limit += _penalty(load[away], held[away], room[away], coefficients)
            left, left_bytes = load[home] - added_load[vertex, home], held[home] - size[vertex]
            joined, joined_bytes = load[away] + added_load[vertex, away], held[away] + size[vertex]
            if (
                _penalty(left, left_bytes, room[home], coefficients)
                + _penalty(joined, joined_bytes, room[away], coefficients)
                < limit
            ):
                steps += _move(vertex, away, level, split)
                continue
            cut = (
                added_load[vertex, away]
                - seconds[vertex, away]
                - added_load[vertex, home]
                + seconds[vertex, home]
            )
            crowded = held[home] > room[home] or held[away] > room[away]
            # One of the two vertices of a good swap adds little to the transfers, so it will have its turn.
            if population[away] == 0 or (cut * coefficients[0] > allowed and not crowded):
                continue
            for _ in range(_PARTNERS):
                seed = _draw(seed)
                other = members[away, seed * population[away] >> 31]
                steps += 1
                here, there = left_bytes + size[other], joined_bytes - size[other]
                # Transfers between the two can only make the swap worse than this.
                if (
                    _penalty(left + added_load[other, home], here, room[home], coefficients)
                    + _penalty(joined - added_load[other, away], there, room[away], coefficients)
                    < limit
                ):
                    steps += _move(vertex, away, level, split)
                    good = (
                        _penalty(left + added_load[other, home], here, room[home], coefficients)
                        + _penalty(joined - added_load[other, away], there, room[away], coefficients)
                        < limit
                    )
                    steps += _move(other if good else vertex, home, level, split)
                    break
    return steps


def _fm_passes(level: Any, split: Any, room: Any, coefficients: Any, limits: Any, scratch: Any) -> int:
    """Passes after Fiduccia and Mattheyses, until they gain nothing. Returns the steps taken.

    A pass makes the best move from or to the device with the highest penalty, even a bad one, and moves no
    vertex twice. After `_PATIENCE` moves without a record it goes back to the record.
    """
    size = level[1]
    device, load, held, _, added_load, _, population, _ = split
    max_steps, seed = limits
    moved_in, trail, penalty = scratch
    steps, idle, turn = 0, 0, 0
    while idle < _IDLE_PASSES and steps < max_steps:
        turn += 1
        made, kept, record = 0, 0, 0.0
        while True:
            focus, total = 0, 0.0
            for at in range(len(load)):
                penalty[at] = _penalty(load[at], held[at], room[at], coefficients)
                total += penalty[at]
                focus = at if penalty[at] > penalty[focus] else focus
            if made == 0 or total < record * (1 - 1e-9):
                kept, record = made, total
            if made - kept >= _PATIENCE or steps >= max_steps:
                break
            seed = _draw(seed)
            # Start elsewhere, or the pass would repeat the last one.
            focus = seed * len(load) >> 31 if made == 0 and idle > 0 else focus
            best, chosen, target = 1e300, -1, 0
            for vertex in range(len(device)):
                home = device[vertex]
                if moved_in[vertex] == turn:
                    continue
                relief = penalty[home] - _penalty(
                    load[home] - added_load[vertex, home], held[home] - size[vertex], room[home], coefficients
                )
                for at in range(0 if home == focus else focus, len(load) if home == focus else focus + 1):
                    after = _penalty(
                        load[at] + added_load[vertex, at], held[at] + size[vertex], room[at], coefficients
                    )
                    if after - penalty[at] - relief < best and at != home:
                        best, chosen, target = after - penalty[at] - relief, vertex, at
            steps += (len(device) + population[focus] * len(load)) // 2 + len(load)
            if chosen < 0:
                break
            moved_in[chosen], trail[made, 0], trail[made, 1] = turn, chosen, device[chosen]
            made += 1
            steps += _move(chosen, target, level, split)
        while made > kept:
            made -= 1
            steps += _move(trail[made, 0], trail[made, 1], level, split)
        idle = 0 if kept else idle + 1
    return steps


tally = Kernel(_tally)
anneal, fm_passes = Kernel(_anneal, _penalty, _draw, _move), Kernel(_fm_passes, _penalty, _draw, _move)
