"""A queue's quota for one type of device, and the arithmetic of guarantees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

NodeCounts = NDArray[np.int64]
"""A number for each node of the node table."""
UsageByKind = Sequence[int]
"""The devices in use, for each kind of a `QueueQuota`."""


@dataclass(eq=False)
class Allowance:
    """How many more devices a gang may take."""

    total: float
    by_kind: list[float]
    own: list[float]
    general: float
    """If the gang must stay within the guarantee, each kind draws on its `own` part first, then on this."""

    def most(self, kind: int) -> float:
        return min(self.total, self.by_kind[kind], self.own[kind] + self.general)

    def take(self, kind: int, devices: int) -> None:
        self.total -= devices
        self.by_kind[kind] -= devices
        self.general -= max(devices - self.own[kind], 0)
        self.own[kind] = max(self.own[kind] - devices, 0)

    def __and__(self, other: "Allowance") -> "Allowance":
        """Returns a new allowance with the stricter of each bound."""
        return Allowance(
            min(self.total, other.total),
            list(map(min, self.by_kind, other.by_kind)),
            list(map(min, self.own, other.own)),
            min(self.general, other.general),
        )


@dataclass(frozen=True, eq=False)
class QueueQuota:
    """One queue's guarantee, limit and weight, for GPUs or for CPU devices."""

    name: str
    kind_of: NodeCounts
    """Each node's *kind*: the index of its GPU type among those that the queue names. The last is all others.
    """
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
        """Returns what it borrows for its weight. The queue with the smallest share is served first."""
        return self.borrowed(usage) / self.weight

    def allowance(self, usage: UsageByKind, counted: UsageByKind | None) -> Allowance:
        """Returns what is left under the limits. If `counted` is given, it must stay within the guarantee."""
        by_kind = [limit - used for limit, used in zip(self.limit_by_kind, usage, strict=True)]
        own = [
            max(mine - used, 0) for mine, used in zip(self.guaranteed_by_kind, counted or usage, strict=True)
        ]
        general = math.inf if counted is None else max(self._general_left(counted), 0)
        return Allowance(self.limit - sum(usage), by_kind, own, general)

    def _general_left(self, usage: UsageByKind) -> float:
        """Returns what is left of the guarantee that is tied to no kind. Negative if it borrows."""
        beyond = (max(used - mine, 0) for mine, used in zip(self.guaranteed_by_kind, usage, strict=True))
        return max(self.guaranteed - sum(self.guaranteed_by_kind), 0) - sum(beyond)
