"""The next allocation, while the policy works on it."""

import numpy as np

from autostage.operator.accounting.allocation import Amounts, Lot, Option
from autostage.operator.scheduler.backfill import Reservation
from autostage.operator.scheduler.node_fit import admits, seat, within
from autostage.operator.scheduler.snapshot import Change, Gang, Picture
from autostage.operator.scheduler.usage import Room, without


class Draft:
    def __init__(self, picture: Picture) -> None:
        self.picture = picture
        self.now = Room(picture)
        """With the gangs that can start at once. It gives back nothing that a pod still holds."""
        self.soon = self.now.copy()
        """When all that are to stop have done so, and all that are to start."""
        for gang in picture.gangs:
            if gang.leaving:
                self.soon.set(gang, None)
        self.reservations: list[Reservation] = []
        self.changes: dict[Gang, Change] = {}
        self.aversion = _contention(picture)

    def rooms(self, gang: Gang, size: Lot | Option, soon: Room | None = None) -> list[Room]:
        """What another team would borrow is not kept from a gang within its guarantee."""
        binding = [one for one in self.reservations if one.binds(gang, size.step_seconds)]
        firm = [one for one in binding if one.borrower in (None, gang.team)]
        if len(firm) < len(binding) and gang.lot is None:
            with without(gang, [self.soon]):
                binding = firm if self.is_entitled(gang, size.devices) else binding
        return [soon or self.soon, *(one.room for one in binding)]

    def seat(
        self,
        gang: Gang,
        option: Option,
        soon: Room | None = None,
        entitled: bool = False,
        hinted: bool = True,
    ) -> Lot | None:
        """On idle devices if it can be."""
        if (soon or self.soon).lacks_gpus(gang, option.devices):
            return None
        rooms = self.rooms(gang, option, soon)
        lot = seat(gang, option, *within(gang, rooms, entitled), self.aversion, hinted)
        if lot is None or soon is not None:
            return lot
        idle = within(gang, [*rooms, self.now], entitled)
        return lot if admits(gang, lot, *idle) else seat(gang, option, *idle, self.aversion, hinted) or lot

    def give(self, gang: Gang, lot: Lot | None, beneficiary: Gang | None = None) -> None:
        self.soon.set(gang, lot)
        for reservation in self.reservations:
            reservation.room.set(gang, lot if lot and reservation.binds(gang, lot.step_seconds) else None)
        if gang.lot is None:
            self.now.set(gang, lot if lot and admits(gang, lot, *within(gang, [self.now])) else None)
        else:
            # What a victim takes from a third gang is also for the one that began it.
            earlier = self.changes.get(gang) or self.changes.get(beneficiary or gang)
            self.changes[gang] = Change(lot, earlier.beneficiary if earlier else beneficiary or gang)

    def is_moving(self, gang: Gang) -> bool:
        """It starts anyway, so another size costs it nothing."""
        return gang.lot is None or gang in self.changes

    def may_interrupt(self, gang: Gang) -> bool:
        return gang.lot is not None and gang.resumable and gang.settled <= self.picture.now

    def is_entitled(self, gang: Gang, devices: int) -> bool:
        """Whether so many more might come out of its team's guarantee."""
        allowance = self.soon.allowance(gang, entitled=True)
        if not any(allowance.own):
            return allowance.general >= devices
        kinds = np.unique(gang.team.kind_of[gang.reach > 0]).tolist()
        return allowance.general + sum(allowance.own[kind] for kind in kinds) >= devices


def _contention(picture: Picture) -> Amounts:
    """High on the nodes of waiting gangs that can use few."""
    contention = np.zeros(len(picture.free))
    for reach in {id(gang.reach): gang.reach for gang in picture.gangs if gang.lot is None}.values():
        contention += (reach > 0) / max(int(np.count_nonzero(reach)), 1)
    return contention
