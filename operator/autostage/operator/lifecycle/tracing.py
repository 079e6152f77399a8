"""Gets the model's graph from a short pod, so that the operator never runs a tenant's code."""

from dataclasses import replace

from autostage.api.reports import GRAPH_KEY
from autostage.operator.lifecycle.cleanup import earlier_pods_gone
from autostage.operator.lifecycle.decision import Decision, Deletion
from autostage.operator.lifecycle.failure_policy import record_ending
from autostage.operator.lifecycle.lost_nodes import is_stranded
from autostage.operator.lifecycle.observation import Observation
from autostage.operator.lifecycle.pod_states import Blame, ending_of, has_started, has_succeeded, obstacle_of
from autostage.operator.objects import Object, dig, is_deleted, name_of
from autostage.operator.specs.pods import trace_pod
from autostage.operator.specs.support import IMAGE_ANNOTATION, report_channel, trace_assignment


def is_traced(seen: Observation) -> bool:
    """By the image that the next attempt runs. Another release's ranks may trace other ops."""
    traced_by = dig(seen.report_config_map, "metadata", "annotations", IMAGE_ANNOTATION)
    return bool(seen.report(GRAPH_KEY)) and traced_by == seen.image


def trace(seen: Observation, decision: Decision) -> None:
    job = seen.job
    pod = seen.pod(job.trace_pod_name)
    if seen.report_config_map and seen.report(GRAPH_KEY):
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
        made = trace_pod(job, seen.settings.runtime_image, seen.trace_nodes)
        decision.create += [*report_channel(job, seen.image), trace_assignment(job), made]
        decision.tell("Tracing", f"tracing the model in pod {name_of(made)}")
        _show(decision, made)
    elif is_stranded(seen, decision, pod):
        return  # It is deleted, and then made again.
    elif is_deleted(pod):
        # It holds no state, so it is simply made again once it has gone.
        _show(decision, pod)
    elif has_succeeded(pod):
        decision.fail(
            "NoGraph",
            f"pod {name_of(pod)} ended without reporting a graph; check that the entrypoint does not exit, "
            "and that the image has autostage installed",
        )
    elif ending := ending_of(name_of(pod), pod):
        # Tracing is deterministic, so what it could explain would happen again. An API outage would not.
        explained = ending.blame is Blame.JOB and ending.reported and ending.reason != "ReportFailed"
        record_ending(decision, job.spec, replace(ending, blame=Blame.FINAL) if explained else ending)
        return
    elif obstacle := obstacle_of(pod):
        decision.block(obstacle)
        # Or a job that has borrowed every core would keep the owner from ever asking for them.
        decision.keeps_place = obstacle.reason == "Unschedulable" and "Insufficient" in obstacle.message
    else:
        _show(decision, pod)
    decision.tracing = not decision.status.finished


def _show(decision: Decision, pod: Object) -> None:
    name = name_of(pod)
    message = (
        f"tracing the model in pod {name}"
        if has_started(pod)
        else f"pod {name} is starting; if that takes long, `kubectl describe pod {name}` says why"
    )
    decision.enter("Tracing", message)
    decision.set("Planned", False, "Tracing")
    decision.set("Admitted", False, "Tracing")
