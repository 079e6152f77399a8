"""The hot loops that move vertices between devices. See `levels.Level` and `split.Split` for the arrays.

The top load alone gives no credit for relieving any other device, so moves are judged by the devices' total
*strain*, which grows about exponentially with the load.
"""

from typing import Any

from autostage.placement.compiled import Kernel

_PARTNERS = 3
_IDLE_PASSES = 2
_PATIENCE = 8


def _strain(load: float, held: float, room: float, shape: Any) -> float:
    """Its slope is about 1 at the top load. The linear term keeps transfers low on idle devices too."""
    per_top, sharpness, fine, least_fine = shape
    rise = 1 + (load * per_top - 1) * (sharpness * 0.125)
    rise = 0.0 if rise < 0 else 1e9 if rise > 1e9 else rise
    rise *= rise
    rise *= rise
    strain = rise * rise * (1 / sharpness) + 0.02 * load * per_top
    return strain + least_fine + fine * (held - room) if held > room else strain


def _draw(seed: int) -> int:
    """31 random bits, the same whether compiled or not. `bits * n >> 31` is below n."""
    return (seed * 1103515245 + 12345) & 0x7FFFFFFF


def _tally(level: Any, split: Any) -> None:
    """Fills the arrays of `split`, which start as zeros, from its assignment."""
    seconds, size, _, _, first_end, ends, cost = level
    device, load, held, ends_on, burden, members, population, slot = split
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
                burden[ends[end], at] += cost[transfer] * (int(others == 0) - int(others == stop - start - 1))


def _move(vertex: int, away: int, level: Any, split: Any) -> int:
    """Returns the steps taken."""
    _, size, first_transfer, transfers, first_end, ends, cost = level
    device, load, held, ends_on, burden, members, population, slot = split
    home, steps = device[vertex], 4
    load[home] -= burden[vertex, home]
    load[away] += burden[vertex, away]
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
                burden[other, home] += cost[transfer] * (int(here == 0) + int(here == rest))
                burden[other, away] -= cost[transfer] * (int(there == 0) + int(there == rest))
    return steps


def _wander(level: Any, split: Any, room: Any, shape: Any, heats: Any, luck: Any, seed: int) -> int:
    """For each heat, offers each vertex one move or swap, which may add up to heat times luck of strain."""
    seconds, size, first_transfer, transfers, first_end, ends, _ = level
    device, load, held, _, burden, members, population, _ = split
    steps = 0
    for heat in heats:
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
            allowed = heat * luck[seed * len(luck) >> 31]
            limit = allowed + _strain(load[home], held[home], room[home], shape)
            limit += _strain(load[away], held[away], room[away], shape)
            left, left_bytes = load[home] - burden[vertex, home], held[home] - size[vertex]
            joined, joined_bytes = load[away] + burden[vertex, away], held[away] + size[vertex]
            if (
                _strain(left, left_bytes, room[home], shape)
                + _strain(joined, joined_bytes, room[away], shape)
                < limit
            ):
                steps += _move(vertex, away, level, split)
                continue
            cut = burden[vertex, away] - seconds[vertex, away] - burden[vertex, home] + seconds[vertex, home]
            crowded = held[home] > room[home] or held[away] > room[away]
            # One of the two vertices of a good swap adds little to the transfers, so it will have its turn.
            if population[away] == 0 or (cut * shape[0] > allowed and not crowded):
                continue
            for _ in range(_PARTNERS):
                seed = _draw(seed)
                other = members[away, seed * population[away] >> 31]
                steps += 1
                here, there = left_bytes + size[other], joined_bytes - size[other]
                # Transfers between the two can only make the swap worse than this.
                if (
                    _strain(left + burden[other, home], here, room[home], shape)
                    + _strain(joined - burden[other, away], there, room[away], shape)
                    < limit
                ):
                    steps += _move(vertex, away, level, split)
                    good = (
                        _strain(left + burden[other, home], here, room[home], shape)
                        + _strain(joined - burden[other, away], there, room[away], shape)
                        < limit
                    )
                    steps += _move(other if good else vertex, home, level, split)
                    break
    return steps


def _climb(level: Any, split: Any, room: Any, shape: Any, limits: Any, scratch: Any) -> int:
    """Passes after Fiduccia and Mattheyses, until they gain nothing. Returns the steps taken.

    A pass makes the best move from or to the most strained device, even a bad one, and moves no vertex
    twice. After `_PATIENCE` moves without a record it goes back to the record.
    """
    size = level[1]
    device, load, held, _, burden, _, population, _ = split
    allowance, seed = limits
    moved_in, trail, strain = scratch
    steps, idle, turn = 0, 0, 0
    while idle < _IDLE_PASSES and steps < allowance:
        turn += 1
        made, kept, record = 0, 0, 0.0
        while True:
            focus, total = 0, 0.0
            for at in range(len(load)):
                strain[at] = _strain(load[at], held[at], room[at], shape)
                total += strain[at]
                focus = at if strain[at] > strain[focus] else focus
            if made == 0 or total < record * (1 - 1e-9):
                kept, record = made, total
            if made - kept >= _PATIENCE or steps >= allowance:
                break
            seed = _draw(seed)
            # Another opening, or the pass would repeat the last one.
            focus = seed * len(load) >> 31 if made == 0 and idle > 0 else focus
            best, chosen, target = 1e300, -1, 0
            for vertex in range(len(device)):
                home = device[vertex]
                if moved_in[vertex] == turn:
                    continue
                relief = strain[home] - _strain(
                    load[home] - burden[vertex, home], held[home] - size[vertex], room[home], shape
                )
                for at in range(0 if home == focus else focus, len(load) if home == focus else focus + 1):
                    after = _strain(load[at] + burden[vertex, at], held[at] + size[vertex], room[at], shape)
                    if after - strain[at] - relief < best and at != home:
                        best, chosen, target = after - strain[at] - relief, vertex, at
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
wander, climb = Kernel(_wander, _strain, _draw, _move), Kernel(_climb, _strain, _draw, _move)
