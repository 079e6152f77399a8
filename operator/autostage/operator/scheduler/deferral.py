"""Lets a gang wait a little for the devices of one that is nearly done.

Shrinking a third gang for it would cost that one a restart, and start this one at a size that it soon leaves.
"""

from autostage.operator.scheduler.assignment import Draft
from autostage.operator.scheduler.snapshot import NEARLY_DONE_SECONDS, Gang


class Deferral:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        holders = [gang for gang in draft.soon.lots if gang.lot and gang.options]
        self._ending = {
            gang: gang.lot.devices
            for gang in holders
            if gang.lot and gang.is_nearly_done(gang.lot.step_seconds)
        }
        """The devices of each that no gang waits for yet."""
        self._lowest_priority = {
            gang.team.name: gang.priority for gang in sorted(holders, key=lambda gang: -gang.priority)
        }

    def defers(self, gang: Gang) -> bool:
        """Never a gang that has a guarantee or a priority on its side."""
        draft, devices = self._draft, gang.options[0].devices
        if gang.returning or draft.picture.now - gang.waiting_since >= NEARLY_DONE_SECONDS:
            return False
        outranks = gang.priority > self._lowest_priority.get(gang.team.name, gang.priority)
        if outranks or draft.is_entitled(gang, devices):
            return False
        for holder, left in self._ending.items():
            assert holder.lot
            usable = sum(min(count, gang.reach[node]) for node, count in holder.lot.seats.items())
            if min(left, usable) >= devices:
                self._ending[holder] -= devices
                return True
        return False
