"""What should happen to one job: objects to make and delete, its status, and Events."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from autostage.api.resources.status import Applied, Condition, ConditionType, JobStatus, Phase
from autostage.operator.core.objects import Object
from autostage.operator.core.verdicts import Obstacle
from autostage.operator.kube.client import Kind
from autostage.operator.kube.events import Event

MAX_MESSAGE_LENGTH = 1500


class Deletion(NamedTuple):
    """An object to delete. Without `grace_seconds`, its own grace period applies."""

    item: Object
    grace_seconds: int | None = None


@dataclass
class Decision:
    """The result of one reconcile, applied as `create`, `discard`, `status`, `events`, `untrack`, `delete`.

    In that order, a status that says Admitted proves that every pod was created, and a failure's cause is
    stored before the pods that show it are gone.
    """

    now: datetime
    status: JobStatus
    create: list[Object] = field(default_factory=list)
    discard: list[tuple[Kind, str]] = field(default_factory=list)
    """Objects to delete by name, since the cache does not hold their kind."""
    events: list[Event] = field(default_factory=list)
    untrack: list[Object] = field(default_factory=list)
    """Pods whose finalizer to remove, since the status no longer depends on how they end."""
    delete: list[Deletion] = field(default_factory=list)
    wants_devices: bool = False
    keeps_place: bool = False
    """The job stays in admission's queue, though it cannot start yet.

    Either its earlier pods are still stopping, or its trace pod needs the CPU and memory of one device.
    """
    wants_trace_slot: bool = False
    tracing: bool = False
    """The trace pod is still needed."""
    node_fault: tuple[str, str] | None = None
    """A node whose hardware has just failed the job, and the reason."""
    recheck_time: datetime | None = None

    @property
    def timestamp(self) -> datetime:
        """Now, as Kubernetes writes times."""
        return self.now.replace(microsecond=0)

    def requeue_at(self, time: datetime) -> None:
        """Has the job reconciled again by `time`, if that is in the future."""
        if time > self.now:
            self.recheck_time = min(time, self.recheck_time or time)

    def reached_or_requeue(self, time: datetime) -> bool:
        """Returns whether `time` has come. If not, the job is requeued for that time."""
        self.requeue_at(time)
        return self.now >= time

    @property
    def applied(self) -> Applied:
        self.status.applied = self.status.applied or Applied()
        return self.status.applied

    def set_phase(self, phase: Phase, message: str) -> None:
        self.status.phase, self.status.message = phase, message[:MAX_MESSAGE_LENGTH]

    def add_event(self, reason: str, message: str, warning: bool = False) -> None:
        self.events.append(Event(reason, message[:MAX_MESSAGE_LENGTH], warning))

    def set_condition(self, kind: ConditionType, holds: bool, reason: str, message: str = "") -> bool:
        """Returns whether the condition's status or reason changed. A new message alone does not count."""
        old = self.status.condition(kind)
        unchanged = old if old and (old.status == "True") == holds else None
        new = Condition(
            type=kind,
            status="True" if holds else "False",
            reason=reason,
            message=message[:MAX_MESSAGE_LENGTH],
            last_transition_time=unchanged.last_transition_time if unchanged else self.timestamp,
        )
        conditions = self.status.conditions
        self.status.conditions = [new if c is old else c for c in conditions] if old else [*conditions, new]
        return unchanged is None or unchanged.reason != reason

    def end_attempt(self, reason: str, message: str = "") -> None:
        """Ends the attempt, if there is one. `clean_up` then deletes its pods."""
        self.set_condition("Admitted", False, reason, message)
        self.set_condition("Running", False, reason)

    def block(self, obstacle: Obstacle) -> None:
        """Makes the job wait for the obstacle, or fails the job if that is final."""
        if obstacle.final:
            self.fail(obstacle.reason, obstacle.message)
            return
        self.set_phase("Waiting", obstacle.message)
        self.set_condition("Planned", False, obstacle.reason)
        if self.set_condition("Admitted", False, obstacle.reason, obstacle.message):
            self.add_event(obstacle.reason, obstacle.message, warning=True)
        if obstacle.until:
            self.requeue_at(obstacle.until)

    def fail(self, reason: str, message: str) -> None:
        self._finish("Failed", "Failed", reason, message)

    def complete(self, message: str) -> None:
        self._finish("Succeeded", "Complete", "Completed", message)

    def _finish(self, phase: Phase, kind: ConditionType, reason: str, message: str) -> None:
        self.set_phase(phase, message)
        self.end_attempt(phase)
        if not self.status.holds("Planned"):
            self.set_condition("Planned", False, reason)
        self.set_condition(kind, True, reason, message)
        self.status.completion_time, self.status.retry_time = self.timestamp, None
        self.add_event(reason, message, warning=phase == "Failed")
