"""Finds the values that pass between ranges of consecutive ops, wherever a graph is cut."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from autostage.placement.costs.chain import Chain, CutTraffic


class ValueReads:
    """Every read of an op's output, and the op whose chunk sends it: its maker, or its last overwriter."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        ops, holder, rows = chain.graph.ops, dict[int, int](), []
        for index, op in enumerate(ops):
            rows += [(index, holder.get(read, read), read) for read in {*op.inputs, *op.overwrites}]
            holder.update(dict.fromkeys(op.overwrites, index))
        self._reads = np.array(rows, dtype=np.int64).reshape(-1, 3)
        self._bytes = np.array([op.cut_bytes for op in ops], dtype=float)
        self._needs_grad = np.array([op.needs_grad for op in ops])

    def between(self, positions: Sequence[int] | NDArray[np.int64]) -> NDArray[np.int64]:
        """Sorted rows of reading range, sending range and op, for the ranges between these positions."""
        ranges = np.searchsorted(self.chain.op_index[positions], self._reads[:, :2], side="right") - 1
        rows = np.column_stack([ranges, self._reads[:, 2]])
        return np.unique(rows[ranges[:, 0] != ranges[:, 1]], axis=0)

    def sizes(self, ops: NDArray[np.int64], samples: int) -> CutTraffic:
        """Returns the traffic of each op's output, as arrays."""
        output_bytes = self._bytes[ops] @ (1, samples)
        return CutTraffic(output_bytes, output_bytes * self._needs_grad[ops], np.ones(len(ops)))
