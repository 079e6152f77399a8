"""Interprets the API server's refusal to create one of a job's objects."""

from datetime import datetime

from autostage.operator.core.job import Job
from autostage.operator.core.objects import Object, name_of
from autostage.operator.core.verdicts import Obstacle
from autostage.operator.kube.client import ApiError
from autostage.operator.specs.network import refusal_advice


class Refused(Exception):
    """The API server did not create this object."""

    def __init__(self, item: Object, error: ApiError) -> None:
        super().__init__(name_of(item), error)
        self.item, self.kind, self.error = item, item["kind"], error

    @property
    def is_transient(self) -> bool:
        """Whether a retry may succeed. A 409 without "already exists" is a race for a quota's status."""
        code, message = self.error.code, self.error.message
        return code in (401, 408, 429) or code >= 500 or (code == 409 and "already exists" not in message)

    @property
    def is_invalid(self) -> bool:
        """Whether Kubernetes itself finds the object malformed. Policies and webhooks use the same codes."""
        code, message = self.error.code, self.error.message
        denied = "is forbidden" in message or message.startswith("admission webhook")
        return (code in (400, 422) and message.startswith(f"{self.kind} ")) or (code == 413 and not denied)

    @property
    def is_over_quota(self) -> bool:
        """Whether a ResourceQuota refused it. Quotas are checked last, so all else has passed."""
        return self.error.code == 403 and "exceeded quota" in self.error.message

    @property
    def message(self) -> str:
        remedy = "; correct spec.template" if self.is_invalid and self.kind == "Pod" else ""
        text = f"the cluster refused {self.kind} {name_of(self.item)}: {self.error.message:.1000}"
        return text + remedy + refusal_advice(self.item, self.error.message)


def obstacle_for(job: Job, refused: Refused, until: datetime | None = None, tries: int = 1) -> Obstacle:
    """Returns what the job waits for after a refusal.

    That is final only for a malformed object of a job that has never started. Policies and quotas change, and
    if the job has had valid pods, it is the cluster's rules that changed.
    """
    if refused.is_invalid and job.status.plan is None:
        return Obstacle(
            "InvalidTemplate" if refused.kind == "Pod" else "Refused", refused.message, final=True
        )
    return Obstacle("Refused", refused.message, until=until, tries=tries)
