"""A size's utility: the job's weight times the logarithm of its speed, less a price for wasted devices."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from autostage.operator.accounting.allocation import Allocation, SizeOption
from autostage.operator.accounting.queue_quota import QueueQuota
from autostage.operator.scheduler.snapshot import Gang
from autostage.operator.scheduler.tentative_schedule import TentativeSchedule

_HORIZON_SECONDS, _HORIZON_RESTARTS = 900, 10
"""Sizes are compared over this time, since the cluster will have changed by then."""
_LASTING_PART = 0.25
"""The horizon is at least this part of the time that the job has had its size, or all the time since any job
got one.
"""
_WASTE = 4
"""The price of a device that adds no speed, in weights for each device that the job could reach."""
_MOST_SUPERLINEAR = 2
"""A tenant writes its own graph. No size counts as more than this much better than linear scaling."""
_SHORT_DEVICE_SECONDS = 4 * 3600
"""Jobs with much less work left than this weigh alike."""
_OLD_SECONDS, _AGEING_POWER, _MOST_AGEING = 8 * 3600, 3, 4
_PRIORITY_RATIO = 4
_MOST_DEVICE_SECONDS = 1e15


def urgency(gang: Gang, now: float) -> float:
    """Returns a gang's weight among its queue's gangs of the same priority.

    Little work left raises it, which lowers the mean time to completion. So does age, which cuts the tail.
    The age is the one at which the job would end if it ran at its fastest from now on.
    """
    smallest, age = gang.options[0], max(now - gang.created, 0)
    work = gang.steps_left * smallest.step_seconds * smallest.devices
    if gang.overdue:  # It is taken to be halfway.
        work = max(work, age * gang.options[-1].devices)
    final_age = age + gang.seconds_left(min(option.step_seconds for option in gang.options))
    ageing = min(min(final_age / _OLD_SECONDS, _MOST_AGEING) ** _AGEING_POWER, _MOST_AGEING)
    return (1 + ageing) / (min(work, _MOST_DEVICE_SECONDS) + _SHORT_DEVICE_SECONDS)


def weights_of(gangs: Iterable[Gang], now: float) -> dict[Gang, float]:
    """Divides each queue's weight among its gangs, by priority and then by urgency.

    So whatever a job claims, it cannot raise its queue's share.
    """
    queues, weights = defaultdict[QueueQuota, list[Gang]](list), dict[Gang, float]()
    for gang in sorted(gangs, key=lambda gang: -gang.priority):
        queues[gang.queue].append(gang)
    for queue, members in queues.items():
        parts, ceiling = dict[Gang, float](), 1.0
        for _, peers in groupby(members, key=lambda gang: gang.priority):
            urgencies = {gang: urgency(gang, now) for gang in peers}
            scale = ceiling / max(urgencies.values())
            parts |= {gang: scale * one for gang, one in urgencies.items()}
            ceiling = scale * min(urgencies.values()) / _PRIORITY_RATIO
        scale = queue.weight / sum(parts.values())
        weights |= {gang: scale * part for gang, part in parts.items()}
    return weights


class Utility:
    """Compares sizes, for the gangs that have an allocation in the schedule and a choice of sizes."""

    def __init__(self, tentative: TentativeSchedule) -> None:
        self._tentative = tentative
        self.weights = weights_of(
            (gang for gang in tentative.eventual.allocations if gang.options), tentative.snapshot.now
        )
        self._all_weights = sum(self.weights.values())
        self._quiet_seconds = tentative.snapshot.now - max(
            (gang.interruptible_at for gang in self.weights), default=0
        )
        self._terms: dict[Gang, tuple[float, float]] = {}

    def gain(
        self, gang: Gang, allocation: Allocation, size: Allocation | SizeOption, stays: bool | None = None
    ) -> float:
        """The utility of going from `allocation` to `size`. With `stays`, keeping it needs no restart."""
        stays = not self._tentative.is_moving(gang) if stays is None else stays
        restart, present = gang.restart_seconds, _credible_step_seconds(gang, allocation)
        lasting = max(
            _LASTING_PART * (self._tentative.snapshot.now - gang.interruptible_at), self._quiet_seconds
        )
        horizon = max(_HORIZON_SECONDS, _HORIZON_RESTARTS * restart, lasting)
        left = gang.seconds_left(present) if size.devices < allocation.devices else gang.steps_left * present
        steps = max(min(left, horizon) / present, 1e-3)
        before = steps * present + (not stays) * restart
        after = steps * _credible_step_seconds(gang, size) + restart
        least_device_seconds, price = self._terms_of(gang)
        least = steps * least_device_seconds
        wasted = size.devices - least / after - (allocation.devices - least / before)
        return self.weights[gang] * math.log(before / after) - price * wasted

    def _terms_of(self, gang: Gang) -> tuple[float, float]:
        """Returns a step's device time at the most efficient size, and the price of a wasted device."""
        if gang not in self._terms:
            least = min(option.devices * _credible_step_seconds(gang, option) for option in gang.options)
            self._terms[gang] = least, _WASTE * self._all_weights / max(int(gang.eligible.sum()), 1)
        return self._terms[gang]


def _credible_step_seconds(gang: Gang, size: Allocation | SizeOption) -> float:
    smallest = gang.options[0]
    return max(size.step_seconds, smallest.step_seconds * smallest.devices / size.devices / _MOST_SUPERLINEAR)
