"""Decides which of a job's objects to delete, and which pods no longer need the finalizer."""

from datetime import datetime, timedelta

from autostage.api.documents.reports import GRAPH_KEY
from autostage.api.resources.job import TRAINER_CONTAINER
from autostage.operator.core.job import attempt_of
from autostage.operator.core.objects import Object, dig, has_ended, is_deleted, is_tracked, name_of
from autostage.operator.lifecycle.decision import Decision, Deletion
from autostage.operator.lifecycle.lost_nodes import is_on_lost_node
from autostage.operator.lifecycle.observed_state import ObservedState
from autostage.operator.lifecycle.pod_states import created_at, trainer_state
from autostage.operator.nodes.slots import is_aggregator
from autostage.operator.specs.children import unwatched_children

SIDECAR_GRACE_SECONDS = 5
DEAD_NODE_PATIENCE = timedelta(seconds=30)
"""Past its grace period a pod is presumed dead. The attempt number fences it off if it is not."""


def earlier_pods_gone(observed: ObservedState, decision: Decision) -> bool:
    """Whether all pods have stopped. Until then they hold devices, and may be writing a checkpoint."""

    def gone(pod: Object) -> bool:
        due = dig(pod, "metadata", "deletionTimestamp")
        return has_ended(pod) or bool(
            due and decision.reached_or_requeue(datetime.fromisoformat(due) + DEAD_NODE_PATIENCE)
        )

    return all(map(gone, observed.pods))


def has_only_trace_pod(observed: ObservedState) -> bool:
    """Whether the job has no pod but a trace pod that has reported, which `clean_up` deletes at once."""
    return all(_has_traced(observed, pod) and not is_deleted(pod) for pod in observed.pods)


def clean_up(observed: ObservedState, decision: Decision) -> None:
    status, failure = decision.status, decision.status.last_failure
    for pod in observed.pods:
        if is_tracked(pod) and not _is_of_present_attempt(observed, decision, pod):
            decision.untrack.append(pod)
        if _is_needed(observed, decision, pod):
            continue
        blamed = failure is not None and failure.reason == "NodeLost" and failure.time >= created_at(pod)
        if is_on_lost_node(observed, decision, pod, corroborated=blamed) or _has_traced(observed, pod):
            if dig(pod, "metadata", "deletionGracePeriodSeconds") != 0:
                decision.delete.append(Deletion(pod, 0))
            continue
        # Once the trainer has gone, the long grace period would only let sidecars sit on its devices.
        idle = ("terminated" in trainer_state(pod) or _is_idle_aggregator(observed, pod)) and not has_ended(
            pod
        )
        granted = dig(pod, "metadata", "deletionGracePeriodSeconds") or 0
        if not is_deleted(pod) or (idle and granted > SIDECAR_GRACE_SECONDS):
            decision.delete.append(Deletion(pod, SIDECAR_GRACE_SECONDS if idle else None))
    # Under a quota, the last attempt's assignment may be what keeps the next from being made.
    current = status.plan and (status.holds("Admitted") or not observed.refusal) and status.plan.config_map
    kept = {observed.job.report_name, current}
    for item in observed.config_maps:
        spent = attempt_of(item) is not None or observed.job.status.released
        if spent and name_of(item) not in kept and not is_deleted(item):
            decision.delete.append(Deletion(item))


def clean_up_finished_job(observed: ObservedState, decision: Decision) -> None:
    """Deletes a finished job after its time to live. Until then it keeps only its report, plan and logs."""
    job, ended = observed.job, decision.status.completion_time
    # Read raw, because a job that failed for its spec expires too.
    ttl = job.raw["spec"].get("ttlSecondsAfterFinished", job.defaults.ttl_seconds_after_finished)
    if ttl is not None and ended and decision.reached_or_requeue(ended + timedelta(seconds=ttl)):
        decision.delete.append(Deletion(job.raw))
    elif job.status.finished and not job.status.released and earlier_pods_gone(observed, decision):
        decision.discard, decision.status.released = unwatched_children(job), True


def _is_of_present_attempt(observed: ObservedState, decision: Decision, pod: Object) -> bool:
    status = decision.status
    return observed.job.owns(pod) and attempt_of(pod) == status.attempt and status.holds("Admitted")


def _is_needed(observed: ObservedState, decision: Decision, pod: Object) -> bool:
    status, name = decision.status, name_of(pod)
    if not observed.job.owns(pod):
        return False
    latest = attempt_of(pod) == status.attempt
    if (latest and status.holds("Admitted")) or (decision.tracing and name == observed.job.trace_pod_name):
        return True
    culprit = status.last_failure is not None and status.last_failure.pod == name
    keeps_logs = status.finished and (latest or name == observed.job.trace_pod_name)
    return (culprit or keeps_logs) and _ends_by_itself(pod)


def _has_traced(observed: ObservedState, pod: Object) -> bool:
    """Whether this is the trace pod and has reported. It has nothing to save, so it needs no grace period."""
    is_tracer = observed.job.owns(pod) and name_of(pod) == observed.job.trace_pod_name
    return is_tracer and bool(observed.report(GRAPH_KEY))


def _is_idle_aggregator(observed: ObservedState, pod: Object) -> bool:
    """Whether this is an aggregator whose stages have all ended.

    If it is frozen, it would hold its slot and delay the next attempt for the whole grace period.
    """
    stages = (one for one in observed.pods if attempt_of(one) == attempt_of(pod) and not is_aggregator(one))
    return is_aggregator(pod) and all(has_ended(one) or "terminated" in trainer_state(one) for one in stages)


def _ends_by_itself(pod: Object) -> bool:
    """Whether the pod frees its devices without being deleted, so that it can stay for its logs."""
    alone = all(container["name"] == TRAINER_CONTAINER for container in pod["spec"]["containers"])
    return has_ended(pod) or (alone and "terminated" in trainer_state(pod))
