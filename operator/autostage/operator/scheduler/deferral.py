"""Lets a gang wait a little for the devices of one that is nearly done.

Shrinking a third gang for it would cost that one a restart, and start this one at a size that it soon leaves.
"""

from autostage.operator.scheduler.snapshot import NEARLY_DONE_SECONDS, Gang
from autostage.operator.scheduler.tentative_schedule import TentativeSchedule


class Deferral:
    """Pairs pending gangs with the devices of gangs that are nearly done, within one cycle."""

    def __init__(self, tentative: TentativeSchedule) -> None:
        self._tentative = tentative
        holders = [gang for gang in tentative.eventual.allocations if gang.allocation and gang.options]
        self._ending = {
            gang: gang.allocation.devices
            for gang in holders
            if gang.allocation and gang.is_nearly_done(gang.allocation.step_seconds)
        }
        """For each gang that is nearly done, its devices that no pending gang waits for yet."""
        self._lowest_priority = {
            gang.queue.name: gang.priority for gang in sorted(holders, key=lambda gang: -gang.priority)
        }

    def defers(self, gang: Gang) -> bool:
        """Whether the gang should wait rather than preempt. Never if a guarantee or priority favours it."""
        tentative, devices = self._tentative, gang.options[0].devices
        if gang.returning or tentative.snapshot.now - gang.waiting_since >= NEARLY_DONE_SECONDS:
            return False
        outranks = gang.priority > self._lowest_priority.get(gang.queue.name, gang.priority)
        if outranks or tentative.is_entitled(gang, devices):
            return False
        for holder, left in self._ending.items():
            assert holder.allocation
            usable = sum(
                min(count, gang.eligible[node]) for node, count in holder.allocation.devices_by_node.items()
            )
            if min(left, usable) >= devices:
                self._ending[holder] -= devices
                return True
        return False
