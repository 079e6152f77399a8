"""Makes room for a gang that has a claim to it: by shrinking others if that is enough, and by the fewest."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from autostage.operator.accounting.allocation import Lot, Option
from autostage.operator.scheduler.assignment import Draft
from autostage.operator.scheduler.node_fit import within
from autostage.operator.scheduler.snapshot import Gang
from autostage.operator.scheduler.usage import Room, without
from autostage.operator.scheduler.utility import Worth


class Cut(NamedTuple):
    victim: Gang
    lot: Lot | None
    """What it keeps."""


class Title(NamedTuple):
    """What a gang's guarantee gives it, at one size."""

    entitled: bool
    kinds: Collection[int] = ()
    """Those of which its team is guaranteed enough for all of it."""


def title_of(draft: Draft, gang: Gang, devices: int) -> Title:
    held = draft.soon.lots[gang].devices if gang in draft.soon.lots else 0
    if not draft.is_entitled(gang, devices - held):
        return Title(False)
    if not any(gang.team.guaranteed_by_kind):
        return Title(True)
    with without(gang, [draft.soon]):
        own = draft.soon.allowance(gang, entitled=True).own
    return Title(True, [kind for kind, left in enumerate(own) if left >= devices])


def _are_teammates(gang: Gang, other: Gang) -> bool:
    """A queue has one `Team` for each type of device."""
    return gang.team.name == other.team.name


def _is_ahead(gang: Gang, victim: Gang, room: Room) -> bool:
    """Whether it is older, and would start first if both waited. Then the victim may have been backfilled."""
    if victim.created <= gang.created or victim not in room.lots:
        return False
    if _are_teammates(gang, victim):
        return victim.priority == gang.priority
    borrowed = victim.team.borrowed(room.usage(victim.team)) - room.lots[victim].devices
    return borrowed / victim.team.weight >= room.share(gang.team)


def may_evict(gang: Gang, victim: Gang, room: Room, title: Title) -> bool:
    if not (gang.displaces and victim.resumable and victim.lot):
        return False
    if victim.overdue and gang.lot is None and _is_ahead(gang, victim, room):
        return True
    if _are_teammates(gang, victim):
        return gang.preempts and victim.priority < gang.priority
    if title.entitled and room.borrows(victim.team):
        return True
    # A guarantee of any GPUs gives way to one of this type.
    team, usage = victim.team, room.usage(victim.team)
    kinds = (team.kind_of[node] for node in victim.lot.seats if gang.team.kind_of[node] in title.kinds)
    return any(usage[kind] > team.guaranteed_by_kind[kind] for kind in kinds)


def may_shrink(gang: Gang, victim: Gang, room: Room) -> bool:
    """Without a claim on it, as between equals."""
    if victim.is_nearly_done(room.lots[victim].step_seconds):
        return False
    return victim.priority <= gang.priority if _are_teammates(gang, victim) else room.borrows(victim.team)


def smaller_lots(victim: Gang, lot: Lot, gang: Gang) -> Iterator[Lot]:
    """Parts of the lot, the smallest first. They leave the gang as much as they can."""
    nodes = sorted(lot.seats, key=lambda node: (gang.reach[node] > 0, -lot.seats[node]))
    found = 0
    for option in victim.options:
        seats, wanted = {}, option.devices
        for node in nodes if found < wanted < lot.devices else ():
            if wanted and (option.nodes is None or option.nodes[node]):
                seats[node] = min(lot.seats[node], wanted)
                wanted -= seats[node]
        if not wanted:
            found = option.devices
            yield Lot(seats, option.step_seconds)


def make_room(draft: Draft, gang: Gang, options: Sequence[Option], entitled_only: bool = False) -> bool:
    """Seats the gang at one of the options, if its claims allow."""
    for evicting in (False, True):
        for option in options:
            full = title_of(draft, gang, option.devices)
            for title in [full] * full.entitled + [Title(False)] * (not entitled_only):
                if _Search(draft, gang, option, title).run(evicting):
                    return True
    return False


