"""Free resources and quota under one assignment of devices to gangs."""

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
    """What is free on each node and in each quota. The scheduler tries out changes on copies of it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.free, self.quota_left = snapshot.free.copy(), dict(snapshot.quota_left)
        self.allocations = {gang: gang.allocation for gang in snapshot.gangs if gang.allocation}
        self._usage: dict[tuple[QueueQuota, bool], list[int]] = {}
        """Each queue's devices by kind: of all its gangs (False), and of those that cannot resume (True)."""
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
        """Returns the queue's devices by kind. With `fixed`, only those of gangs that cannot resume."""
        return self._usage.get((queue, fixed)) or [0] * len(queue.limit_by_kind)

    def borrows(self, queue: QueueQuota) -> bool:
        return queue.borrowed(self.usage(queue)) > 0

    def share(self, queue: QueueQuota) -> float:
        return queue.share(self.usage(queue))

    def set(self, gang: Gang, allocation: Allocation | None) -> None:
        """Replaces the gang's allocation. None releases it."""
        if old := self.allocations.pop(gang, None):
            self._charge(gang, old, -1)
        if allocation:
            self.allocations[gang] = allocation
            self._charge(gang, allocation, 1)

    def devices_for(self, gang: Gang) -> NodeCounts:
        """Returns how many more of the gang's devices fit on each node."""
        needed = gang.demand > 0
        devices = (self.free[:, needed] / gang.demand[needed]).min(axis=1) + _ROUNDING
        return np.minimum(np.maximum(devices, 0), gang.eligible).astype(np.int64)

    def lacks_gpus(self, gang: Gang, devices: int) -> bool:
        """Whether all free GPUs and the gang's own are too few. Much quicker than a search for nodes."""
        each, allocation, own = gang.demand[0], self.allocations.get(gang), 0.0
        if allocation:
            own = (
                allocation.devices * each
                if allocation.taken is None
                else sum(one[0] for one in allocation.taken.values())
            )
        return bool(np.maximum(self.free[:, 0], 0).sum() + own < (devices - 0.5) * each)

    def allowance(self, gang: Gang, entitled: bool = False) -> Allowance:
        """Returns how many more devices the quotas allow. With `entitled`, only within the guarantee."""
        queue = gang.queue
        bound = entitled or (queue.metered and not gang.resumable)
        allowance = queue.allowance(
            self.usage(queue), self.usage(queue, fixed=not entitled) if bound else None
        )
        allowance.total = min(allowance.total, self.affordable(gang))
        return allowance

    def affordable(self, gang: Gang) -> float:
        """Returns how many more devices the ResourceQuotas allow the gang."""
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
    """Releases the gang's allocation for the duration of the block, so that its devices count as free."""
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
