"""First every waiting gang gets its smallest size, in fair order. Then the rest is shared out by gain."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from functools import cached_property

from autostage.operator.accounting.allocation import Amounts
from autostage.operator.accounting.queue_quota import Team
from autostage.operator.scheduler.assignment import Draft
from autostage.operator.scheduler.backfill import reserve
from autostage.operator.scheduler.deferral import Deferral
from autostage.operator.scheduler.node_fit import admits, offer_for, seat, within
from autostage.operator.scheduler.packing import repack
from autostage.operator.scheduler.preemption import make_room, may_evict, title_of
from autostage.operator.scheduler.sizing import Sizing
from autostage.operator.scheduler.snapshot import Cause, Gang, Orders, Picture, Start
from autostage.operator.scheduler.usage import Room

_MOST_VAIN_SEARCHES = 8
"""For victims, by each team in one pass."""


def decide(picture: Picture) -> Orders:
    """It may set a gang's `planned` to false."""
    draft = Draft(picture)
    line = _Line(draft)
    for gang in _in_fair_order(draft):
        line.serve(gang)
    Sizing(draft).run()
    repack(draft)
    starts, waits = {}, line.waits
    for gang, free in line.served.items():
        lot = draft.soon.lots[gang]
        left = within(gang, [draft.now])
        if not admits(gang, lot, *left):
            waits[gang] = Cause.RELEASE
            continue
        draft.now.set(gang, lot)
        if not gang.planned:
            left = within(gang, [*draft.rooms(gang, lot), draft.now])
        starts[gang] = Start(lot, offer_for(gang, lot, *left), free)
    changes = {
        gang: change
        for gang, change in draft.changes.items()
        if not (gang.lot and change.lot and change.lot.seats == gang.lot.seats)
    }
    return Orders(starts, changes, waits)


def _in_fair_order(draft: Draft) -> Iterator[Gang]:
    """Guarantees first, then the team that borrows least for its weight. Within one, priority and age.

    Returning gangs lead each of the two groups.
    """
    waiting = sorted(
        (gang for gang in draft.picture.gangs if gang.lot is None), key=lambda g: (-g.priority, g.created)
    )
    lines, borrowers = defaultdict[Team, deque[Gang]](deque), list[Gang]()
    for gang in waiting:
        if not gang.returning:
            lines[gang.team].append(gang)
        elif draft.is_entitled(gang, gang.options[0].devices):
            yield gang
        else:
            borrowers.append(gang)

    def turn(team: Team) -> tuple[bool, float, float]:
        head = lines[team][0]
        return not draft.is_entitled(head, head.options[0].devices), draft.soon.share(team), head.created

    # Another team's turn comes sooner only if it loses devices, and then it can wait for the next pass.
    turns = {team: turn(team) for team in lines}
    while turns:
        team = min(turns, key=turns.__getitem__)
        if borrowers and turns[team][0]:
            yield from borrowers
            borrowers, turns = [], {team: turn(team) for team in turns}
            continue
        yield lines[team].popleft()
        if lines[team]:
            turns[team] = turn(team)
        else:
            del turns[team]
    yield from borrowers


class _Line:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._deferral = draft, Deferral(draft)
        self.served: dict[Gang, Amounts] = {}
        self.waits: dict[Gang, Cause] = {}
        self._hopeless: dict[Hashable, Cause] = {}
        self._reserved, self._vain = set[Team](), Counter[Team]()

    def serve(self, gang: Gang) -> None:
        draft = self._draft
        if cause := self._hopeless.get(gang.likeness):
            self.waits[gang] = cause
            return
        free = draft.soon.free.copy()
        seated = self._seat(gang)
        deferred = not seated and self._deferral.defers(gang)
        if seated or (not deferred and self._displace(gang)):
            self.served[gang] = free
            return
        self.waits[gang] = cause = self._cause(gang)
        if deferred:  # A reservation would keep the gangs behind it from making room for themselves.
            return
        if cause is not Cause.RESERVED:
            self._hopeless[gang.likeness] = cause
        if gang.team not in self._reserved and self._could_ever_fit(gang):
            title = title_of(draft, gang, gang.options[0].devices)
            found = reserve(
                gang, draft.soon, draft.picture, lambda one: may_evict(gang, one, draft.soon, title)
            )
            if found:
                draft.reservations.append(found._replace(borrower=None if title.entitled else gang.team))
                self._reserved.add(gang.team)

    def _seat(self, gang: Gang) -> bool:
        draft, plan = self._draft, gang.hint
        if plan and gang.planned:
            if admits(gang, plan, *within(gang, [*draft.rooms(gang, plan), draft.now])):
                draft.give(gang, plan)
                return True
            gang.planned = False
        # A larger size may be the only one for the free GPU type, or end in time for a reservation.
        for option in gang.options:
            if lot := draft.seat(gang, option):
                draft.give(gang, lot)
                return True
        return False

    def _displace(self, gang: Gang) -> bool:
        if gang.refused is not None or not gang.displaces or self._vain[gang.team] >= _MOST_VAIN_SEARCHES:
            return False
        smallest = {id(option.nodes): option for option in reversed(gang.options)}
        if make_room(self._draft, gang, sorted(smallest.values(), key=lambda option: option[:2])):
            self._hopeless.clear()
            return True
        self._vain[gang.team] += 1
        return False

    def _fits(self, gang: Gang, room: Room) -> bool:
        left = within(gang, [room])
        return any(seat(gang, option, *left, self._draft.aversion) for option in gang.options)

    def _cause(self, gang: Gang) -> Cause:
        soon, team, devices = self._draft.soon, gang.team, gang.options[0].devices
        if self._fits(gang, soon):
            return Cause.RESERVED
        kinds = set(team.kind_of[gang.reach > 0].tolist())
        limits, allowance = team.allowance(soon.usage(team), None), soon.allowance(gang)
        if kinds and min(limits.total, sum(limits.by_kind[kind] for kind in kinds)) < devices:
            return Cause.LIMIT
        if kinds and allowance.general + sum(allowance.own[kind] for kind in kinds) < devices:
            return Cause.GUARANTEE
        return Cause.ACCOUNT if soon.affordable(gang) < devices else Cause.DEVICES

    def _could_ever_fit(self, gang: Gang) -> bool:
        return self._fits(gang, self._emptied)

    @cached_property
    def _emptied(self) -> Room:
        room = self._draft.soon.copy()
        for gang in list(room.lots):
            room.set(gang, None)
        return room