class _Search:
    def __init__(self, draft: Draft, gang: Gang, option: Option, title: Title) -> None:
        self._draft, self._gang, self._option, self._title = draft, gang, option, title
        self._room = draft.soon.copy()
        self._made: list[Cut] = []

    def run(self, evicting: bool) -> bool:
        cuts = self._cuts(evicting)
        for cut in cuts:
            if self._allows(cut) and self._make(cut):
                break
        else:
            return False
        self._spare_needless()
        self._lighten_last(cuts)
        lot = self._lot()
        for victim, kept in self._made:
            self._draft.give(victim, kept, self._gang)
        self._draft.give(self._gang, lot)
        return True

    def _cuts(self, evicting: bool) -> list[Cut]:
        """Shrinks before evictions, then the lowest priority, then whatever frees most, then the youngest."""
        draft, cuts = self._draft, []
        for victim, lot in self._room.lots.items():
            if victim is not self._gang and draft.may_interrupt(victim):
                kept = next(smaller_lots(victim, lot, self._gang), None)
                cuts += [Cut(victim, kept)] * (kept is not None) + [Cut(victim, None)] * evicting
        return sorted(
            cuts,
            key=lambda cut: (cut.lot is None, cut.victim.priority, -self._frees(cut), -cut.victim.created),
        )

    def _frees(self, cut: Cut) -> int:
        kept, seats = cut.lot.seats if cut.lot else {}, self._draft.soon.lots[cut.victim].seats
        own = cut.victim.team is self._gang.team  # That frees quota, wherever it is.
        return sum(
            count - kept.get(node, 0) for node, count in seats.items() if own or self._gang.reach[node]
        )

    def _allows(self, cut: Cut) -> bool:
        gang, victim, room = self._gang, cut.victim, self._room
        if not self._frees(cut):
            return False
        if may_evict(gang, victim, room, self._title):
            return True
        if cut.lot is None or not may_shrink(gang, victim, room):
            return False
        return _are_teammates(gang, victim) or room.share(gang.team) < room.share(victim.team)

    def _lot(self) -> Lot | None:
        return self._draft.seat(self._gang, self._option, self._room, self._title.entitled)

    def _make(self, cut: Cut) -> bool:
        self._made.append(cut)
        self._room.set(*cut)
        return self._lot() is not None

    def _undo(self, cut: Cut) -> None:
        self._made.remove(cut)
        left = [other.lot for other in self._made if other.victim is cut.victim]
        self._room.set(cut.victim, left[-1] if left else self._draft.soon.lots[cut.victim])

    def _spare_needless(self) -> None:
        for cut in self._made[::-1]:
            if cut.lot is not None and Cut(cut.victim, None) in self._made:
                self._made.remove(cut)
                continue
            self._undo(cut)
            if self._lot() is None:
                self._make(cut)

    def _lighten_last(self, cuts: list[Cut]) -> None:
        """A victim that loses less may do for the one that frees least."""
        if not self._made:
            return
        last = max(self._made, key=cuts.index)
        self._undo(last)
        taken = {cut.victim for cut in self._made}
        rank = (last.lot is None, last.victim.priority)
        peers = [
            cut for cut in cuts if (cut.lot is None, cut.victim.priority) == rank and cut.victim not in taken
        ]
        harm = self._harms([last, *peers])
        for cut in sorted(peers, key=lambda cut: harm[cut.victim]):
            if harm[cut.victim] < harm[last.victim] and self._allows(cut):
                if self._make(cut):
                    return
                self._undo(cut)
        self._make(last)

    def _harms(self, cuts: list[Cut]) -> dict[Gang, float]:
        """Of cuts that all evict, or all shrink. A shrunk victim takes back what the gang does not need."""
        if cuts[0].lot is None or len(cuts) == 1:
            return {cut.victim: self._frees(cut) for cut in cuts}
        worth, harms = Worth(self._draft), dict[Gang, float]()
        needed = max(self._option.devices - int(within(self._gang, [self._room])[0].sum()), 1)
        for victim, smallest in cuts:
            lot = self._draft.soon.lots[victim]
            enough = [
                one for one in smaller_lots(victim, lot, self._gang) if one.devices <= lot.devices - needed
            ]
            harms[victim] = -worth.gain(victim, lot, enough[-1] if enough else smallest or lot)
        return harms
