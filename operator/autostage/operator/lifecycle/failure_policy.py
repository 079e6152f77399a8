"""Whether and when a job is tried again after one of its pods went wrong."""

from autostage.api.documents.reports import OUT_OF_MEMORY
from autostage.api.resources.corrections import Corrections
from autostage.api.resources.job import JobSpec
from autostage.api.resources.status import FailureSummary, JobStatus
from autostage.operator.core.backoff import retry_delay
from autostage.operator.lifecycle.decision import MAX_MESSAGE_LENGTH, Decision
from autostage.operator.lifecycle.pod_states import Blame, PodFailure


def record_failure(decision: Decision, spec: JobSpec, failure: PodFailure) -> None:
    """Records a pod's failure in the status, and either fails the job or schedules its next attempt."""
    status = decision.status
    message = failure.message[:MAX_MESSAGE_LENGTH]
    status.last_failure = FailureSummary(
        reason=failure.reason, message=message, pod=failure.pod, time=decision.timestamp, node=failure.node
    )
    own = failure.blame is not Blame.CLUSTER
    status.failures += own
    if failure.blame is Blame.FINAL:
        decision.fail(failure.reason, message)
    elif not enforce_backoff_limit(decision, spec):
        status.restarts += 1
        _add_headroom(status, spec, failure)
        # A job that trained since the last disruption is not crash-looping, so it needs no back-off.
        disruptions = 1 if status.scheduling.training_since else status.restarts - status.failures
        delay = retry_delay(status.failures if own else disruptions)
        status.retry_time = decision.now + delay
        decision.requeue_at(status.retry_time)
        decision.end_attempt(failure.reason, message)
        decision.set_phase("Restarting", message)
        decision.add_event(failure.reason, f"{message}; trying again in {delay.seconds} s", warning=True)


def _add_headroom(status: JobStatus, spec: JobSpec, failure: PodFailure) -> None:
    """Makes the next plan leave more device memory free, after running out of it.

    OOMKilled counts only for a CPU job. A GPU job then lacks host memory, which no other plan would mend.
    """
    reasons = (OUT_OF_MEMORY, "OOMKilled") if spec.devices.type == "cpu" else (OUT_OF_MEMORY,)
    if failure.reason in reasons and status.plan and status.holds("Admitted"):
        peak_bytes = max(pod.peak_memory_bytes for pod in status.plan.pods)
        corrections = status.corrections or Corrections()
        status.corrections = corrections.after_running_out(peak_bytes, status.plan.memory_share)


def enforce_backoff_limit(decision: Decision, spec: JobSpec) -> bool:
    """Returns whether the job has failed. The limit can be lowered at any time."""
    status = decision.status
    if status.failures <= spec.backoff_limit or status.last_failure is None:
        return False
    count = "once" if status.failures == 1 else f"{status.failures} times"
    decision.fail(
        "BackoffLimitExceeded",
        f"{status.last_failure.message}; the job failed {count}, and backoffLimit is {spec.backoff_limit}",
    )
    return True
