"""What the policy is told, and what it answers. Nodes are indices, and times are seconds."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from autostage.operator.accounting.allocation import Allocation, Amounts, SizeOption
from autostage.operator.accounting.queue_quota import NodeCounts, QueueQuota

PROMISE_SECONDS = 3600
"""No gang gets ahead of another team by a predicted end that is further off than this."""
CAUTION = 1.2
"""A gang may take this much longer than predicted."""
NEARLY_DONE_SECONDS, _NEARLY_DONE_RESTARTS = 360, 4


@dataclass(eq=False)
class Gang:
    """A job that has devices or wants some."""

    name: Hashable
    queue: QueueQuota
    demand: Amounts
    """For each device."""
    eligible: NodeCounts
    """The most that it could have of each node. Gangs that are alike share one array."""
    options: Sequence[SizeOption] = ()
    """By rising size, then time. Without any, a gang keeps what it has."""
    steps_left: float = math.inf
    """Scaled by how far its measured steps are from the predicted ones."""
    created: float = 0
    priority: int = 0
    preempts: bool = True
    resumable: bool = True
    restart_seconds: float = 0
    node_multiple: int = 1
    """Its devices on each node are a multiple of this."""
    single_node: bool = False
    quota_per_device: Mapping[Hashable, float] = field(default_factory=dict)
    """For each device, on `Snapshot.quota_left`."""

    # Of a gang that has devices.
    allocation: Allocation | None = None
    interruptible_at: float = math.inf
    """From this time on it may be interrupted."""
    grows: bool = True
    terminating: bool = False
    """Its pods are stopping."""

    # Of one that wants some.
    waiting_since: float = 0
    returning: bool = False
    """It was stopped only to start again, so it goes before the others."""
    displaces: bool = True
    """Otherwise no other gang is stopped for it."""
    preferred: Allocation | None = None
    """Where it would like to be."""
    planned: bool = False
    """The hint is a plan's, and it takes that or starts afresh."""
    free_at_no_fit: Amounts | None = None
    """What was free when no plan fitted. It needs more than that somewhere."""
    avoided_nodes: Sequence[int] = ()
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

    @property
    def equivalence_key(self) -> Hashable:
        """Two waiting gangs with the same one fit in the same places."""
        places = tuple((option.devices, id(option.nodes)) for option in self.options)
        rights = (self.priority, self.preempts, self.displaces, self.resumable)
        terms = (*rights, self.node_multiple, self.single_node, id(self.free_at_no_fit))
        return (
            self.queue,
            id(self.eligible),
            self.demand.tobytes(),
            tuple(self.quota_per_device.items()),
            places,
            terms,
        )


@dataclass(frozen=True)
class Snapshot:
    now: float
    free: Amounts
    """On each node, beside all pods."""
    gangs: Sequence[Gang]
    quota_left: Mapping[Hashable, float] = field(default_factory=dict)
    """What is left of each limit outside the queues, such as a ResourceQuota."""
    patience_seconds: float = math.inf
    """Once a gang has waited this long, no other may use its devices for being predicted to end in time."""


class WaitReason(Enum):
    """Of a wait."""

    DEVICES = auto()
    QUEUE_LIMIT = auto()
    GUARANTEE = auto()
    RESOURCE_QUOTA = auto()
    RESERVED = auto()
    """The free devices are kept for a gang that is ahead."""
    RELEASE = auto()
    """It has its devices as soon as others have stopped."""


class Nomination(NamedTuple):
    allocation: Allocation
    offer: NodeCounts
    """A plan may take as many devices as the lot has, from any of these."""
    free: Amounts
    """What was free on each node before it was placed. See `Gang.free_at_no_fit`."""
    keeps_plan: bool
    """The gang has a plan, and the allocation is that plan's."""


class Reallocation(NamedTuple):
    """For a gang that has devices."""

    allocation: Allocation | None
    """None evicts it."""
    beneficiary: Gang
    """Itself, if it grows."""


class ScheduleResult(NamedTuple):
    nominations: dict[Gang, Nomination]
    reallocations: dict[Gang, Reallocation]
    waits: dict[Gang, WaitReason]
