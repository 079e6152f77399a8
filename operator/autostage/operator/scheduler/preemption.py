"""Frees devices for a gang with a right to them: from the fewest victims, by shrinking them if possible."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from autostage.operator.accounting.allocation import Allocation, SizeOption
from autostage.operator.scheduler.capacity import Capacity, without
from autostage.operator.scheduler.node_fit import available_for
from autostage.operator.scheduler.snapshot import Gang
from autostage.operator.scheduler.tentative_schedule import TentativeSchedule
from autostage.operator.scheduler.utility import Utility


class Preemption(NamedTuple):
    """One victim, shrunk or evicted."""

    victim: Gang
    allocation: Allocation | None
    """What the victim keeps. None evicts it."""


class Entitlement(NamedTuple):
    """Whether a gang would be within its queue's guarantee at one size."""

    entitled: bool
    kinds: Collection[int] = ()
    """The GPU types of which its queue's own guarantee covers the whole gang."""


def entitlement_of(tentative: TentativeSchedule, gang: Gang, devices: int) -> Entitlement:
    held = tentative.eventual.allocations[gang].devices if gang in tentative.eventual.allocations else 0
    if not tentative.is_entitled(gang, devices - held):
        return Entitlement(False)
    if not any(gang.queue.guaranteed_by_kind):
        return Entitlement(True)
    with without(gang, [tentative.eventual]):
        own = tentative.eventual.allowance(gang, entitled=True).own
    return Entitlement(True, [kind for kind, left in enumerate(own) if left >= devices])


def _share_a_queue(gang: Gang, other: Gang) -> bool:
    """Compares names, since a queue has one `QueueQuota` for each type of device."""
    return gang.queue.name == other.queue.name


def _is_ahead(gang: Gang, victim: Gang, capacity: Capacity) -> bool:
    """Whether the gang is older, and would start first if both waited: the victim may be a backfill."""
    if victim.created <= gang.created or victim not in capacity.allocations:
        return False
    if _share_a_queue(gang, victim):
        return victim.priority == gang.priority
    borrowed = victim.queue.borrowed(capacity.usage(victim.queue)) - capacity.allocations[victim].devices
    return borrowed / victim.queue.weight >= capacity.share(gang.queue)


def may_evict(gang: Gang, victim: Gang, capacity: Capacity, entitlement: Entitlement) -> bool:
    """Whether priority, a guarantee or the victim's being overdue lets the gang take all its devices."""
    if not (gang.displaces and victim.resumable and victim.allocation):
        return False
    if victim.overdue and gang.allocation is None and _is_ahead(gang, victim, capacity):
        return True
    if _share_a_queue(gang, victim):
        return gang.preempts and victim.priority < gang.priority
    if entitlement.entitled and capacity.borrows(victim.queue):
        return True
    # A guarantee of any GPUs gives way to one of this type.
    queue, usage = victim.queue, capacity.usage(victim.queue)
    kinds = (
        queue.kind_of[node]
        for node in victim.allocation.devices_by_node
        if gang.queue.kind_of[node] in entitlement.kinds
    )
    return any(usage[kind] > queue.guaranteed_by_kind[kind] for kind in kinds)


def may_shrink(gang: Gang, victim: Gang, capacity: Capacity) -> bool:
    """Whether the gang may take some of the victim's devices for fairness alone, with no right to evict."""
    if victim.is_nearly_done(capacity.allocations[victim].step_seconds):
        return False
    return (
        victim.priority <= gang.priority if _share_a_queue(gang, victim) else capacity.borrows(victim.queue)
    )


def smaller_allocations(victim: Gang, allocation: Allocation, gang: Gang) -> Iterator[Allocation]:
    """Yields parts of the victim's allocation, the smallest first, that free the nodes the gang can use."""
    nodes = sorted(
        allocation.devices_by_node,
        key=lambda node: (gang.eligible[node] > 0, -allocation.devices_by_node[node]),
    )
    found = 0
    for option in victim.options:
        devices_by_node, wanted = {}, option.devices
        for node in nodes if found < wanted < allocation.devices else ():
            if wanted and (option.nodes is None or option.nodes[node]):
                devices_by_node[node] = min(allocation.devices_by_node[node], wanted)
                wanted -= devices_by_node[node]
        if not wanted:
            found = option.devices
            yield Allocation(devices_by_node, option.step_seconds)


def preempt_for(
    tentative: TentativeSchedule, gang: Gang, options: Sequence[SizeOption], entitled_only: bool = False
) -> bool:
    """Gives the gang one of the options by shrinking or evicting others. Returns whether it could."""
    for evicting in (False, True):
        for option in options:
            full = entitlement_of(tentative, gang, option.devices)
            for entitlement in [full] * full.entitled + [Entitlement(False)] * (not entitled_only):
                if _VictimSearch(tentative, gang, option, entitlement).run(evicting):
                    return True
    return False


