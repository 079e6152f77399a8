"""Finds the pod that a job's latest failure began in."""

from collections.abc import Sequence

from autostage.api.resources.status import FailureSummary, JobStatus
from autostage.operator.core.objects import Object, name_of
from autostage.operator.lifecycle.pod_states import Blame, created_at, failure_of


def first_failure(status: JobStatus, pods: Sequence[Object]) -> FailureSummary | None:
    """Returns the failure in the status, or a newer one that the pods show and the status does not yet."""
    if status.plan and status.holds("Admitted"):
        gang = {member.name for member in status.plan.pods}
        causes = [
            (failure.blame, failure.time or created_at(pod), failure)
            for pod in pods
            if name_of(pod) in gang
            and (failure := failure_of(name_of(pod), pod))
            # The operator may have deleted a pod since the status was read, and losing a peer is an effect.
            and failure.blame in (Blame.FINAL, Blame.JOB)
        ]
        if causes:
            _, time, first = min(causes, key=lambda cause: cause[:2])
            return FailureSummary(reason=first.reason, message=first.message, pod=first.pod, time=time)
    return status.last_failure
