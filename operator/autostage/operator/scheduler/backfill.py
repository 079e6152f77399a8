"""Backfill: reserves devices for a gang that cannot start yet, and lets others use them until then."""

import math
from collections.abc import Callable
from typing import NamedTuple

from autostage.operator.accounting.allocation import Allocation, Amounts
from autostage.operator.accounting.queue_quota import QueueQuota
from autostage.operator.scheduler.capacity import Capacity
from autostage.operator.scheduler.node_fit import available_for, find_allocation
from autostage.operator.scheduler.snapshot import CAUTION, PROMISE_SECONDS, Gang, Snapshot


class Reservation(NamedTuple):
    """Devices that are kept for a pending gang, from the time when enough others will have ended."""

    capacity: Capacity
    """The cluster as it will be when the gang has started."""
    in_seconds: float
    """Gangs that end sooner than this need not fit in `capacity`."""
    borrower: QueueQuota | None = None
    """The gang's queue, if the gang would take it beyond its guarantee."""

    def binds(self, gang: Gang, step_seconds: float) -> bool:
        """Whether that gang might still run when the reservation falls due."""
        return CAUTION * (gang.seconds_left(step_seconds) + gang.restart_seconds) > self.in_seconds


def reserve(
    gang: Gang, eventual: Capacity, snapshot: Snapshot, may_evict: Callable[[Gang], bool]
) -> Reservation | None:
    """Finds the earliest time at which the gang fits. Returns None if it would not even on its own."""

    def seconds_until_free(holder: Gang) -> float:
        left = holder.seconds_left(eventual.allocations[holder].step_seconds)
        return min(left, max(holder.interruptible_at - snapshot.now, 0)) if may_evict(holder) else left

    capacity, holders = eventual.copy(), sorted(eventual.allocations, key=seconds_until_free)
    # Devices that are busy now are the ones to wait for, which leaves the idle ones to others.
    idle = eventual.devices_for(gang).astype(float)
    for holder in holders:
        capacity.set(holder, None)
        if allocation := _any_allocation(gang, capacity, idle):
            capacity.set(gang, allocation)
            seconds = seconds_until_free(holder)
            trusting = snapshot.now - gang.waiting_since < snapshot.patience_seconds and seconds < math.inf
            # A holder that claims to be slow must not let long gangs pass.
            return Reservation(capacity, min(seconds, PROMISE_SECONDS) if trusting else 0)
    return None


def _any_allocation(gang: Gang, capacity: Capacity, contention: Amounts) -> Allocation | None:
    left = available_for(gang, [capacity])
    return next(
        filter(None, (find_allocation(gang, option, *left, contention) for option in gang.options)), None
    )
