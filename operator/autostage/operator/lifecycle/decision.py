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
    item: Object
    grace_seconds: int | None = None


@dataclass
class Decision:
    """Carried out in this order: `create`, `discard`, `status`, `events`, `untrack`, `delete`.

    So a status that says Admitted proves that every pod was made, and a failure's cause is stored
    before the pods that show it are gone.
    """

    now: datetime
    status: JobStatus
    create: list[Object] = field(default_factory=list)
    discard: list[tuple[Kind, str]] = field(default_factory=list)
    """Objects to delete by name, since the cache does not hold their kind."""
    events: list[Event] = field(default_factory=list)
    untrack: list[Object] = field(default_factory=list)
    """Pods whose end the status no longer waits for."""
    delete: list[Deletion] = field(default_factory=list)
    wants_devices: bool = False
    keeps_place: bool = False
    """It will want devices once its pods have stopped, or its trace pod needs the CPU and memory of one."""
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

    def reached(self, time: datetime) -> bool:
        """Whether `time` has come. If not, the job is looked at again then."""
        if self.now >= time:
            return True
        self.recheck_time = min(time, self.recheck_time or time)
        return False

    @property
    def applied(self) -> Applied:
        self.status.applied = self.status.applied or Applied()
        return self.status.applied

    def enter(self, phase: Phase, message: str) -> None:
        self.status.phase, self.status.message = phase, message[:MAX_MESSAGE_LENGTH]

    def tell(self, reason: str, message: str, warning: bool = False) -> None:
        self.events.append(Event(reason, message[:MAX_MESSAGE_LENGTH], warning))

    def set(self, kind: ConditionType, holds: bool, reason: str, message: str = "") -> bool:
        """Returns whether that is news, which a change of wording alone is not."""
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

    def release(self, reason: str, message: str = "") -> None:
        """End the attempt, if there is one. Its pods are deleted because it is no longer admitted."""
        self.set("Admitted", False, reason, message)
        self.set("Running", False, reason)

    def block(self, obstacle: Obstacle) -> None:
        if obstacle.final:
            self.fail(obstacle.reason, obstacle.message)
            return
        self.enter("Waiting", obstacle.message)
        self.set("Planned", False, obstacle.reason)
        if self.set("Admitted", False, obstacle.reason, obstacle.message):
            self.tell(obstacle.reason, obstacle.message, warning=True)
        if obstacle.until:
            self.reached(obstacle.until)

    def fail(self, reason: str, message: str) -> None:
        self._finish("Failed", "Failed", reason, message)

    def complete(self, message: str) -> None:
        self._finish("Succeeded", "Complete", "Completed", message)

    def _finish(self, phase: Phase, kind: ConditionType, reason: str, message: str) -> None:
        self.enter(phase, message)
        self.release(phase)
        if not self.status.holds("Planned"):
            self.set("Planned", False, reason)
        self.set(kind, True, reason, message)
        self.status.completion_time, self.status.retry_time = self.timestamp, None
        self.tell(reason, message, warning=phase == "Failed")