class _VictimSearch:
    """Adds victims until the gang fits at one size, then drops those that turn out not to be needed."""

    def __init__(
        self, tentative: TentativeSchedule, gang: Gang, option: SizeOption, entitlement: Entitlement
    ) -> None:
        self._tentative, self._gang, self._option, self._entitlement = tentative, gang, option, entitlement
        self._capacity = tentative.eventual.copy()
        self._made: list[Preemption] = []

    def run(self, evicting: bool) -> bool:
        preemptions = self._candidates(evicting)
        for preemption in preemptions:
            if self._allows(preemption) and self._make(preemption):
                break
        else:
            return False
        self._spare_needless()
        self._lighten_last(preemptions)
        allocation = self._allocation()
        for victim, kept in self._made:
            self._tentative.assign(victim, kept, self._gang)
        self._tentative.assign(self._gang, allocation)
        return True

    def _candidates(self, evicting: bool) -> list[Preemption]:
        """Orders shrinks before evictions, then by lowest priority, most devices freed, and youngest."""
        tentative, preemptions = self._tentative, []
        for victim, allocation in self._capacity.allocations.items():
            if victim is not self._gang and tentative.may_interrupt(victim):
                kept = next(smaller_allocations(victim, allocation, self._gang), None)
                preemptions += [Preemption(victim, kept)] * (kept is not None) + [
                    Preemption(victim, None)
                ] * evicting
        return sorted(
            preemptions,
            key=lambda preemption: (
                preemption.allocation is None,
                preemption.victim.priority,
                -self._frees(preemption),
                -preemption.victim.created,
            ),
        )

    def _frees(self, preemption: Preemption) -> int:
        kept, devices_by_node = (
            preemption.allocation.devices_by_node if preemption.allocation else {},
            self._tentative.eventual.allocations[preemption.victim].devices_by_node,
        )
        own = preemption.victim.queue is self._gang.queue  # That frees quota, wherever it is.
        return sum(
            count - kept.get(node, 0)
            for node, count in devices_by_node.items()
            if own or self._gang.eligible[node]
        )

    def _allows(self, preemption: Preemption) -> bool:
        gang, victim, capacity = self._gang, preemption.victim, self._capacity
        if not self._frees(preemption):
            return False
        if may_evict(gang, victim, capacity, self._entitlement):
            return True
        if preemption.allocation is None or not may_shrink(gang, victim, capacity):
            return False
        return _share_a_queue(gang, victim) or capacity.share(gang.queue) < capacity.share(victim.queue)

    def _allocation(self) -> Allocation | None:
        return self._tentative.find_allocation(
            self._gang, self._option, self._capacity, self._entitlement.entitled
        )

    def _make(self, preemption: Preemption) -> bool:
        self._made.append(preemption)
        self._capacity.set(*preemption)
        return self._allocation() is not None

    def _undo(self, preemption: Preemption) -> None:
        self._made.remove(preemption)
        left = [other.allocation for other in self._made if other.victim is preemption.victim]
        self._capacity.set(
            preemption.victim, left[-1] if left else self._tentative.eventual.allocations[preemption.victim]
        )

    def _spare_needless(self) -> None:
        for preemption in self._made[::-1]:
            if preemption.allocation is not None and Preemption(preemption.victim, None) in self._made:
                self._made.remove(preemption)
                continue
            self._undo(preemption)
            if self._allocation() is None:
                self._make(preemption)

    def _lighten_last(self, preemptions: list[Preemption]) -> None:
        """Swaps the last victim for one of the same rank that would lose less, if the gang still fits."""
        if not self._made:
            return
        last = max(self._made, key=preemptions.index)
        self._undo(last)
        taken = {preemption.victim for preemption in self._made}
        rank = (last.allocation is None, last.victim.priority)
        peers = [
            preemption
            for preemption in preemptions
            if (preemption.allocation is None, preemption.victim.priority) == rank
            and preemption.victim not in taken
        ]
        harm = self._harms([last, *peers])
        for preemption in sorted(peers, key=lambda preemption: harm[preemption.victim]):
            if harm[preemption.victim] < harm[last.victim] and self._allows(preemption):
                if self._make(preemption):
                    return
                self._undo(preemption)
        self._make(last)

    def _harms(self, preemptions: list[Preemption]) -> dict[Gang, float]:
        """Returns what each victim would lose. The preemptions either all evict or all shrink.

        A shrunk victim takes back what the gang does not need.
        """
        if preemptions[0].allocation is None or len(preemptions) == 1:
            return {preemption.victim: self._frees(preemption) for preemption in preemptions}
        utility, harms = Utility(self._tentative), dict[Gang, float]()
        needed = max(self._option.devices - int(available_for(self._gang, [self._capacity])[0].sum()), 1)
        for victim, smallest in preemptions:
            allocation = self._tentative.eventual.allocations[victim]
            enough = [
                one
                for one in smaller_allocations(victim, allocation, self._gang)
                if one.devices <= allocation.devices - needed
            ]
            harms[victim] = -utility.gain(
                victim, allocation, enough[-1] if enough else smallest or allocation
            )
        return harms
