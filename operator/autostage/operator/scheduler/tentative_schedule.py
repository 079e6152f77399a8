"""The assignment of devices to gangs, while the scheduler works on it."""

import numpy as np

from autostage.operator.accounting.allocation import Allocation, Amounts, SizeOption
from autostage.operator.scheduler.backfill import Reservation
from autostage.operator.scheduler.capacity import Capacity, without
from autostage.operator.scheduler.node_fit import available_for, find_allocation, fits_within
from autostage.operator.scheduler.snapshot import Gang, Reallocation, Snapshot


class TentativeSchedule:
    """All that the scheduler changes during a cycle, kept apart from the snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.immediate = Capacity(snapshot)
        """The capacity with the gangs that can start at once. Nothing that a pod still holds is free in it.
        """
        self.eventual = self.immediate.copy()
        """The capacity once all gangs that are to stop have stopped, and all that are to start have started.
        """
        for gang in snapshot.gangs:
            if gang.terminating:
                self.eventual.set(gang, None)
        self.reservations: list[Reservation] = []
        self.reallocations: dict[Gang, Reallocation] = {}
        self.keeping_plan: set[Gang] = set()
        """Gangs that got the allocation of their plan, which must not be resized or moved."""
        self.contention = _contention(snapshot)

    def capacities(
        self, gang: Gang, size: Allocation | SizeOption, eventual: Capacity | None = None
    ) -> list[Capacity]:
        """Returns those in which the gang must fit: the eventual one, and each reservation that binds it.

        Devices that another queue would only borrow are not kept from a gang within its guarantee.
        """
        binding = [one for one in self.reservations if one.binds(gang, size.step_seconds)]
        firm = [one for one in binding if one.borrower in (None, gang.queue)]
        if len(firm) < len(binding) and gang.allocation is None:
            with without(gang, [self.eventual]):
                binding = firm if self.is_entitled(gang, size.devices) else binding
        return [eventual or self.eventual, *(one.capacity for one in binding)]

    def find_allocation(
        self,
        gang: Gang,
        option: SizeOption,
        eventual: Capacity | None = None,
        entitled: bool = False,
        prefer: bool = True,
    ) -> Allocation | None:
        """Finds nodes for the gang at that size, and prefers devices that are idle already."""
        if (eventual or self.eventual).lacks_gpus(gang, option.devices):
            return None
        capacities = self.capacities(gang, option, eventual)
        allocation = find_allocation(
            gang, option, *available_for(gang, capacities, entitled), self.contention, prefer
        )
        if allocation is None or eventual is not None:
            return allocation
        idle = available_for(gang, [*capacities, self.immediate], entitled)
        return (
            allocation
            if fits_within(gang, allocation, *idle)
            else find_allocation(gang, option, *idle, self.contention, prefer) or allocation
        )

    def assign(self, gang: Gang, allocation: Allocation | None, beneficiary: Gang | None = None) -> None:
        """Records the gang's new allocation in every capacity. `beneficiary` is whom it makes room for."""
        self.eventual.set(gang, allocation)
        for reservation in self.reservations:
            reservation.capacity.set(
                gang, allocation if allocation and reservation.binds(gang, allocation.step_seconds) else None
            )
        if gang.allocation is None:
            self.immediate.set(
                gang,
                allocation
                if allocation and fits_within(gang, allocation, *available_for(gang, [self.immediate]))
                else None,
            )
        else:
            # If a victim takes from a third gang, the beneficiary is still the gang that began the chain.
            earlier = self.reallocations.get(gang) or self.reallocations.get(beneficiary or gang)
            self.reallocations[gang] = Reallocation(
                allocation, earlier.beneficiary if earlier else beneficiary or gang
            )

    def is_moving(self, gang: Gang) -> bool:
        """Whether the gang starts or restarts anyway, so that another size costs it nothing."""
        return gang.allocation is None or gang in self.reallocations

    def may_interrupt(self, gang: Gang) -> bool:
        return gang.allocation is not None and gang.resumable and gang.interruptible_at <= self.snapshot.now

    def is_entitled(self, gang: Gang, devices: int) -> bool:
        """Whether so many more devices might come out of its queue's guarantee."""
        allowance = self.eventual.allowance(gang, entitled=True)
        if not any(allowance.own):
            return allowance.general >= devices
        kinds = np.unique(gang.queue.kind_of[gang.eligible > 0]).tolist()
        return allowance.general + sum(allowance.own[kind] for kind in kinds) >= devices


def _contention(snapshot: Snapshot) -> Amounts:
    """Returns a score for each node, which is high where pending gangs with few eligible nodes need it."""
    contention = np.zeros(len(snapshot.free))
    for eligible in {
        id(gang.eligible): gang.eligible for gang in snapshot.gangs if gang.allocation is None
    }.values():
        contention += (eligible > 0) / max(int(np.count_nonzero(eligible)), 1)
    return contention
