"""Elastic sizing: gives each further device to the job that gains most from it.

Devices pass from one job to another only if that raises the total utility by a margin, restarts included, so
they do not pass back while the cluster stays the same.
"""

import heapq
from collections.abc import Hashable
from itertools import count
from typing import NamedTuple

from autostage.operator.accounting.allocation import Allocation, SizeOption
from autostage.operator.scheduler.preemption import Preemption, may_shrink, preempt_for, smaller_allocations
from autostage.operator.scheduler.snapshot import Gang
from autostage.operator.scheduler.tentative_schedule import TentativeSchedule
from autostage.operator.scheduler.utility import Utility

DEVICE_EXPONENT = 0.14
"""Twice the devices must be 10% faster, as in the planner."""
_HORIZON_SECONDS = 1800
"""A restart must pay within this time, since the cluster will have changed by then."""
_LEAST_GAIN, _RESTARTS_TO_REPAY = 1.1, 2
_MARGIN = 1.25
_LEAST_EFFICIENCY = 0.5
"""A guarantee takes no devices back for a job to grow to a size at which it would waste most of them."""
_MOST_TRADES = 32
"""The most searches for devices to take from others, in one cycle."""


def repays(gang: Gang, step_seconds: float, faster_seconds: float) -> bool:
    """Whether restarting at the faster step time saves clearly more than the restart costs."""
    steps = steps_in_sight(gang, step_seconds)
    return (
        steps * step_seconds
        > _LEAST_GAIN * steps * faster_seconds + _RESTARTS_TO_REPAY * gang.restart_seconds
    )


def steps_in_sight(gang: Gang, step_seconds: float) -> float:
    """Returns the steps within which a restart must pay off."""
    return max(min(gang.steps_left, max(_HORIZON_SECONDS, 20 * gang.restart_seconds) / step_seconds), 1e-3)


def _is_efficient(gang: Gang, option: SizeOption) -> bool:
    """Whether the option uses devices at least half as well as the gang's best size on that GPU type."""
    least = min(one.devices * one.step_seconds for one in gang.options if one.nodes is option.nodes)
    return least >= _LEAST_EFFICIENCY * option.devices * option.step_seconds


class _Shrink(NamedTuple):
    """A victim's next smaller size, and the utility that it would lose."""

    preemption: Preemption
    loss: float
    loss_per_device: float


