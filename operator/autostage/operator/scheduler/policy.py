"""The entry point. Pending gangs get their smallest size in fair order, then the rest is shared."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from functools import cached_property

from autostage.operator.accounting.allocation import Amounts
from autostage.operator.accounting.queue_quota import QueueQuota
from autostage.operator.scheduler.backfill import reserve
from autostage.operator.scheduler.capacity import Capacity
from autostage.operator.scheduler.deferral import Deferral
from autostage.operator.scheduler.node_fit import available_for, candidate_nodes, find_allocation, fits_within
from autostage.operator.scheduler.packing import repack
from autostage.operator.scheduler.preemption import entitlement_of, may_evict, preempt_for
from autostage.operator.scheduler.sizing import Sizing
from autostage.operator.scheduler.snapshot import Gang, Nomination, ScheduleResult, Snapshot, WaitReason
from autostage.operator.scheduler.tentative_schedule import TentativeSchedule

_MOST_FAILED_SEARCHES = 8
"""The most searches for victims that may fail for one queue in one cycle."""


def schedule(snapshot: Snapshot) -> ScheduleResult:
    """Decides which gangs start, wait, change size or are evicted. It does not change the snapshot."""
    tentative = TentativeSchedule(snapshot)
    pending = _PendingGangs(tentative)
    for gang in _in_fair_order(tentative):
        pending.serve(gang)
    Sizing(tentative).run()
    repack(tentative)
    nominations, waits = {}, pending.waits
    for gang, free in pending.served.items():
        allocation = tentative.eventual.allocations[gang]
        left = available_for(gang, [tentative.immediate])
        if not fits_within(gang, allocation, *left):
            waits[gang] = WaitReason.RELEASE
            continue
        tentative.immediate.set(gang, allocation)
        keeps_plan = gang in tentative.keeping_plan
        if not keeps_plan:
            left = available_for(gang, [*tentative.capacities(gang, allocation), tentative.immediate])
        nominations[gang] = Nomination(allocation, candidate_nodes(gang, allocation, *left), free, keeps_plan)
    changes = {
        gang: change
        for gang, change in tentative.reallocations.items()
        if not (
            gang.allocation
            and change.allocation
            and change.allocation.devices_by_node == gang.allocation.devices_by_node
        )
    }
    return ScheduleResult(nominations, changes, waits)


def _in_fair_order(tentative: TentativeSchedule) -> Iterator[Gang]:
    """Yields the pending gangs: those within a guarantee first, then by least borrowing for the weight.

    Within a queue they go by priority, then age. Returning gangs lead each of the two groups.
    """
    waiting = sorted(
        (gang for gang in tentative.snapshot.gangs if gang.allocation is None),
        key=lambda g: (-g.priority, g.created),
    )
    pending, borrowers = defaultdict[QueueQuota, deque[Gang]](deque), list[Gang]()
    for gang in waiting:
        if not gang.returning:
            pending[gang.queue].append(gang)
        elif tentative.is_entitled(gang, gang.options[0].devices):
            yield gang
        else:
            borrowers.append(gang)

    def rank(queue: QueueQuota) -> tuple[bool, float, float]:
        head = pending[queue][0]
        return (
            not tentative.is_entitled(head, head.options[0].devices),
            tentative.eventual.share(queue),
            head.created,
        )

    # Another queue's rank improves only if it loses devices, and that can wait for the next cycle.
    ranks = {queue: rank(queue) for queue in pending}
    while ranks:
        queue = min(ranks, key=ranks.__getitem__)
        if borrowers and ranks[queue][0]:
            yield from borrowers
            borrowers, ranks = [], {queue: rank(queue) for queue in ranks}
            continue
        yield pending[queue].popleft()
        if pending[queue]:
            ranks[queue] = rank(queue)
        else:
            del ranks[queue]
    yield from borrowers


class _PendingGangs:
    """Serves pending gangs one by one: from free devices, by preemption, or with a reservation."""

    def __init__(self, tentative: TentativeSchedule) -> None:
        self._tentative, self._deferral = tentative, Deferral(tentative)
        self.served: dict[Gang, Amounts] = {}
        self.waits: dict[Gang, WaitReason] = {}
        self._unschedulable: dict[Hashable, WaitReason] = {}
        self._reserved, self._failed_searches = set[QueueQuota](), Counter[QueueQuota]()

    def serve(self, gang: Gang) -> None:
        tentative, key = self._tentative, gang.equivalence_key
        if reason := self._unschedulable.get(key):
            self.waits[gang] = reason
            return
        free = tentative.eventual.free.copy()
        found = self._allocate(gang)
        deferred = not found and self._deferral.defers(gang)
        if found or (not deferred and self._displace(gang)):
            self.served[gang] = free
            return
        self.waits[gang] = reason = self._wait_reason(gang)
        if deferred:  # A reservation would keep the gangs behind it from making room for themselves.
            return
        if reason is not WaitReason.RESERVED:
            self._unschedulable[key] = reason
        if gang.queue not in self._reserved and self._could_ever_fit(gang):
            entitlement = entitlement_of(tentative, gang, gang.options[0].devices)
            reservation = reserve(
                gang,
                tentative.eventual,
                tentative.snapshot,
                lambda one: may_evict(gang, one, tentative.eventual, entitlement),
            )
            if reservation:
                tentative.reservations.append(
                    reservation._replace(borrower=None if entitlement.entitled else gang.queue)
                )
                self._reserved.add(gang.queue)

    def _allocate(self, gang: Gang) -> bool:
        tentative, plan = self._tentative, gang.preferred
        if plan and gang.planned:
            capacities = [*tentative.capacities(gang, plan), tentative.immediate]
            if fits_within(gang, plan, *available_for(gang, capacities)):
                tentative.assign(gang, plan)
                tentative.keeping_plan.add(gang)
                return True
        # A larger size may be the only one for the free GPU type, or end in time for a reservation.
        for option in gang.options:
            if allocation := tentative.find_allocation(gang, option):
                tentative.assign(gang, allocation)
                return True
        return False

    def _displace(self, gang: Gang) -> bool:
        if (
            gang.free_at_no_fit is not None
            or not gang.displaces
            or self._failed_searches[gang.queue] >= _MOST_FAILED_SEARCHES
        ):
            return False
        smallest = {id(option.nodes): option for option in reversed(gang.options)}
        if preempt_for(self._tentative, gang, sorted(smallest.values(), key=lambda option: option[:2])):
            self._unschedulable.clear()
            return True
        self._failed_searches[gang.queue] += 1
        return False

    def _fits(self, gang: Gang, capacity: Capacity) -> bool:
        left = available_for(gang, [capacity])
        return any(
            find_allocation(gang, option, *left, self._tentative.contention) for option in gang.options
        )

    def _wait_reason(self, gang: Gang) -> WaitReason:
        eventual, queue, devices = self._tentative.eventual, gang.queue, gang.options[0].devices
        if self._fits(gang, eventual):
            return WaitReason.RESERVED
        kinds = set(queue.kind_of[gang.eligible > 0].tolist())
        limits, allowance = queue.allowance(eventual.usage(queue), None), eventual.allowance(gang)
        if kinds and min(limits.total, sum(limits.by_kind[kind] for kind in kinds)) < devices:
            return WaitReason.QUEUE_LIMIT
        if kinds and allowance.general + sum(allowance.own[kind] for kind in kinds) < devices:
            return WaitReason.GUARANTEE
        return WaitReason.RESOURCE_QUOTA if eventual.affordable(gang) < devices else WaitReason.DEVICES

    def _could_ever_fit(self, gang: Gang) -> bool:
        return self._fits(gang, self._emptied)

    @cached_property
    def _emptied(self) -> Capacity:
        capacity = self._tentative.eventual.copy()
        for gang in list(capacity.allocations):
            capacity.set(gang, None)
        return capacity
