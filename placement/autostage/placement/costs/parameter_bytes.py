"""The bytes of the parameters that any range of a chain's atoms reads."""

from itertools import pairwise

import numpy as np

from autostage.placement.costs.ranges import Amount, Index, RangeMax, Spans, running_total


class ParameterBytes:
    """Bytes of the parameters that a range of atoms reads, each counted once."""

    def __init__(self, readers: list[list[int]], sizes: list[float], atoms: int) -> None:
        read, read_by_several = np.zeros(atoms), np.zeros(atoms)
        repeats, lifetimes = [], []
        for at, size in zip(readers, sizes, strict=True):
            for atom in at:
                read[atom] += size
            if len(at) > 1 and size:
                read_by_several[at] += size
                repeats += [(first, second, size) for first, second in pairwise(at)]
                lifetimes.append((at[0], at[-1], size))
        self.largest_atom = float(read.max())
        self._largest = RangeMax(read)
        self._read = running_total(read)
        self._read_by_several = running_total(read_by_several)
        self._repeats = Spans(repeats, atoms)
        self._lifetimes = Spans(lifetimes, atoms)

    def within(self, start: Index, stop: Index) -> Amount:
        return self._read[stop] - self._read[start] - self._repeats.within(start, stop)

    def largest(self, start: Index, stop: Index) -> Amount:
        """Returns the most that one atom of the range reads."""
        return self._largest.within(start, stop)

    def read_again(self, start: Index, stop: Index) -> Amount:
        """Returns an upper bound on the bytes that two or more atoms of the range read."""
        repeats = self._repeats.within(start, stop)
        return np.minimum(repeats, self._read_by_several[stop] - self._read_by_several[start] - repeats)

    def also_outside(self, start: Index, stop: Index) -> Amount:
        """Returns the bytes that atoms both inside and outside the range read."""
        several = self._read_by_several[stop] - self._read_by_several[start]
        return several - self._repeats.within(start, stop) - self._lifetimes.within(start, stop)
