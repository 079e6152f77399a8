"""Which of a job's objects are no longer needed."""

from datetime import datetime, timedelta

from autostage.api.job import TRAINER_CONTAINER
from autostage.operator.capacity.slots import is_aggregator
from autostage.operator.job import attempt_of
from autostage.operator.lifecycle.decision import Decision, Deletion
from autostage.operator.lifecycle.lost_nodes import is_stranded
from autostage.operator.lifecycle.observation import Observation
from autostage.operator.lifecycle.pod_states import trainer_state
from autostage.operator.objects import Object, dig, has_ended, is_deleted, name_of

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


def clean_up(seen: Observation, decision: Decision) -> None:
    for pod in seen.pods:
        if _is_needed(seen, decision, pod):
            continue
        failure = decision.status.last_failure
        blamed = failure is not None and (failure.reason, failure.node) == (
            "NodeLost",
            pod["spec"].get("nodeName"),
        )
        if is_stranded(seen, decision, pod, corroborated=blamed):
            if dig(pod, "metadata", "deletionGracePeriodSeconds") != 0:
                decision.delete.append(Deletion(pod, 0))
            continue
        # Once the trainer has gone, the long grace period would only let sidecars sit on its devices.
        idle = ("terminated" in trainer_state(pod) or _serves_nobody(seen, pod)) and not has_ended(pod)
        granted = dig(pod, "metadata", "deletionGracePeriodSeconds") or 0
        if not is_deleted(pod) or (idle and granted > SIDECAR_GRACE_SECONDS):
            decision.delete.append(Deletion(pod, SIDECAR_GRACE_SECONDS if idle else None))
    current = decision.status.plan.config_map if decision.status.plan else None
    for item in seen.config_maps:
        if attempt_of(item) is not None and name_of(item) != current and not is_deleted(item):
            decision.delete.append(Deletion(item))


def expire(seen: Observation, decision: Decision) -> None:
    # Read raw, because a job that failed for its spec expires too.
    ttl, ended = seen.job.raw["spec"].get("ttlSecondsAfterFinished"), decision.status.completion_time
    if ttl is not None and ended and decision.reached(ended + timedelta(seconds=ttl)):
        decision.delete.append(Deletion(seen.job.raw))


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


def _serves_nobody(seen: Observation, pod: Object) -> bool:
    """A frozen aggregator would otherwise hold up the next attempt, and its slot, for the grace period."""
    stages = (one for one in seen.pods if attempt_of(one) == attempt_of(pod) and not is_aggregator(one))
    return is_aggregator(pod) and all(has_ended(one) or "terminated" in trainer_state(one) for one in stages)


def _ends_by_itself(pod: Object) -> bool:
    """Such a pod keeps its logs and holds no devices."""
    alone = all(container["name"] == TRAINER_CONTAINER for container in pod["spec"]["containers"])
    return has_ended(pod) or (alone and "terminated" in trainer_state(pod))
