"""What it means when the API server will not make one of a job's objects."""

from datetime import datetime

from autostage.operator.core.job import Job
from autostage.operator.core.objects import Object, name_of
from autostage.operator.core.verdicts import Obstacle
from autostage.operator.kube.client import ApiError
from autostage.operator.specs.network import refusal_advice


class Refused(Exception):
    def __init__(self, item: Object, error: ApiError) -> None:
        super().__init__(name_of(item), error)
        self.item, self.kind, self.error = item, item["kind"], error

    @property
    def is_passing(self) -> bool:
        """It says nothing of the object. A quota's 409 is a race for its status, and not for the name."""
        code, message = self.error.code, self.error.message
        return code in (401, 408, 429) or code >= 500 or (code == 409 and "already exists" not in message)

    @property
    def is_invalid(self) -> bool:
        """Kubernetes itself finds it malformed. A policy or a webhook may deny with the same codes."""
        code, message = self.error.code, self.error.message
        denied = "is forbidden" in message or message.startswith("admission webhook")
        return (code in (400, 422) and message.startswith(f"{self.kind} ")) or (code == 413 and not denied)

    @property
    def is_over_quota(self) -> bool:
        """Quotas are asked last, so every other check has passed."""
        return self.error.code == 403 and "exceeded quota" in self.error.message

    @property
    def message(self) -> str:
        remedy = "; correct spec.template" if self.is_invalid and self.kind == "Pod" else ""
        text = f"the cluster refused {self.kind} {name_of(self.item)}: {self.error.message:.1000}"
        return text + remedy + refusal_advice(self.item, self.error.message)


def obstacle_for(job: Job, refused: Refused, until: datetime | None = None, tries: int = 1) -> Obstacle:
    """Policies and quotas change. So does what makes a pod invalid, if the job has had valid ones."""
    if refused.is_invalid and job.status.plan is None:
        return Obstacle(
            "InvalidTemplate" if refused.kind == "Pod" else "Refused", refused.message, final=True
        )
    return Obstacle("Refused", refused.message, until=until, tries=tries)
