"""What admission answers for a job, and `lifecycle` acts on: start, wait or stop."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from autostage.api.documents.plan import Plan
from autostage.api.resources.corrections import Pace
from autostage.operator.core.objects import Object


@dataclass(frozen=True)
class Obstacle:
    """Why a job cannot go on. It waits, unless the obstacle is final."""

    reason: str
    message: str
    final: bool = False
    until: datetime | None = None
    """When to try again, if no watch will tell."""
    tries: int = 1


@dataclass(frozen=True)
class Grant:
    """Devices that are reserved for one attempt, with its plan and pods, until those pods exist."""

    attempt: int
    plan: Plan
    pods: list[Object]
    queue: str | None = None
    memory_share: float | None = None
    aggregators: Sequence[Object] = ()
    """The aggregators' pods."""
    stop_seconds: int | None = None
    """How much of the grace period the job needs to write a checkpoint."""
    without_slots: str | None = None
    """Why the job has no aggregation slots, if it could have used some."""


@dataclass(frozen=True)
class Interruption:
    """An order to a running attempt to write a checkpoint and stop."""

    cause: Literal["grow", "shrink", "rebalance", "evict", "take_slots", "yield_slots"]
    message: str
    paces: Sequence[Pace] = ()


Verdict = Grant | Obstacle | Interruption
