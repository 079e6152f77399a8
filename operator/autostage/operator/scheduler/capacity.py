"""The books of one moment: who has what, and what is left."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from autostage.operator.accounting.allocation import Allocation
from autostage.operator.accounting.queue_quota import Allowance, NodeCounts, QueueQuota, UsageByKind
from autostage.operator.scheduler.snapshot import Gang, Snapshot

_ROUNDING = 1e-6


class Capacity:
    def __init__(self, snapshot: Snapshot) -> None:
        self.free, self.quota_left = snapshot.free.copy(), dict(snapshot.quota_left)
        self.allocations = {gang: gang.allocation for gang in snapshot.gangs if gang.allocation}
        self._usage: dict[tuple[QueueQuota, bool], list[int]] = {}
        """Of all of a team's gangs, and of those that cannot resume."""
        for gang, allocation in self.allocations.items():
            self._count(gang, allocation, 1)

    def copy(self) -> "Capacity":
        other = copy.copy(self)
        other.free, other.quota_left, other.allocations = (
            self.free.copy(),
            dict(self.quota_left),
            dict(self.allocations),
        )
        other._usage = {key: list(usage) for key, usage in self._usage.items()}
        return other

    def usage(self, queue: QueueQuota, fixed: bool = False) -> UsageByKind:
        return self._usage.get((queue, fixed)) or [0] * len(queue.limit_by_kind)

    def borrows(self, queue: QueueQuota) -> bool:
        return queue.borrowed(self.usage(queue)) > 0

    def share(self, queue: QueueQuota) -> float:
        return queue.share(self.usage(queue))

    def set(self, gang: Gang, allocation: Allocation | None) -> None:
        if old := self.allocations.pop(gang, None):
            self._charge(gang, old, -1)
        if allocation:
            self.allocations[gang] = allocation
            self._charge(gang, allocation, 1)

    def devices_for(self, gang: Gang) -> NodeCounts:
        needed = gang.demand > 0
        devices = (self.free[:, needed] / gang.demand[needed]).min(axis=1) + _ROUNDING
        return np.minimum(np.maximum(devices, 0), gang.eligible).astype(np.int64)

    def lacks_gpus(self, gang: Gang, devices: int) -> bool:
        """Even with its own, and wherever they are. This is much quicker than a search for seats."""
        each, allocation, own = gang.demand[0], self.allocations.get(gang), 0.0
        if allocation:
            own = (
                allocation.devices * each
                if allocation.taken is None
                else sum(one[0] for one in allocation.taken.values())
            )
        return bool(np.maximum(self.free[:, 0], 0).sum() + own < (devices - 0.5) * each)

    def allowance(self, gang: Gang, entitled: bool = False) -> Allowance:
        """With `entitled`, only as far as the team's guarantee goes."""
        queue = gang.queue
        bound = entitled or (queue.metered and not gang.resumable)
        allowance = queue.allowance(
            self.usage(queue), self.usage(queue, fixed=not entitled) if bound else None
        )
        allowance.total = min(allowance.total, self.affordable(gang))
        return allowance

    def affordable(self, gang: Gang) -> float:
        devices = (
            self.quota_left[name] / each + _ROUNDING for name, each in gang.quota_per_device.items() if each
        )
        return min(devices, default=math.inf)

    def _charge(self, gang: Gang, allocation: Allocation, sign: int) -> None:
        taken = allocation.taken
        if taken is None:
            taken = {node: devices * gang.demand for node, devices in allocation.devices_by_node.items()}
        for node, amounts in taken.items():
            self.free[node] -= sign * amounts
        for name, each in gang.quota_per_device.items():
            self.quota_left[name] -= sign * each * allocation.devices
        self._count(gang, allocation, sign)

    def _count(self, gang: Gang, allocation: Allocation, sign: int) -> None:
        queue = gang.queue
        for fixed in (False,) if gang.resumable else (False, True):
            usage = self._usage.setdefault((queue, fixed), [0] * len(queue.limit_by_kind))
            for node, devices in allocation.devices_by_node.items():
                usage[queue.kind_of[node]] += sign * devices


@contextmanager
def without(gang: Gang, capacities: Iterable[Capacity]) -> Iterator[None]:
    """A gang may have its own devices again."""
    allocations = [
        (capacity, capacity.allocations[gang]) for capacity in capacities if gang in capacity.allocations
    ]
    for capacity, _ in allocations:
        capacity.set(gang, None)
    try:
        yield
    finally:
        for capacity, allocation in allocations:
            capacity.set(gang, allocation)
