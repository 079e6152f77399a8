"""Everything that a decision about one job may depend on."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from autostage.api.documents.plan import Plan
from autostage.api.resources.corrections import Pace
from autostage.operator.job import Job
from autostage.operator.objects import Object, dig, name_of
from autostage.operator.settings import Settings
from autostage.operator.specs.isolation import Endpoint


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
    """Devices that are set aside for one attempt, until its pods exist and speak for themselves."""

    attempt: int
    plan: Plan
    pods: list[Object]
    queue: str | None = None
    memory_share: float | None = None
    aggregators: Sequence[Object] = ()
    """Their pods."""
    stop_seconds: int | None = None
    """What its checkpoint needs of the grace period."""
    without_slots: str | None = None
    """Why it has none, if it might have used some."""


@dataclass(frozen=True)
class Interruption:
    """A running attempt is to checkpoint and stop."""

    cause: Literal["grow", "shrink", "rebalance", "evict", "take_slots", "yield_slots"]
    message: str
    paces: Sequence[Pace] = ()


Verdict = Grant | Obstacle | Interruption


@dataclass(frozen=True)
class Observation:
    job: Job
    now: datetime
    settings: Settings
    pods: Sequence[Object] = ()
    """The job's own, and those of an earlier job of the same name."""
    config_maps: Sequence[Object] = ()
    missing: Obstacle | None = None
    """Something that the pods would mount does not exist, or is another job's."""
    to_make: Sequence[Object] = ()
    """What they would mount, and is the operator's to make."""
    locks: list[str] | None = None
    """On its output folder."""
    api_server: Sequence[Endpoint] | None = None
    """Where it is, if the pods need rules for egress."""
    in_queue: bool = False
    refusal: Obstacle | None = None
    """The API server refused the last object that was made for the job."""
    verdict: Verdict | None = None
    """Admission's answer."""
    trouble: Obstacle | None = None
    """Admission has failed on the job."""
    trace_nodes: Sequence[str] = ()
    may_trace: bool = True
    """The namespace has a slot for another trace pod."""
    lost_nodes: Mapping[str, datetime] = field(default_factory=dict)
    """Those of the pods that are not ready, and since when."""
    silent_nodes: Collection[str] = ()
    """Those of them that fell silent together with many others."""

    def pod(self, name: str) -> Object | None:
        return next((pod for pod in self.pods if name_of(pod) == name and self.job.owns(pod)), None)

    @property
    def report_config_map(self) -> Object | None:
        return next((item for item in self.config_maps if name_of(item) == self.job.report_name), None)

    def report(self, key: str) -> str | None:
        """For the graph it is a digest."""
        return dig(self.report_config_map, "data", key)
