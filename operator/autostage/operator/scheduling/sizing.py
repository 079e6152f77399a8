"""Gives each further device to the job that gains most from it.

A job's worth is its weight times the logarithm of its speed, less a price for the devices that add none.
Devices pass from one job to another only if that raises the sum of all worths by a margin, restarts included,
so they do not pass back while the cluster stays the same.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import count

from autostage.operator.scheduling.draft import Draft
from autostage.operator.scheduling.picture import Gang, Lot, Option
from autostage.operator.scheduling.preemption import Cut, make_room, may_shrink, smaller_lots
from autostage.operator.scheduling.teams import Team

DEVICE_EXPONENT = 0.14
"""Twice the devices must be 10% faster, as in the planner."""
_HORIZON_SECONDS = 1800
"""A restart must pay within this time, since the cluster will have changed by then."""
_LEAST_GAIN, _RESTARTS_TO_REPAY = 1.1, 2
_MARGIN = 1.25
_WASTE = 2
"""The price of a device that adds no speed, in weights for each device that the job could reach."""
_FAVOUR = 2
"""Within a team, weights fall with this power of the rank by priority and then by work left."""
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


def _weights(gangs: Iterable[Gang]) -> dict[Gang, float]:
    """A team's add up to its own. Shorter jobs weigh more, which lowers the mean time to completion."""
    teams, weights = defaultdict[Team, list[Gang]](list), dict[Gang, float]()
    for gang in gangs:
        teams[gang.team].append(gang)
    for team, members in teams.items():
        members.sort(
            key=lambda g: (-g.priority, g.seconds_left(g.options[0].step_seconds * g.options[0].devices))
        )
        parts = [rank**-_FAVOUR for rank in range(1, len(members) + 1)]
        scale = team.weight / sum(parts)
        weights |= {gang: scale * part for gang, part in zip(members, parts, strict=True)}
    return weights


class Sizing:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._trades = draft, 0
        self._weights = _weights(gang for gang in draft.soon.lots if gang.options)
        self._all_weights = sum(self._weights.values())
        self._wishes: list[tuple[bool, float, int, Gang, Lot, Option]] = []
        self._numbers, self._tried = count(), set[tuple[Gang, int]]()

    def run(self) -> None:
        draft = self._draft
        for gang in self._weights:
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
                if self._trade(gang, option) or make_room(draft, gang, [option], entitled_only=True):
                    for changed in (one for one, lot in draft.soon.lots.items() if before[one] is not lot):
                        self._wish(changed)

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
                gain = self._gain(gang, lot, option) / max(more, 0.5)
                borrows = not draft.is_entitled(gang, more)
                heapq.heappush(self._wishes, (borrows, -gain, next(self._numbers), gang, lot, option))

    def _gain(self, gang: Gang, lot: Lot, size: Lot | Option, stays: bool | None = None) -> float:
        """`stays` says that the gang would need no restart if it kept its `lot`."""
        stays = not self._draft.is_moving(gang) if stays is None else stays
        steps, restart = steps_in_sight(gang, lot.step_seconds), gang.restart_seconds
        before = steps * lot.step_seconds + (not stays) * restart
        after = steps * size.step_seconds + restart
        least = steps * min(option.devices * option.step_seconds for option in gang.options)
        wasted = size.devices - least / after - (lot.devices - least / before)
        price = _WASTE * self._all_weights / max(int(gang.reach.sum()), 1)
        return self._weights[gang] * math.log(before / after) - price * wasted

    def _trade(self, gang: Gang, option: Option) -> bool:
        """Takes the devices that others miss least, if the gang gains clearly more."""
        draft, room, cuts = self._draft, self._draft.soon.copy(), list[Cut]()
        # Even a gang that has not started waits for the others to stop.
        budget = self._gain(gang, room.lots[gang], option, stays=True) / _MARGIN
        offers: list[tuple[float, int, float, Cut]] = []

        def ask(victim: Gang) -> None:
            lot = room.lots[victim]
            if (smaller := list(smaller_lots(victim, lot, gang))) and any(gang.reach[n] for n in lot.seats):
                first = lot is draft.soon.lots[victim]
                # A cut must not pay for another: its victim takes back whatever stays idle.
                loss = max(-self._gain(victim, lot, smaller[-1], None if first else False), 0)
                each = loss / (lot.devices - smaller[-1].devices)
                heapq.heappush(offers, (each, next(self._numbers), loss, Cut(victim, smaller[-1])))

        for victim in self._weights:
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
