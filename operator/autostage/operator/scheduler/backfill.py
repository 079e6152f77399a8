"""Keeps devices for a gang that cannot start yet, and lets others use them until then."""

import math
from collections.abc import Callable
from typing import NamedTuple

from autostage.operator.accounting.allocation import Amounts, Lot
from autostage.operator.accounting.queue_quota import Team
from autostage.operator.scheduler.node_fit import seat, within
from autostage.operator.scheduler.snapshot import CAUTION, PROMISE_SECONDS, Gang, Picture
from autostage.operator.scheduler.usage import Room


class Reservation(NamedTuple):
    room: Room
    """As it will be when the gang has started."""
    in_seconds: float
    """Others that end sooner need not fit in `room`."""
    borrower: Team | None = None
    """The gang's team, if that would go beyond its guarantee."""

    def binds(self, gang: Gang, step_seconds: float) -> bool:
        return CAUTION * (gang.seconds_left(step_seconds) + gang.restart_seconds) > self.in_seconds


def reserve(
    gang: Gang, soon: Room, picture: Picture, may_evict: Callable[[Gang], bool]
) -> Reservation | None:
    """None if it would not fit even when all other gangs have gone."""

    def seconds_until_free(holder: Gang) -> float:
        left = holder.seconds_left(soon.lots[holder].step_seconds)
        return min(left, max(holder.settled - picture.now, 0)) if may_evict(holder) else left

    room, holders = soon.copy(), sorted(soon.lots, key=seconds_until_free)
    # Devices that are busy now are the ones to wait for, which leaves the idle ones to others.
    idle = soon.devices_for(gang).astype(float)
    for holder in holders:
        room.set(holder, None)
        if lot := _any_lot(gang, room, idle):
            room.set(gang, lot)
            seconds = seconds_until_free(holder)
            trusting = picture.now - gang.waiting_since < picture.patience_seconds and seconds < math.inf
            # A holder that claims to be slow must not let long gangs pass.
            return Reservation(room, min(seconds, PROMISE_SECONDS) if trusting else 0)
    return None


def _any_lot(gang: Gang, room: Room, aversion: Amounts) -> Lot | None:
    left = within(gang, [room])
    return next(filter(None, (seat(gang, option, *left, aversion) for option in gang.options)), None)
