"""Dynamic programming over a chain: the cuts that make the heaviest chunk as light as it can be."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Loads = NDArray[np.float64]


def balance(loads: Sequence[Loads]) -> list[int] | None:
    """Returns the choice at each border, both ends included, or None if every split is forbidden.

    `loads[c][i, j]` is chunk c's load if it starts at choice i and stops at choice j; inf forbids it.
    Of the splits with the least maximum, the most even one is returned.
    """
    heaviest, _ = _sweep(loads, np.maximum)
    if not np.isfinite(heaviest):
        return None
    return _sweep([np.where(load <= heaviest, load * load, np.inf) for load in loads], np.add)[1]


def _sweep(loads: Sequence[Loads], combine: Callable[[Loads, Loads], Loads]) -> tuple[float, list[int]]:
    best = np.zeros(len(loads[0]))
    came_from = []
    for load in loads:
        totals = combine(best[:, None], load)
        came_from.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    path = [int(best.argmin())]
    for starts in reversed(came_from):
        path.append(int(starts[path[-1]]))
    return float(best.min()), path[::-1]
