"""What the policy is told, and what it answers. Nodes are indices, and times are seconds."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from autostage.operator.accounting.allocation import Amounts, Lot, Option
from autostage.operator.accounting.queue_quota import Counts, Team

PROMISE_SECONDS = 3600
"""No gang gets ahead of another team by a predicted end that is further off than this."""
CAUTION = 1.2
"""A gang may take this much longer than predicted."""
NEARLY_DONE_SECONDS, _NEARLY_DONE_RESTARTS = 360, 4


@dataclass(eq=False)
class Gang:
    """A job that has devices or wants some."""

    name: Hashable
    team: Team
    demand: Amounts
    """For each device."""
    reach: Counts
    """The most that it could have of each node. Gangs that are alike share one array."""
    options: Sequence[Option] = ()
    """By rising size, then time. Without any, a gang keeps what it has."""
    steps_left: float = math.inf
    """Scaled by how far its measured steps are from the predicted ones."""
    created: float = 0
    priority: int = 0
    preempts: bool = True
    resumable: bool = True
    restart_seconds: float = 0
    grain: int = 1
    """Its devices on each node are a multiple of this."""
    single_node: bool = False
    draws: Mapping[Hashable, float] = field(default_factory=dict)
    """For each device, on `Picture.accounts`."""

    # Of a gang that has devices.
    lot: Lot | None = None
    settled: float = math.inf
    """From this time on it may be interrupted."""
    grows: bool = True
    leaving: bool = False
    """Its pods are stopping."""

    # Of one that wants some.
    waiting_since: float = 0
    returning: bool = False
    """It was stopped only to start again, so it goes before the others."""
    displaces: bool = True
    """Otherwise no other gang is stopped for it."""
    hint: Lot | None = None
    """Where it would like to be."""
    planned: bool = False
    """The hint is a plan's, and it takes that or starts afresh."""
    refused: Amounts | None = None
    """What was free when no plan fitted. It needs more than that somewhere."""
    shunned: Sequence[int] = ()
    """Nodes that it takes only if no others will do."""

    overdue: bool = False
    """It has run past its predicted end, so `steps_left` no longer counts in its favour."""

    def seconds_left(self, step_seconds: float) -> float:
        """As far as others can rely on it."""
        seconds = self.steps_left * step_seconds
        return max(seconds, PROMISE_SECONDS) if self.overdue else seconds

    def is_nearly_done(self, step_seconds: float) -> bool:
        """Then it is left alone, unless a guarantee or a priority asks for its devices."""
        limit = min(_NEARLY_DONE_RESTARTS * self.restart_seconds, NEARLY_DONE_SECONDS)
        return self.seconds_left(step_seconds) < limit

    @cached_property
    def likeness(self) -> Hashable:
        """Two waiting gangs with the same one fit in the same places."""
        places = tuple((option.devices, id(option.nodes)) for option in self.options)
        rights = (self.priority, self.preempts, self.displaces, self.resumable)
        terms = (*rights, self.grain, self.single_node, id(self.refused))
        return self.team, id(self.reach), self.demand.tobytes(), tuple(self.draws.items()), places, terms


@dataclass(frozen=True)
class Picture:
    now: float
    free: Amounts
    """On each node, beside all pods."""
    gangs: Sequence[Gang]
    accounts: Mapping[Hashable, float] = field(default_factory=dict)
    """What is left of each limit outside the queues, such as a ResourceQuota."""
    patience_seconds: float = math.inf
    """Once a gang has waited this long, no other may use its devices for being predicted to end in time."""


class Cause(Enum):
    """Of a wait."""

    DEVICES = auto()
    LIMIT = auto()
    GUARANTEE = auto()
    ACCOUNT = auto()
    RESERVED = auto()
    """The free devices are kept for a gang that is ahead."""
    RELEASE = auto()
    """It has its devices as soon as others have stopped."""


class Start(NamedTuple):
    lot: Lot
    offer: Counts
    """A plan may take as many devices as the lot has, from any of these."""
    free: Amounts
    """For `Gang.refused`."""


class Change(NamedTuple):
    """For a gang that has devices."""

    lot: Lot | None
    """None evicts it."""
    beneficiary: Gang
    """Itself, if it grows."""


class Orders(NamedTuple):
    starts: dict[Gang, Start]
    changes: dict[Gang, Change]
    waits: dict[Gang, Cause]