class Sizing:
    """Grows gangs step by step, the greatest gain for each device first, from a heap of possible growths."""

    def __init__(self, tentative: TentativeSchedule) -> None:
        self._tentative, self._trades = tentative, 0
        self._utility = Utility(tentative)
        self._growths: list[tuple[bool, float, int, Gang, Allocation, SizeOption]] = []
        self._numbers, self._tried = count(), set[tuple[Gang, int]]()
        self._shrinks: dict[Hashable, _Shrink | None] = {}

    def run(self) -> None:
        tentative = self._tentative
        for gang in self._utility.weights:
            self._push_growths(gang)
        while self._growths:
            *_, gang, allocation, option = heapq.heappop(self._growths)
            if (
                tentative.eventual.allocations.get(gang) is not allocation
                or (gang, id(option)) in self._tried
            ):
                continue
            if found := tentative.find_allocation(gang, option):
                tentative.assign(gang, found)
                self._push_growths(gang)
            elif gang.displaces and self._trades < _MOST_TRADES:
                self._trades += 1
                self._tried.add((gang, id(option)))
                before = dict(tentative.eventual.allocations)
                if self._trade(gang, option) or self._reclaim(gang, option):
                    for changed in (
                        one
                        for one, allocation in tentative.eventual.allocations.items()
                        if before[one] is not allocation
                    ):
                        self._push_growths(changed)

    def _reclaim(self, gang: Gang, option: SizeOption) -> bool:
        """Grows the gang with devices that others have borrowed from its queue's guarantee."""
        return _is_efficient(gang, option) and preempt_for(
            self._tentative, gang, [option], entitled_only=True
        )

    def _is_open(self, gang: Gang) -> bool:
        """Whether the gang's size may change in this cycle."""
        if gang.allocation is None:
            return gang not in self._tentative.keeping_plan
        return self._tentative.may_interrupt(gang)

    def _push_growths(self, gang: Gang) -> None:
        tentative, allocation = self._tentative, self._tentative.eventual.allocations[gang]
        if not self._is_open(gang) or not (gang.grows or tentative.is_moving(gang)):
            return
        score = allocation.step_seconds * allocation.devices**DEVICE_EXPONENT
        for option in gang.options:
            if (
                option.devices < allocation.devices
                or option.step_seconds * option.devices**DEVICE_EXPONENT >= score
            ):
                continue
            if tentative.is_moving(gang) or repays(gang, allocation.step_seconds, option.step_seconds):
                more = option.devices - allocation.devices
                gain = self._utility.gain(gang, allocation, option) / max(more, 0.5)
                borrows = not (tentative.is_entitled(gang, more) and _is_efficient(gang, option))
                heapq.heappush(self._growths, (borrows, -gain, next(self._numbers), gang, allocation, option))

    def _next_shrink(self, victim: Gang, allocation: Allocation, gang: Gang) -> _Shrink | None:
        """Returns the victim's next smaller size. It is cached, since every trade asks every victim."""
        stays = allocation is self._tentative.eventual.allocations[victim] and not self._tentative.is_moving(
            victim
        )
        key = (
            victim,
            tuple(allocation.devices_by_node.items()),
            allocation.step_seconds,
            stays,
            id(gang.eligible),
        )
        if key not in self._shrinks:
            self._shrinks[key] = None
            if (smaller := list(smaller_allocations(victim, allocation, gang))) and any(
                gang.eligible[n] for n in allocation.devices_by_node
            ):
                kept = smaller[-1]
                # A shrink never counts as a gain, since its victim takes back whatever stays idle.
                loss = max(-self._utility.gain(victim, allocation, kept, stays), 0)
                self._shrinks[key] = _Shrink(
                    Preemption(victim, kept), loss, loss / (allocation.devices - kept.devices)
                )
        return self._shrinks[key]

    def _trade(self, gang: Gang, option: SizeOption) -> bool:
        """Takes the devices that others miss least, if the gang gains clearly more."""
        tentative = self._tentative
        # Even a gang that has not started waits for the others to stop.
        budget = self._utility.gain(gang, tentative.eventual.allocations[gang], option, stays=True) / _MARGIN
        if budget <= 0:
            return False
        capacity, preemptions = tentative.eventual.copy(), list[Preemption]()
        shrinks: list[tuple[float, int, float, Preemption]] = []

        def ask(victim: Gang) -> None:
            if offer := self._next_shrink(victim, capacity.allocations[victim], gang):
                heapq.heappush(
                    shrinks, (offer.loss_per_device, next(self._numbers), offer.loss, offer.preemption)
                )

        for victim in self._utility.weights:
            change = tentative.reallocations.get(victim)
            has_grown = change is not None and change.beneficiary is victim
            if (
                victim is not gang
                and victim in capacity.allocations
                and self._is_open(victim)
                and not has_grown
            ):
                ask(victim)
        while shrinks and budget > 0:
            *_, loss, preemption = heapq.heappop(shrinks)
            if loss >= budget or not may_shrink(gang, preemption.victim, capacity):
                continue
            budget -= loss
            capacity.set(*preemption)
            preemptions.append(preemption)
            if allocation := tentative.find_allocation(gang, option, capacity):
                for victim, kept in dict(preemptions).items():
                    capacity.set(victim, tentative.eventual.allocations[victim])
                    if without_it := tentative.find_allocation(gang, option, capacity):
                        allocation = without_it
                    else:
                        capacity.set(victim, kept)
                        tentative.assign(victim, kept, gang)
                tentative.assign(gang, allocation)
                return True
            ask(preemption.victim)
        return False
