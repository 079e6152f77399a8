"""The annealer's fresh starts, in the arrays that numba compiles."""

import numpy as np

from autostage.placement.branched.chunking import Array
from autostage.placement.branched.moves import Line, below, border_near, paint, uniform

_MOST_LAPS = 5


def lay_laps(line: Line, trial: Array, rng: Array) -> None:
    """Starts afresh: the graph goes round the devices a few times, and each gets its share by speed."""
    devices, laps = len(line.loads), 1 + below(rng, _MOST_LAPS)
    order = np.arange(devices)
    if uniform(rng) < 0.5:
        for index in range(devices):
            other = below(rng, index + 1)
            order[index], order[other] = order[other], order[index]
    offset, direction = below(rng, devices), 1 if uniform(rng) < 0.5 else -1
    turning, unevenness, noise = below(rng, 3) / 2, 2 * uniform(rng), uniform(rng) ** 2
    owners, lengths, sums = np.empty(laps * devices, np.int64), np.empty(laps * devices), np.zeros(devices)
    for lap in range(laps):
        size = np.exp(unevenness * uniform(rng))
        for turn in range(devices):
            device = order[(offset + (turn if direction > 0 else devices - 1 - turn)) % devices]
            owners[lap * devices + turn] = device
            lengths[lap * devices + turn] = size * np.exp(noise * uniform(rng))
            sums[device] += lengths[lap * devices + turn]
        direction = -direction if uniform(rng) < turning else direction
    pace = 1 / (1 / line.loads[:, -1]).sum()
    edge, wanted = 0, 0.0
    for run in range(len(owners)):
        wanted += lengths[run] / sums[owners[run]] * pace / line.loads[owners[run], -1]
        far = max(border_near(line, wanted, rng), edge) if run < len(owners) - 1 else len(trial)
        paint(trial, edge, far, owners[run])
        edge = far
