"""Gets the model's graph from a short pod, so that the operator never runs a tenant's code."""

from dataclasses import replace
from datetime import datetime, timedelta

from autostage.api.documents.reports import GRAPH_KEY
from autostage.operator.core.job import IMAGE_ANNOTATION
from autostage.operator.core.objects import Object, dig, is_deleted, name_of
from autostage.operator.core.template import uncounted_accelerators
from autostage.operator.lifecycle.applied import traced_image
from autostage.operator.lifecycle.cleanup import earlier_pods_gone
from autostage.operator.lifecycle.decision import Decision, Deletion
from autostage.operator.lifecycle.failure_policy import record_failure
from autostage.operator.lifecycle.lost_nodes import is_on_lost_node
from autostage.operator.lifecycle.observed_state import ObservedState
from autostage.operator.lifecycle.pod_states import (
    Blame,
    PodFailure,
    failure_of,
    has_succeeded,
    obstacle_of,
    trainer_state,
)
from autostage.operator.specs.assignments import trace_assignment
from autostage.operator.specs.children import report_channel
from autostage.operator.specs.isolation import network_policy
from autostage.operator.specs.prepare_volumes import WANTS_FS_GROUP
from autostage.operator.specs.trace_pod import trace_pod
from autostage.operator.specs.volumes import PREPARE_CONTAINER


def is_traced(observed: ObservedState) -> bool:
    """Whether the graph comes from the image that the next attempt runs. Another may trace other ops."""
    return bool(observed.report(GRAPH_KEY)) and traced_image(observed) is not None


def pod_prerequisites(observed: ObservedState) -> list[Object]:
    """Returns the objects that must exist before any of the job's pods."""
    job, settings = observed.job, observed.settings
    policies = [network_policy(job, settings.metrics_peers, observed.api_server)] * settings.network_policies
    return [*report_channel(job), *policies]


def trace(observed: ObservedState, decision: Decision) -> None:
    """Creates the trace pod, or follows it until it reports a graph or fails."""
    job = observed.job
    pod = observed.pod(job.trace_pod_name)
    if observed.in_queue and (problem := uncounted_accelerators(job.spec)):
        decision.fail("InvalidTemplate", problem)
        return
    # The previous release's trace pods lack the annotation, so their graphs are of an unknown image.
    is_ours = dig(pod, "metadata", "annotations", IMAGE_ANNOTATION) is not None
    if observed.report_config_map and observed.report(GRAPH_KEY) and not is_ours:
        decision.set_phase("Pending", "the model is to be traced again, since its image may have changed")
        if pod is None and earlier_pods_gone(observed, decision):
            decision.delete.append(Deletion(observed.report_config_map))
        return
    if pod is None and not observed.may_trace:
        most = observed.settings.max_traces_per_namespace
        decision.set_phase("Pending", f"waiting its turn, since a namespace may trace {most} jobs at once")
        decision.wants_trace_slot = True
        return
    if pod is None:
        made = trace_pod(job, observed.settings, observed.trace_nodes)
        decision.create += [*pod_prerequisites(observed), trace_assignment(job), made]
        _show_tracing(decision, made)
    elif not is_ours or is_on_lost_node(observed, decision, pod):
        return  # It is deleted, and then made again.
    elif is_deleted(pod):
        # It holds no state, so it is simply made again once it has gone.
        _show_tracing(decision, pod)
    elif _wants_fs_group(pod):
        decision.applied.sets_fs_group = True
        return
    elif has_succeeded(pod):
        decision.fail(
            "NoGraph",
            f"pod {name_of(pod)} ended without reporting a graph; check that the entrypoint does not exit, "
            "and that the image has autostage installed",
        )
    elif failure := _overdue(observed, decision, pod) or _trace_failure(pod):
        record_failure(decision, job.spec, failure)
        return
    elif obstacle := obstacle_of(pod):
        decision.block(obstacle)
        # Otherwise a job that has borrowed every core would keep their owner from reclaiming them.
        decision.keeps_place = obstacle.reason == "Unschedulable" and "Insufficient" in obstacle.message
    else:
        _show_tracing(decision, pod)
    decision.tracing = not decision.status.finished


def _trace_failure(pod: Object) -> PodFailure | None:
    if (failure := failure_of(name_of(pod), pod)) is None:
        return None
    # Tracing is deterministic, so a failure that the tracer reported would recur. An API outage would not.
    if failure.blame is Blame.JOB and failure.reported and failure.reason != "ReportFailed":
        return replace(failure, blame=Blame.FINAL)
    return (
        replace(failure, blame=Blame.CLUSTER)
        if failure.blame is Blame.NODE and not failure.reported
        else failure
    )


def _wants_fs_group(pod: Object) -> bool:
    return any(
        status["name"] == PREPARE_CONTAINER
        and dig(status, "state", "terminated", "exitCode") == WANTS_FS_GROUP
        for status in dig(pod, "status", "initContainerStatuses") or []
    )


def _overdue(observed: ObservedState, decision: Decision, pod: Object) -> PodFailure | None:
    name, began = name_of(pod), dig(pod, "status", "startTime")
    seconds = pod["spec"].get("activeDeadlineSeconds") or observed.settings.trace_timeout_seconds
    killed = dig(pod, "status", "reason") == "DeadlineExceeded"
    if not killed and (failure_of(name, pod) or not began):
        return None
    if not (
        killed or decision.reached_or_requeue(datetime.fromisoformat(began) + timedelta(seconds=seconds))
    ):
        return None
    if not _was_running(pod):
        return PodFailure(Blame.CLUSTER, name, "StartTimeout", f"pod {name} did not start in {seconds} s")
    message = (
        f"pod {name} had not traced the model after {seconds} s; look in its log for what hangs, "
        "or raise the chart's operator.traceTimeoutSeconds"
    )
    return PodFailure(Blame.FINAL, name, "TraceTimeout", message)


def _was_running(pod: Object) -> bool:
    """Whether the trainer or an init container got to run. A sidecar runs even while nothing else can."""
    awaited = {
        one["name"] for one in pod["spec"].get("initContainers", []) if one.get("restartPolicy") != "Always"
    }
    statuses = dig(pod, "status", "initContainerStatuses") or []
    states = [trainer_state(pod), *(one.get("state") for one in statuses if one["name"] in awaited)]
    return any(
        dig(state, "running") is not None
        or (dig(state, "terminated", "startedAt") and dig(state, "terminated", "exitCode"))
        for state in states
    )


def _show_tracing(decision: Decision, pod: Object) -> None:
    name = name_of(pod)
    message = f"tracing the model in pod {name}; if that takes long, `kubectl describe pod {name}` says why"
    decision.set_phase("Tracing", message)
    decision.set_condition("Planned", False, "Tracing")
    decision.set_condition("Admitted", False, "Tracing")
