"""Merges a graph's ops into fewer groups, and finds the values that pass between them.

A group is a run of the ops in their order, so no merge can make a cycle.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from autostage.placement.candidates.value_reads import ValueReads
from autostage.placement.costs.chain import Chain
from autostage.placement.hardware.device import Device

Indices = NDArray[np.int64]

_WEIGHT_PART = 0.25
"""How much a group's share of the weights counts beside its share of the time."""


@dataclass(frozen=True, eq=False)
class OpGroups:
    """A division of the chain into runs of atoms, each of which is placed as a whole."""

    values: ValueReads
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

    def holding(self, finer: "OpGroups") -> Indices:
        """For each of the finer groups, the one of these in which it starts."""
        return np.searchsorted(self.positions, finer.positions[:-1], side="right") - 1

    def merged(self, most: int, device: Device, samples: int, kept: Sequence[int] = ()) -> "OpGroups":
        """Merges neighbours down to `most` groups: light ones first, and borders with little traffic last."""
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
        return OpGroups(self.values, positions)


def atoms_of(chain: Chain) -> OpGroups:
    return OpGroups(ValueReads(chain), np.arange(chain.atoms + 1))
