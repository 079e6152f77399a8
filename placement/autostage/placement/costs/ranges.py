"""Constant-time totals and maxima over ranges. Bounds may be arrays, which broadcast."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Amount = Any
"""A float, or an array of them with one entry for each range that was asked about."""
Index = Any
"""An int, or an array of them."""

_MAX_TABLE_SIDE = 1024


def running_total(values: NDArray[Any]) -> NDArray[np.float64]:
    """Entry i is the sum of the first i values."""
    return np.concatenate([np.zeros((1, *values.shape[1:])), np.cumsum(values, axis=0, dtype=float)])


class RangeMax:
    """A sparse table, which gives the maximum of any range in constant time."""

    def __init__(self, values: NDArray[Any], longest: int | None = None) -> None:
        """`longest` is the most items that a range may have, if that is fewer than all."""
        levels, longest = [values], longest or len(values)
        while 2 ** len(levels) <= longest:
            half = 2 ** (len(levels) - 1)
            levels.append(np.maximum(levels[-1], np.concatenate([levels[-1][half:], np.zeros(half)])))
        self._levels = np.pad(np.array(levels), ((0, 0), (0, 1))).ravel()
        self._width = len(values) + 1
        self._level_of = np.log2(np.maximum(np.arange(longest + 1), 1)).astype(int)

    def within(self, start: Index, stop: Index, offset: Index = 0) -> Amount:
        """`offset` moves the range."""
        level = self._level_of[np.maximum(stop - start, 0)]
        row = level * self._width
        return np.maximum(
            self._levels[row + start + offset], self._levels[row + stop - (1 << level) + offset]
        )


class Spans:
    """Sums the weights of the spans that lie wholly within a range."""

    def __init__(self, spans: list[tuple[int, int, float]], items: int) -> None:
        table = np.array(spans, dtype=float).reshape(-1, 3)
        first, last = table[:, 0].astype(int), table[:, 1].astype(int)
        if len(np.unique(table[:, :2])) > _MAX_TABLE_SIDE:
            # Widening spans to a grid bounds the table. Some then go uncounted at a range's ends.
            grid = -(-items // _MAX_TABLE_SIDE)
            first, last = first // grid * grid, np.minimum(last // grid * grid + grid, items) - 1
        firsts, rows = np.unique(first, return_inverse=True)
        lasts, columns = np.unique(last, return_inverse=True)
        weights = np.zeros((len(firsts) + 1, len(lasts) + 1))
        np.add.at(weights, (rows, columns + 1), table[:, 2])
        self._totals = weights[::-1].cumsum(axis=0)[::-1].cumsum(axis=1)
        self._row = np.searchsorted(firsts, np.arange(items + 1))
        self._column = np.searchsorted(lasts, np.arange(items + 1))

    def within(self, start: Index, stop: Index) -> Amount:
        return self._totals[self._row[start], self._column[stop]]
