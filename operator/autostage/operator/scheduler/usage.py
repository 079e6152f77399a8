"""The books of one moment: who has what, and what is left."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from autostage.operator.accounting.allocation import Lot
from autostage.operator.accounting.queue_quota import Allowance, Counts, Team, Usage
from autostage.operator.scheduler.snapshot import Gang, Picture

_ROUNDING = 1e-6


class Room:
    def __init__(self, picture: Picture) -> None:
        self.free, self.accounts = picture.free.copy(), dict(picture.accounts)
        self.lots = {gang: gang.lot for gang in picture.gangs if gang.lot}
        self._usage: dict[tuple[Team, bool], list[int]] = {}
        """Of all of a team's gangs, and of those that cannot resume."""
        for gang, lot in self.lots.items():
            self._count(gang, lot, 1)

    def copy(self) -> "Room":
        other = copy.copy(self)
        other.free, other.accounts, other.lots = self.free.copy(), dict(self.accounts), dict(self.lots)
        other._usage = {key: list(usage) for key, usage in self._usage.items()}
        return other

    def usage(self, team: Team, fixed: bool = False) -> Usage:
        return self._usage.get((team, fixed)) or [0] * len(team.limit_by_kind)

    def borrows(self, team: Team) -> bool:
        return team.borrowed(self.usage(team)) > 0

    def share(self, team: Team) -> float:
        return team.share(self.usage(team))

    def set(self, gang: Gang, lot: Lot | None) -> None:
        if old := self.lots.pop(gang, None):
            self._book(gang, old, -1)
        if lot:
            self.lots[gang] = lot
            self._book(gang, lot, 1)

    def devices_for(self, gang: Gang) -> Counts:
        needed = gang.demand > 0
        room = (self.free[:, needed] / gang.demand[needed]).min(axis=1) + _ROUNDING
        return np.minimum(np.maximum(room, 0), gang.reach).astype(np.int64)

    def lacks_gpus(self, gang: Gang, devices: int) -> bool:
        """Even with its own, and wherever they are. This is much quicker than a search for seats."""
        each, lot, own = gang.demand[0], self.lots.get(gang), 0.0
        if lot:
            own = lot.devices * each if lot.taken is None else sum(one[0] for one in lot.taken.values())
        return bool(np.maximum(self.free[:, 0], 0).sum() + own < (devices - 0.5) * each)

    def allowance(self, gang: Gang, entitled: bool = False) -> Allowance:
        """With `entitled`, only as far as the team's guarantee goes."""
        team = gang.team
        bound = entitled or (team.metered and not gang.resumable)
        allowance = team.allowance(self.usage(team), self.usage(team, fixed=not entitled) if bound else None)
        allowance.total = min(allowance.total, self.affordable(gang))
        return allowance

    def affordable(self, gang: Gang) -> float:
        devices = (self.accounts[name] / each + _ROUNDING for name, each in gang.draws.items() if each)
        return min(devices, default=math.inf)

    def _book(self, gang: Gang, lot: Lot, sign: int) -> None:
        taken = lot.taken
        if taken is None:
            taken = {node: devices * gang.demand for node, devices in lot.seats.items()}
        for node, amounts in taken.items():
            self.free[node] -= sign * amounts
        for name, each in gang.draws.items():
            self.accounts[name] -= sign * each * lot.devices
        self._count(gang, lot, sign)

    def _count(self, gang: Gang, lot: Lot, sign: int) -> None:
        team = gang.team
        for fixed in (False,) if gang.resumable else (False, True):
            usage = self._usage.setdefault((team, fixed), [0] * len(team.limit_by_kind))
            for node, devices in lot.seats.items():
                usage[team.kind_of[node]] += sign * devices


@contextmanager
def without(gang: Gang, rooms: Iterable[Room]) -> Iterator[None]:
    """A gang may have its own devices again."""
    lots = [(room, room.lots[gang]) for room in rooms if gang in room.lots]
    for room, _ in lots:
        room.set(gang, None)
    try:
        yield
    finally:
        for room, lot in lots:
            room.set(gang, lot)
