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
from autostage.operator.lifecycle.failure_policy import record_ending
from autostage.operator.lifecycle.lost_nodes import is_stranded
from autostage.operator.lifecycle.observation import Observation
from autostage.operator.lifecycle.pod_states import (
    Blame,
    Ending,
    ending_of,
    has_succeeded,
    obstacle_of,
    trainer_state,
)
from autostage.operator.specs.isolation import network_policy
from autostage.operator.specs.prepare_volumes import WANTS_FS_GROUP
from autostage.operator.specs.support import report_channel, trace_assignment
from autostage.operator.specs.trace_pod import trace_pod
from autostage.operator.specs.volumes import PREPARE_CONTAINER


def is_traced(seen: Observation) -> bool:
    """By the image that the next attempt runs. Another release's ranks may trace other ops."""
    return bool(seen.report(GRAPH_KEY)) and traced_image(seen) is not None


def surroundings(seen: Observation) -> list[Object]:
    """What must be there before any of the job's pods."""
    job, settings = seen.job, seen.settings
    policies = [network_policy(job, settings.metrics_peers, seen.api_server)] * settings.network_policies
    return [*report_channel(job), *policies]


def trace(seen: Observation, decision: Decision) -> None:
    job = seen.job
    pod = seen.pod(job.trace_pod_name)
    if seen.in_queue and (problem := uncounted_accelerators(job.spec)):
        decision.fail("InvalidTemplate", problem)
        return
    is_ours = dig(pod, "metadata", "annotations", IMAGE_ANNOTATION) is not None
    if seen.report_config_map and seen.report(GRAPH_KEY) and not is_ours:
        decision.enter("Pending", "the model is to be traced again, since its image may have changed")
        if pod is None and earlier_pods_gone(seen, decision):
            decision.delete.append(Deletion(seen.report_config_map))
        return
    if pod is None and not seen.may_trace:
        most = seen.settings.max_traces_per_namespace
        decision.enter("Pending", f"waiting its turn, since a namespace may trace {most} jobs at once")
        decision.wants_trace_slot = True
        return
    if pod is None:
        made = trace_pod(job, seen.settings, seen.trace_nodes)
        decision.create += [*surroundings(seen), trace_assignment(job), made]
        _show(decision, made)
    elif not is_ours or is_stranded(seen, decision, pod):
        return  # It is deleted, and then made again.
    elif is_deleted(pod):
        # It holds no state, so it is simply made again once it has gone.
        _show(decision, pod)
    elif _wants_fs_group(pod):
        decision.applied.sets_fs_group = True
        return
    elif has_succeeded(pod):
        decision.fail(
            "NoGraph",
            f"pod {name_of(pod)} ended without reporting a graph; check that the entrypoint does not exit, "
            "and that the image has autostage installed",
        )
    elif ending := _overdue(seen, decision, pod) or _ending(pod):
        record_ending(decision, job.spec, ending)
        return
    elif obstacle := obstacle_of(pod):
        decision.block(obstacle)
        # Or a job that has borrowed every core would keep the owner from ever asking for them.
        decision.keeps_place = obstacle.reason == "Unschedulable" and "Insufficient" in obstacle.message
    else:
        _show(decision, pod)
    decision.tracing = not decision.status.finished


def _ending(pod: Object) -> Ending | None:
    if (ending := ending_of(name_of(pod), pod)) is None:
        return None
    # Tracing is deterministic, so what it could explain would happen again. An API outage would not.
    if ending.blame is Blame.JOB and ending.reported and ending.reason != "ReportFailed":
        return replace(ending, blame=Blame.FINAL)
    return (
        replace(ending, blame=Blame.CLUSTER) if ending.blame is Blame.NODE and not ending.reported else ending
    )


def _wants_fs_group(pod: Object) -> bool:
    return any(
        status["name"] == PREPARE_CONTAINER
        and dig(status, "state", "terminated", "exitCode") == WANTS_FS_GROUP
        for status in dig(pod, "status", "initContainerStatuses") or []
    )


def _overdue(seen: Observation, decision: Decision, pod: Object) -> Ending | None:
    name, began = name_of(pod), dig(pod, "status", "startTime")
    seconds = pod["spec"].get("activeDeadlineSeconds") or seen.settings.trace_timeout_seconds
    killed = dig(pod, "status", "reason") == "DeadlineExceeded"
    if not killed and (ending_of(name, pod) or not began):
        return None
    if not (killed or decision.reached(datetime.fromisoformat(began) + timedelta(seconds=seconds))):
        return None
    if not _was_running(pod):
        return Ending(Blame.CLUSTER, name, "StartTimeout", f"pod {name} did not start in {seconds} s")
    message = (
        f"pod {name} had not traced the model after {seconds} s; look in its log for what hangs, "
        "or raise the chart's operator.traceTimeoutSeconds"
    )
    return Ending(Blame.FINAL, name, "TraceTimeout", message)


def _was_running(pod: Object) -> bool:
    """The trainer, or an init container that it waits for. A sidecar runs even while nothing else can."""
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


def _show(decision: Decision, pod: Object) -> None:
    name = name_of(pod)
    message = f"tracing the model in pod {name}; if that takes long, `kubectl describe pod {name}` says why"
    decision.enter("Tracing", message)
    decision.set("Planned", False, "Tracing")
    decision.set("Admitted", False, "Tracing")
