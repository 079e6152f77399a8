"""Passes load from one device to another by shifting few borders, in the arrays that numba compiles.

Stretching every run would move borders that lie well. Here each device on a shortest path from the most
loaded to the least hands its excess to the next.
"""

from autostage.placement.placers.learned.local_search.chunking import Array, CostTables
from autostage.placement.placers.learned.local_search.moves import (
    BorderTable,
    assign,
    below,
    find_runs,
    uniform,
)

_MOST_PATHS = 3
_TRAFFIC_WEIGHT = 2.0
"""The most that a border's transfer counts, once in a step, beside the load that is left uneven."""


def find_path(
    trial: Array, starts: Array, runs: int, fixed: int, over: int, under: int, paths: Array, rng: Array
) -> bool:
    """Finds a shortest path of neighbouring runs from device `over` to `under`. Returns whether there is one.

    `paths` gets each device's hops to `under`, and the run at whose start its first hop is.
    """
    hops, via = paths[0], paths[1]
    for device in range(len(hops)):
        hops[device] = -1
    hops[under] = 0
    for hop in range(len(hops) - 1):
        run, step = below(rng, runs - 1), 1 if uniform(rng) < 0.5 else runs - 2
        for _ in range(runs - 1):
            run = (run + step) % (runs - 1)
            for side in range(2):
                near, far = trial[starts[run + side]], trial[starts[run + 1 - side]]
                if hops[near] == hop and hops[far] < 0 and starts[run + 1] != fixed:
                    hops[far], via[far] = hop + 1, run + 1
        if hops[over] >= 0:
            return True
    return False


def border_shedding(
    border_table: BorderTable, device: int, border: int, end: int, load: float, price: float
) -> int:
    """Returns the border up to `end` that best takes `load` off the device. `price` is the cost of a byte."""
    best, least, step = border, abs(load) + price * border_table.traffic[border], 1 if end > border else -1
    for other in range(border + step, end + step, step):
        miss = abs(border_table.loads[device, other] - border_table.loads[device, border]) - load
        if miss > least:
            break
        if abs(miss) + price * border_table.traffic[other] < least:
            best, least = other, abs(miss) + price * border_table.traffic[other]
    return best


def level(
    tables: CostTables,
    border_table: BorderTable,
    trial: Array,
    starts: Array,
    excess: Array,
    fixed: int,
    paths: Array,
    rng: Array,
) -> None:
    """Evens out each device's `excess` load. The border `fixed` stays where it is."""
    devices, mean = len(excess), 0.0
    weight = _TRAFFIC_WEIGHT * uniform(rng) / tables.microbatches
    for device in range(devices):
        mean += excess[device] / devices
    for _ in range(1 + below(rng, _MOST_PATHS)):
        runs, over, under = find_runs(trial, starts), 0, 0
        for device in range(devices):
            over = device if excess[device] > excess[over] else over
            under = device if excess[device] < excess[under] else under
        if runs < 2 or not find_path(trial, starts, runs, fixed, over, under, paths, rng):
            return
        giver, keeps = over, max(mean, (excess[over] + excess[under]) / 2)
        while giver != under:
            run = paths[1, giver]
            border = starts[run]
            if not starts[run - 1] < border < starts[run + 1]:
                break
            is_before = trial[border - 1] == giver
            taker, end = (
                (trial[border], starts[run - 1]) if is_before else (trial[border - 1], starts[run + 1])
            )
            price = weight * tables.seconds_per_byte[giver, taker]
            moved = starts[run] = border_shedding(
                border_table, giver, border, end, excess[giver] - keeps, price
            )
            if moved == border:
                break
            assign(trial, border, moved, taker)
            excess[giver] -= abs(border_table.loads[giver, moved] - border_table.loads[giver, border])
            excess[taker] += abs(border_table.loads[taker, moved] - border_table.loads[taker, border])
            giver, keeps = taker, mean


HELPERS = (find_path, border_shedding, level)
