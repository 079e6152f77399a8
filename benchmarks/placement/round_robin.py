"""The annealer's fresh starts, in the arrays that numba compiles."""

import numpy as np

from autostage.placement.placers.learned.local_search.chunking import Array
from autostage.placement.placers.learned.local_search.moves import (
    BorderTable,
    assign,
    below,
    border_near,
    uniform,
)

_MAX_ROUNDS = 5


def assign_round_robin(border_table: BorderTable, trial: Array, rng: Array) -> None:
    """Gives runs of groups to the devices in turn, for a few rounds, in proportion to their speed."""
    devices, rounds = len(border_table.loads), 1 + below(rng, _MAX_ROUNDS)
    order = np.arange(devices)
    if uniform(rng) < 0.5:
        for index in range(devices):
            other = below(rng, index + 1)
            order[index], order[other] = order[other], order[index]
    offset, direction = below(rng, devices), 1 if uniform(rng) < 0.5 else -1
    turning, unevenness, noise = below(rng, 3) / 2, 2 * uniform(rng), uniform(rng) ** 2
    owners, lengths, sums = (
        np.empty(rounds * devices, np.int64),
        np.empty(rounds * devices),
        np.zeros(devices),
    )
    for number in range(rounds):
        size = np.exp(unevenness * uniform(rng))
        for turn in range(devices):
            device = order[(offset + (turn if direction > 0 else devices - 1 - turn)) % devices]
            owners[number * devices + turn] = device
            lengths[number * devices + turn] = size * np.exp(noise * uniform(rng))
            sums[device] += lengths[number * devices + turn]
        direction = -direction if uniform(rng) < turning else direction
    pace = 1 / (1 / border_table.loads[:, -1]).sum()
    edge, wanted = 0, 0.0
    for run in range(len(owners)):
        wanted += lengths[run] / sums[owners[run]] * pace / border_table.loads[owners[run], -1]
        far = max(border_near(border_table, wanted, rng), edge) if run < len(owners) - 1 else len(trial)
        assign(trial, edge, far, owners[run])
        edge = far
