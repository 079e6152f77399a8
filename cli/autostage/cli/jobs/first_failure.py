"""Which pod a job's latest failure began in."""

from collections.abc import Sequence

from autostage.api.resources.status import FailureSummary, JobStatus
from autostage.operator.lifecycle.pod_states import Blame, created_at, ending_of
from autostage.operator.objects import Object, name_of


def first_failure(status: JobStatus, pods: Sequence[Object]) -> FailureSummary | None:
    """The operator's verdict. Until it has one on the present attempt, the pods are judged as it would."""
    if status.plan and status.holds("Admitted"):
        gang = {member.name for member in status.plan.pods}
        causes = [
            (ending.blame, ending.time or created_at(pod), ending)
            for pod in pods
            if name_of(pod) in gang
            and (ending := ending_of(name_of(pod), pod))
            # The operator may have deleted a pod since the status was read, and a peer's loss is no cause.
            and ending.blame in (Blame.FINAL, Blame.JOB)
        ]
        if causes:
            _, time, first = min(causes, key=lambda cause: cause[:2])
            return FailureSummary(reason=first.reason, message=first.message, pod=first.pod, time=time)
    return status.last_failure
