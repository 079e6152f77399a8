"""A queue's quota for one type of device, and the arithmetic of guarantees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

NodeCounts = NDArray[np.int64]
"""One for each node."""
UsageByKind = Sequence[int]
"""Devices of each of a team's kinds."""


@dataclass(eq=False)
class Allowance:
    """How many more devices a gang may take."""

    total: float
    by_kind: list[float]
    own: list[float]
    general: float
    """Where it must stay within the guarantee, a kind draws on its `own` part first, and then on this."""

    def most(self, kind: int) -> float:
        return min(self.total, self.by_kind[kind], self.own[kind] + self.general)

    def take(self, kind: int, devices: int) -> None:
        self.total -= devices
        self.by_kind[kind] -= devices
        self.general -= max(devices - self.own[kind], 0)
        self.own[kind] = max(self.own[kind] - devices, 0)

    def __and__(self, other: "Allowance") -> "Allowance":
        return Allowance(
            min(self.total, other.total),
            list(map(min, self.by_kind, other.by_kind)),
            list(map(min, self.own, other.own)),
            min(self.general, other.general),
        )


@dataclass(frozen=True, eq=False)
class QueueQuota:
    name: str
    kind_of: NodeCounts
    """A *kind* is a GPU type that the queue names. The last one is every other type."""
    guaranteed: float = 0
    limit: float = math.inf
    weight: float = 1
    guaranteed_by_kind: Sequence[float] = (0,)
    limit_by_kind: Sequence[float] = (math.inf,)
    metered: bool = False
    """Its gangs that cannot resume must stay within the guarantee, since nothing can be taken from them."""

    def borrowed(self, usage: UsageByKind) -> float:
        return max(-self._general_left(usage), 0)

    def share(self, usage: UsageByKind) -> float:
        return self.borrowed(usage) / self.weight

    def allowance(self, usage: UsageByKind, counted: UsageByKind | None) -> Allowance:
        """If `counted` is given, it must stay within the guarantee."""
        by_kind = [limit - used for limit, used in zip(self.limit_by_kind, usage, strict=True)]
        own = [
            max(mine - used, 0) for mine, used in zip(self.guaranteed_by_kind, counted or usage, strict=True)
        ]
        general = math.inf if counted is None else max(self._general_left(counted), 0)
        return Allowance(self.limit - sum(usage), by_kind, own, general)

    def _general_left(self, usage: UsageByKind) -> float:
        """Of the part of the guarantee that is tied to no kind."""
        beyond = (max(used - mine, 0) for mine, used in zip(self.guaranteed_by_kind, usage, strict=True))
        return max(self.guaranteed - sum(self.guaranteed_by_kind), 0) - sum(beyond)
