"""Gives each further device to the job that gains most from it.

Devices pass from one job to another only if that raises the sum of all worths by a margin, restarts included,
so they do not pass back while the cluster stays the same.
"""

import heapq
from collections.abc import Hashable
from itertools import count
from typing import NamedTuple

from autostage.operator.accounting.allocation import Lot, Option
from autostage.operator.scheduler.assignment import Draft
from autostage.operator.scheduler.preemption import Cut, make_room, may_shrink, smaller_lots
from autostage.operator.scheduler.snapshot import Gang
from autostage.operator.scheduler.utility import Worth

DEVICE_EXPONENT = 0.14
"""Twice the devices must be 10% faster, as in the planner."""
_HORIZON_SECONDS = 1800
"""A restart must pay within this time, since the cluster will have changed by then."""
_LEAST_GAIN, _RESTARTS_TO_REPAY = 1.1, 2
_MARGIN = 1.25
_LEAST_EFFICIENCY = 0.5
"""A guarantee takes no devices back for a job to grow to a size at which it would waste most of them."""
_MOST_TRADES = 32
"""Searches for devices to take from others, in one pass."""


def repays(gang: Gang, step_seconds: float, faster_seconds: float) -> bool:
    """Whether a restart is worth it."""
    steps = steps_in_sight(gang, step_seconds)
    return (
        steps * step_seconds
        > _LEAST_GAIN * steps * faster_seconds + _RESTARTS_TO_REPAY * gang.restart_seconds
    )


def steps_in_sight(gang: Gang, step_seconds: float) -> float:
    return max(min(gang.steps_left, max(_HORIZON_SECONDS, 20 * gang.restart_seconds) / step_seconds), 1e-3)


def _is_efficient(gang: Gang, option: Option) -> bool:
    """Against its best size on the same type of GPU."""
    least = min(one.devices * one.step_seconds for one in gang.options if one.nodes is option.nodes)
    return least >= _LEAST_EFFICIENCY * option.devices * option.step_seconds


class _Offer(NamedTuple):
    """A victim's next smaller size."""

    cut: Cut
    loss: float
    loss_per_device: float


class Sizing:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._trades = draft, 0
        self._worth = Worth(draft)
        self._wishes: list[tuple[bool, float, int, Gang, Lot, Option]] = []
        self._numbers, self._tried = count(), set[tuple[Gang, int]]()
        self._offers: dict[Hashable, _Offer | None] = {}

    def run(self) -> None:
        draft = self._draft
        for gang in self._worth.weights:
            self._wish(gang)
        while self._wishes:
            *_, gang, lot, option = heapq.heappop(self._wishes)
            if draft.soon.lots.get(gang) is not lot or (gang, id(option)) in self._tried:
                continue
            if seated := draft.seat(gang, option):
                draft.give(gang, seated)
                self._wish(gang)
            elif gang.displaces and self._trades < _MOST_TRADES:
                self._trades += 1
                self._tried.add((gang, id(option)))
                before = dict(draft.soon.lots)
                if self._trade(gang, option) or self._reclaim(gang, option):
                    for changed in (one for one, lot in draft.soon.lots.items() if before[one] is not lot):
                        self._wish(changed)

    def _reclaim(self, gang: Gang, option: Option) -> bool:
        return _is_efficient(gang, option) and make_room(self._draft, gang, [option], entitled_only=True)

    def _is_open(self, gang: Gang) -> bool:
        if gang.lot is None:
            return not gang.planned
        return self._draft.may_interrupt(gang)

    def _wish(self, gang: Gang) -> None:
        draft, lot = self._draft, self._draft.soon.lots[gang]
        if not self._is_open(gang) or not (gang.grows or draft.is_moving(gang)):
            return
        score = lot.step_seconds * lot.devices**DEVICE_EXPONENT
        for option in gang.options:
            if option.devices < lot.devices or option.step_seconds * option.devices**DEVICE_EXPONENT >= score:
                continue
            if draft.is_moving(gang) or repays(gang, lot.step_seconds, option.step_seconds):
                more = option.devices - lot.devices
                gain = self._worth.gain(gang, lot, option) / max(more, 0.5)
                borrows = not (draft.is_entitled(gang, more) and _is_efficient(gang, option))
                heapq.heappush(self._wishes, (borrows, -gain, next(self._numbers), gang, lot, option))

    def _offer(self, victim: Gang, lot: Lot, gang: Gang) -> _Offer | None:
        """Kept, since every trade of a pass asks every victim."""
        stays = lot is self._draft.soon.lots[victim] and not self._draft.is_moving(victim)
        key = victim, tuple(lot.seats.items()), lot.step_seconds, stays, id(gang.reach)
        if key not in self._offers:
            self._offers[key] = None
            if (smaller := list(smaller_lots(victim, lot, gang))) and any(gang.reach[n] for n in lot.seats):
                kept = smaller[-1]
                # A cut must not pay for another: its victim takes back whatever stays idle.
                loss = max(-self._worth.gain(victim, lot, kept, stays), 0)
                self._offers[key] = _Offer(Cut(victim, kept), loss, loss / (lot.devices - kept.devices))
        return self._offers[key]

    def _trade(self, gang: Gang, option: Option) -> bool:
        """Takes the devices that others miss least, if the gang gains clearly more."""
        draft = self._draft
        # Even a gang that has not started waits for the others to stop.
        budget = self._worth.gain(gang, draft.soon.lots[gang], option, stays=True) / _MARGIN
        if budget <= 0:
            return False
        room, cuts = draft.soon.copy(), list[Cut]()
        offers: list[tuple[float, int, float, Cut]] = []

        def ask(victim: Gang) -> None:
            if offer := self._offer(victim, room.lots[victim], gang):
                heapq.heappush(offers, (offer.loss_per_device, next(self._numbers), offer.loss, offer.cut))

        for victim in self._worth.weights:
            change = draft.changes.get(victim)
            has_grown = change is not None and change.beneficiary is victim
            if victim is not gang and victim in room.lots and self._is_open(victim) and not has_grown:
                ask(victim)
        while offers and budget > 0:
            *_, loss, cut = heapq.heappop(offers)
            if loss >= budget or not may_shrink(gang, cut.victim, room):
                continue
            budget -= loss
            room.set(*cut)
            cuts.append(cut)
            if lot := draft.seat(gang, option, room):
                for victim, kept in dict(cuts).items():
                    room.set(victim, draft.soon.lots[victim])
                    if without_it := draft.seat(gang, option, room):
                        lot = without_it
                    else:
                        room.set(victim, kept)
                        draft.give(victim, kept, gang)
                draft.give(gang, lot)
                return True
            ask(cut.victim)
        return False
