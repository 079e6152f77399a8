"""Which of a job's objects are no longer needed."""

from datetime import datetime, timedelta

from autostage.api.documents.reports import GRAPH_KEY
from autostage.api.resources.job import TRAINER_CONTAINER
from autostage.operator.core.job import attempt_of
from autostage.operator.core.objects import Object, dig, has_ended, is_deleted, is_tracked, name_of
from autostage.operator.lifecycle.decision import Decision, Deletion
from autostage.operator.lifecycle.lost_nodes import is_stranded
from autostage.operator.lifecycle.observation import Observation
from autostage.operator.lifecycle.pod_states import created_at, trainer_state
from autostage.operator.nodes.slots import is_aggregator
from autostage.operator.specs.support import unwatched_children

SIDECAR_GRACE_SECONDS = 5
DEAD_NODE_PATIENCE = timedelta(seconds=30)
"""Past its grace period a pod is presumed dead. The attempt number fences it off if it is not."""


def earlier_pods_gone(seen: Observation, decision: Decision) -> bool:
    """They hold devices, and may still be writing the checkpoint that the next attempt resumes."""

    def gone(pod: Object) -> bool:
        due = dig(pod, "metadata", "deletionTimestamp")
        return has_ended(pod) or bool(
            due and decision.reached(datetime.fromisoformat(due) + DEAD_NODE_PATIENCE)
        )

    return all(map(gone, seen.pods))


def has_only_traced(seen: Observation) -> bool:
    """Its only pods are those that this very decision deletes at once."""
    return all(_has_traced(seen, pod) and not is_deleted(pod) for pod in seen.pods)


def clean_up(seen: Observation, decision: Decision) -> None:
    status, failure = decision.status, decision.status.last_failure
    for pod in seen.pods:
        if is_tracked(pod) and not _is_of_present_attempt(seen, decision, pod):
            decision.untrack.append(pod)
        if _is_needed(seen, decision, pod):
            continue
        blamed = failure is not None and failure.reason == "NodeLost" and failure.time >= created_at(pod)
        if is_stranded(seen, decision, pod, corroborated=blamed) or _has_traced(seen, pod):
            if dig(pod, "metadata", "deletionGracePeriodSeconds") != 0:
                decision.delete.append(Deletion(pod, 0))
            continue
        # Once the trainer has gone, the long grace period would only let sidecars sit on its devices.
        idle = ("terminated" in trainer_state(pod) or _serves_nobody(seen, pod)) and not has_ended(pod)
        granted = dig(pod, "metadata", "deletionGracePeriodSeconds") or 0
        if not is_deleted(pod) or (idle and granted > SIDECAR_GRACE_SECONDS):
            decision.delete.append(Deletion(pod, SIDECAR_GRACE_SECONDS if idle else None))
    # Under a quota, the last attempt's assignment may be what keeps the next from being made.
    current = status.plan and (status.holds("Admitted") or not seen.refusal) and status.plan.config_map
    kept = {seen.job.report_name, current}
    for item in seen.config_maps:
        spent = attempt_of(item) is not None or seen.job.status.released
        if spent and name_of(item) not in kept and not is_deleted(item):
            decision.delete.append(Deletion(item))


def wind_up(seen: Observation, decision: Decision) -> None:
    """Deletes a job that has ended when its time is up. Until then it keeps its report, plan and logs."""
    job, ended = seen.job, decision.status.completion_time
    # Read raw, because a job that failed for its spec expires too.
    ttl = job.raw["spec"].get("ttlSecondsAfterFinished", job.defaults.ttl_seconds_after_finished)
    if ttl is not None and ended and decision.reached(ended + timedelta(seconds=ttl)):
        decision.delete.append(Deletion(job.raw))
    elif job.status.finished and not job.status.released and earlier_pods_gone(seen, decision):
        decision.discard, decision.status.released = unwatched_children(job), True


def _is_of_present_attempt(seen: Observation, decision: Decision, pod: Object) -> bool:
    status = decision.status
    return seen.job.owns(pod) and attempt_of(pod) == status.attempt and status.holds("Admitted")


def _is_needed(seen: Observation, decision: Decision, pod: Object) -> bool:
    status, name = decision.status, name_of(pod)
    if not seen.job.owns(pod):
        return False
    latest = attempt_of(pod) == status.attempt
    if (latest and status.holds("Admitted")) or (decision.tracing and name == seen.job.trace_pod_name):
        return True
    culprit = status.last_failure is not None and status.last_failure.pod == name
    last_words = status.finished and (latest or name == seen.job.trace_pod_name)
    return (culprit or last_words) and _ends_by_itself(pod)


def _has_traced(seen: Observation, pod: Object) -> bool:
    """It has nothing to save and holds no devices, so the job need not wait for it to stop."""
    is_tracer = seen.job.owns(pod) and name_of(pod) == seen.job.trace_pod_name
    return is_tracer and bool(seen.report(GRAPH_KEY))


def _serves_nobody(seen: Observation, pod: Object) -> bool:
    """A frozen aggregator would otherwise hold up the next attempt, and its slot, for the grace period."""
    stages = (one for one in seen.pods if attempt_of(one) == attempt_of(pod) and not is_aggregator(one))
    return is_aggregator(pod) and all(has_ended(one) or "terminated" in trainer_state(one) for one in stages)


def _ends_by_itself(pod: Object) -> bool:
    """Such a pod keeps its logs and holds no devices."""
    alone = all(container["name"] == TRAINER_CONTAINER for container in pod["spec"]["containers"])
    return has_ended(pod) or (alone and "terminated" in trainer_state(pod))
