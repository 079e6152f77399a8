"""The scheduler's input and its result. Nodes are indices into the node table, and times are seconds."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from autostage.operator.accounting.allocation import Allocation, Amounts, SizeOption
from autostage.operator.accounting.queue_quota import NodeCounts, QueueQuota

PROMISE_SECONDS = 3600
"""A predicted end is relied on only this far ahead, so that no queue gains much by a false one."""
CAUTION = 1.2
"""A gang may take this much longer than predicted."""
NEARLY_DONE_SECONDS, _NEARLY_DONE_RESTARTS = 360, 4


@dataclass(eq=False)
class Gang:
    """A job as the scheduler sees it: devices that it holds or wants, all at once or not at all."""

    name: Hashable
    queue: QueueQuota
    demand: Amounts
    """The resources that each of its devices takes from a node."""
    eligible: NodeCounts
    """The most devices that it could have on each node. Equivalent gangs share one array."""
    options: Sequence[SizeOption] = ()
    """Its possible sizes, by rising size and then step time. Without any, it keeps what it has."""
    steps_left: float = math.inf
    """Scaled by its measured step time over the predicted one."""
    created: float = 0
    priority: int = 0
    preempts: bool = True
    resumable: bool = True
    restart_seconds: float = 0
    node_multiple: int = 1
    """Its devices on each node are a multiple of this."""
    single_node: bool = False
    quota_per_device: Mapping[Hashable, float] = field(default_factory=dict)
    """What each device takes from the entries of `Snapshot.quota_left`."""

    # These apply to a gang that holds devices.
    allocation: Allocation | None = None
    interruptible_at: float = math.inf
    """The end of its minimum run time."""
    grows: bool = True
    terminating: bool = False
    """Its pods are stopping."""

    # These apply to a pending gang. Any field that decides whether it fits belongs in `equivalence_key`.
    waiting_since: float = 0
    returning: bool = False
    """It was stopped only to start again, so it goes before the others."""
    displaces: bool = True
    """If false, no other gang is stopped for it."""
    preferred: Allocation | None = None
    """The allocation that it should get if that is free."""
    planned: bool = False
    """`preferred` comes from a plan, so it gets exactly that or is placed from scratch."""
    free_at_no_fit: Amounts | None = None
    """What was free when no plan fitted. It is tried again only once some node has more."""
    avoided_nodes: Sequence[int] = ()
    """Nodes that it takes only if no others will do."""

    overdue: bool = False
    """It has run past its predicted end, so `steps_left` no longer counts in its favour."""

    def seconds_left(self, step_seconds: float) -> float:
        """Returns its remaining time, as far as others can rely on it."""
        seconds = self.steps_left * step_seconds
        return max(seconds, PROMISE_SECONDS) if self.overdue else seconds

    def is_nearly_done(self, step_seconds: float) -> bool:
        """Such a gang is left alone, unless a guarantee or a priority asks for its devices."""
        limit = min(_NEARLY_DONE_RESTARTS * self.restart_seconds, NEARLY_DONE_SECONDS)
        return self.seconds_left(step_seconds) < limit

    @property
    def equivalence_key(self) -> Hashable:
        """Pending gangs with equal keys fit in the same places, so one failure stands for all of them."""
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
    """The cluster at one moment. It is all that the scheduler reads, and the scheduler never changes it."""

    now: float
    free: Amounts
    """The resources on each node that no pod requests."""
    gangs: Sequence[Gang]
    quota_left: Mapping[Hashable, float] = field(default_factory=dict)
    """What is left of each limit outside the queues, such as a ResourceQuota."""
    patience_seconds: float = math.inf
    """Once a gang has waited this long, no other may use its devices for being predicted to end in time."""


class WaitReason(Enum):
    """Why the scheduler has no devices for a pending gang. `admission/wait_reasons.py` words each one."""

    DEVICES = auto()
    QUEUE_LIMIT = auto()
    GUARANTEE = auto()
    RESOURCE_QUOTA = auto()
    RESERVED = auto()
    """The free devices are kept for a gang that is ahead."""
    RELEASE = auto()
    """It has its devices as soon as others have stopped."""


class Nomination(NamedTuple):
    """Devices on which a pending gang can start now."""

    allocation: Allocation
    offer: NodeCounts
    """The devices on each node from which the planner may choose as many as the allocation has."""
    free: Amounts
    """What was free on each node before it was placed. See `Gang.free_at_no_fit`."""
    keeps_plan: bool
    """The gang has a plan, and the allocation is that plan's."""


class Reallocation(NamedTuple):
    """A new size, or an eviction, for a gang that holds devices."""

    allocation: Allocation | None
    """None evicts it."""
    beneficiary: Gang
    """The gang for whose sake it changes. That is itself if it grows."""


class ScheduleResult(NamedTuple):
    """What one cycle has decided. Every pending gang is in either `nominations` or `waits`."""

    nominations: dict[Gang, Nomination]
    reallocations: dict[Gang, Reallocation]
    waits: dict[Gang, WaitReason]
