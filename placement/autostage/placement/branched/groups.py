"""Merges a graph's ops into fewer groups, and finds the values that pass between them.

A group is a run of the ops in their order, so no merge can make a cycle.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from autostage.placement.costs.chain import Chain, Cut
from autostage.placement.hardware.device import Device

Indices = NDArray[np.int64]

_WEIGHT_PART = 0.25
"""How much a group's share of the weights counts beside its share of the time."""


class Values:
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

    def between(self, positions: Sequence[int] | Indices) -> Indices:
        """Sorted rows of reading run, sending run and op, for the runs between these positions."""
        runs = np.searchsorted(self.chain.op_index[positions], self._reads[:, :2], side="right") - 1
        rows = np.column_stack([runs, self._reads[:, 2]])
        return np.unique(rows[runs[:, 0] != runs[:, 1]], axis=0)

    def sizes(self, ops: Indices, samples: int) -> Cut:
        """An entry for each op."""
        output_bytes = self._bytes[ops] @ (1, samples)
        return Cut(output_bytes, output_bytes * self._needs_grad[ops], np.ones(len(ops)))


@dataclass(frozen=True, eq=False)
class Groups:
    values: Values
    positions: Indices
    """Where each group starts in the chain, and where the last one stops."""

    @property
    def count(self) -> int:
        return len(self.positions) - 1

    @cached_property
    def reads(self) -> Indices:
        return self.values.between(self.positions)

    @cached_property
    def edges(self) -> Indices:
        """Rows of sender and reader, by rising reader."""
        return np.unique(self.reads[:, :2], axis=0)[:, ::-1]

    @cached_property
    def follows(self) -> NDArray[np.bool_]:
        """Whether the row's group needs the column's, or is it."""
        follows = np.eye(self.count, dtype=bool)
        for sender, reader in self.edges.tolist():
            follows[reader] |= follows[sender]
        return follows

    def holding(self, finer: "Groups") -> Indices:
        """For each of the finer groups, the one of these in which it starts."""
        return np.searchsorted(self.positions, finer.positions[:-1], side="right") - 1

    def merged(self, most: int, device: Device, samples: int, kept: Sequence[int] = ()) -> "Groups":
        """Light neighbours go first, and a border with less traffic than those beside it stays longer."""
        chain, positions = self.values.chain, self.positions
        everywhere = np.arange(chain.atoms + 1)
        seconds, weights = chain.seconds(device, samples).sum(axis=1), chain.weights.within(0, everywhere)
        progress = seconds / (seconds[-1] or 1) + _WEIGHT_PART * weights / (weights[-1] or 1)
        progress += everywhere / chain.atoms * 1e-9
        traffic = chain.cut(everywhere, samples).output_bytes + 1
        while (excess := len(positions) - 1 - most) > 0:
            crossing = traffic[positions]
            crossing[[0, -1]] = crossing[[1, -2]]
            width = np.clip(crossing[1:-1] / np.minimum(crossing[:-2], crossing[2:]), 0.5, 2)
            loss = (progress[positions[2:]] - progress[positions[:-2]]) / width
            loss[np.isin(positions[1:-1], kept)] = np.inf
            # Of two borders side by side, only one may go in a round.
            rank = np.pad(np.argsort(np.argsort(loss, kind="stable")), 1, constant_values=len(loss))
            goes = (rank[1:-1] < np.minimum(rank[:-2], rank[2:])) & (rank[1:-1] <= excess // 2)
            if not (goes := goes & np.isfinite(loss)).any():
                break
            positions = np.delete(positions, np.flatnonzero(goes) + 1)
        return Groups(self.values, positions)


def atoms_of(chain: Chain) -> Groups:
    return Groups(Values(chain), np.arange(chain.atoms + 1))
