"""One attempt: a gang of stage pods that starts, runs and ends as a whole."""

from dataclasses import replace
from datetime import timedelta

from autostage.api.documents.plan import Plan, Pod
from autostage.api.documents.reports import AGGREGATOR_LOST, steps_trained
from autostage.api.encoding.units import format_count, format_seconds
from autostage.api.resources.status import AggregatorSummary, PlanSummary, PodSummary
from autostage.operator.core.job import Job
from autostage.operator.core.objects import Object, name_of
from autostage.operator.core.requests import node_of
from autostage.operator.core.verdicts import Grant, Interruption
from autostage.operator.lifecycle.aggregators import (
    aggregators_of,
    as_aggregator_loss,
    do_without_aggregators,
    merge_aggregator_failures,
)
from autostage.operator.lifecycle.applied import VERSION_MISMATCH, follow_runtime_image
from autostage.operator.lifecycle.bad_nodes import avoid_suspect_nodes
from autostage.operator.lifecycle.decision import Decision
from autostage.operator.lifecycle.failure_policy import record_failure
from autostage.operator.lifecycle.interruption import interrupt, keep_place
from autostage.operator.lifecycle.lost_nodes import is_on_lost_node
from autostage.operator.lifecycle.observed_state import ObservedState
from autostage.operator.lifecycle.pod_states import (
    Blame,
    PodFailure,
    created_at,
    failure_of,
    has_started,
    has_succeeded,
    obstacle_of,
)
from autostage.operator.lifecycle.tracing import pod_prerequisites
from autostage.operator.nodes.slots import is_aggregator
from autostage.operator.specs.assignments import attempt_assignment
from autostage.operator.specs.children import service
from autostage.operator.specs.scraping import scraped

CAUSE_PATIENCE = timedelta(seconds=75)
"""How long to wait for the root cause. Peers often fail first, and a dead node shows a minute later."""

_MAX_TEXT_LENGTH = 300
_MAX_NOTES = 10


def launch(observed: ObservedState, grant: Grant, decision: Decision) -> None:
    """Starts the attempt that admission has granted."""
    job, plan, settings = observed.job, grant.plan, observed.settings
    assignment = attempt_assignment(job, grant.attempt, plan)
    pods = map(scraped, grant.pods) if settings.scrape_annotations else grant.pods
    decision.create += [*pod_prerequisites(observed), service(job), assignment, *pods, *grant.aggregators]
    decision.status.queue = grant.queue
    decision.status.scheduling.training_since = decision.status.scheduling.place_kept_until = None
    decision.status.attempt, decision.status.plan = grant.attempt, _summary(job, grant)
    shape = (
        f"{format_count(len(plan.stages), 'stage')} x {format_count(plan.replicas, 'replica')} "
        f"{f'x context {plan.context} ' * (plan.context > 1)}x tensor {plan.tensor}, "
        f"predicted {format_seconds(plan.step_seconds)} a step"
    )
    shape += f", with gradients {plan.exchange.in_words}" if plan.exchange.fallback else ""
    nodes = sorted({pod.node for pod in plan.pods})
    where = ", ".join(nodes) if len(nodes) <= 4 else f"{len(nodes)} nodes"
    devices = (
        f"attempt {grant.attempt} has {format_count(plan.devices, f'{plan.device_type} device')} on {where}"
    )
    decision.set_condition("Planned", True, "Planned", shape)
    decision.set_condition("Admitted", True, "Admitted", devices)
    decision.add_event("Admitted", f"{devices}: {shape}")
    if grant.without_slots:
        decision.add_event("NoAggregation", grant.without_slots)
    _show_starting(decision, f"starting {format_count(len(plan.pods) + len(grant.aggregators), 'pod')}")


def _summary(job: Job, grant: Grant) -> PlanSummary:
    plan, fallback = grant.plan, grant.plan.exchange.fallback
    aggregators = zip(grant.aggregators, plan.exchange.aggregators, strict=True)
    return PlanSummary(
        **plan.model_dump(include={"replicas", "context", "tensor", "expert", "sharded"}),
        **plan.model_dump(include={"microbatches", "schedule", "placer"}),
        step_seconds=_rounded(plan.step_seconds),
        lower_bound_seconds=plan.lower_bound_seconds and _rounded(plan.lower_bound_seconds),
        bottleneck=plan.bottleneck[:_MAX_TEXT_LENGTH] or None,
        network_profile=plan.network_profile,
        exchange=plan.exchange.method if plan.replicas > 1 else None,
        aggregators=[AggregatorSummary(name=name_of(pod), node=node) for pod, node in aggregators] or None,
        step_seconds_without_slots=_rounded(fallback.step_seconds) if fallback else None,
        memory_share=grant.memory_share and _rounded(grant.memory_share),
        stop_seconds=grant.stop_seconds,
        devices=plan.devices,
        stages=len(plan.stages),
        config_map=job.attempt_name(grant.attempt),
        pods=[
            _pod_summary(name_of(made), pod, plan) for made, pod in zip(grant.pods, plan.pods, strict=True)
        ],
        notes=[note[: 2 * _MAX_TEXT_LENGTH] for note in plan.notes[:_MAX_NOTES]] or None,
    )


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")


def _pod_summary(name: str, pod: Pod, plan: Plan) -> PodSummary:
    stages = sorted({plan.dims.position(rank).stage for rank in pod.ranks})
    return PodSummary(
        name=name,
        node=pod.node,
        stage=pod.stage,
        stages=stages if len(stages) > 1 else None,
        devices=len(pod.ranks),
        layers="; ".join(plan.stages[stage].layers for stage in stages)[:_MAX_TEXT_LENGTH],
        peak_memory_bytes=max(plan.stages[stage].peak_memory_bytes for stage in stages),
    )


def _gang(observed: ObservedState) -> dict[str, Object | None]:
    plan = observed.job.status.plan
    own = {name_of(pod): pod for pod in observed.pods if observed.job.owns(pod)}
    return {member.name: own.get(member.name) for member in (plan.pods if plan else [])}


def complete_if_done(observed: ObservedState, decision: Decision) -> bool:
    """Completes the job if all of its stage pods have succeeded, and returns whether it did."""
    job = observed.job
    if not all(pod and has_succeeded(pod) for pod in _gang(observed).values()):
        return False
    model = (
        f"the model is in {job.spec.output.path}/model on claim {job.spec.output.claim_name}"
        if job.spec.output
        else "the model was not kept, since the job discards its output"
    )
    steps, progress = decision.status.steps or job.spec.training.steps, decision.status.progress
    if steps is None:
        done = "trained all its epochs"
    elif progress or not job.spec.output:
        done = steps_trained((progress and progress.first_step) or 0, steps)
    else:  # Without a report, it is unknown how many of the steps an earlier run had done.
        done = f"reached step {steps}"
    decision.complete(f"{done}; {model}")
    return True


def supervise(observed: ObservedState, decision: Decision) -> None:
    """Follows an admitted attempt: ends it on a failure or an interruption, or else shows its progress."""
    gang, aggregators = _gang(observed), aggregators_of(observed)
    starting = [pod for pod in (gang | aggregators).values() if pod and not has_started(pod)]
    failures = _failures(observed, decision, gang, corroborated=False)
    if aggregators:
        failures = merge_aggregator_failures(
            failures, _failures(observed, decision, aggregators, corroborated=bool(failures))
        )
    if failures:
        first = min(failures, key=lambda failure: (failure.blame, failure.time or observed.now))
        still_running = (
            len(gang) - len(failures) - sum(1 for pod in gang.values() if pod and has_succeeded(pod))
        )
        may_learn_more = first.blame is Blame.PEER and still_running > 0
        if (
            not may_learn_more
            or first.time is None
            or decision.reached_or_requeue(first.time + CAUSE_PATIENCE)
        ):
            first = _end_attempt(observed, decision, _blame_stuck_peer(first, starting))
            if first.blame is Blame.CLUSTER and decision.status.scheduling.training_since:
                keep_place(observed, decision)
    elif isinstance(observed.verdict, Interruption):
        interrupt(observed, decision, observed.verdict)
    elif starting:
        _await_start(observed, decision, starting)
    else:
        message = f"attempt {decision.status.attempt} is training"
        if observed.partitioned_nodes:
            message += (
                ", as far as is known: its nodes fell silent with many others, and are not taken for dead"
            )
        elif observed.admission_error:
            message += f", and will not be resized for now: {observed.admission_error.message}"
        decision.set_phase("Running", message)
        decision.set_condition("Running", True, "Running", message)


def _failures(
    observed: ObservedState, decision: Decision, pods: dict[str, Object | None], corroborated: bool
) -> list[PodFailure]:
    """`corroborated` says that other pods have failed, which confirms that an unready node is lost."""
    failures = [failure for name, pod in pods.items() if (failure := failure_of(name, pod))]
    live = [pod for pod in pods.values() if pod and not has_succeeded(pod)]
    corroborated |= bool(failures)
    return [
        *(_lost(pod) for pod in live if is_on_lost_node(observed, decision, pod, corroborated)),
        *failures,
    ]


def _end_attempt(observed: ObservedState, decision: Decision, failure: PodFailure) -> PodFailure:
    if failure.pod in aggregators_of(observed):
        failure = as_aggregator_loss(failure)
    if (failure.reason, failure.blame) == (AGGREGATOR_LOST, Blame.CLUSTER):
        do_without_aggregators(decision)
        failure = replace(failure, message=f"{failure.message}; the job goes on with all-reduce")
    if failure.reason == VERSION_MISMATCH and follow_runtime_image(observed, decision):
        failure = replace(failure, blame=Blame.CLUSTER)
    plan = decision.status.plan
    failure = avoid_suspect_nodes(decision, failure, plan.devices_by_node if plan else ())
    record_failure(decision, observed.job.spec, failure)
    return failure


def _lost(pod: Object) -> PodFailure:
    name, node = name_of(pod), pod["spec"]["nodeName"]
    return PodFailure(
        Blame.CLUSTER, name, "NodeLost", f"node {node} of pod {name} is gone or not ready", node=node
    )


def _blame_stuck_peer(failure: PodFailure, starting: list[Object]) -> PodFailure:
    """A rank that gave up on a peer which never started has not failed by its own fault."""
    if failure.blame is Blame.PEER and starting:
        name = name_of(starting[0])
        return PodFailure(Blame.CLUSTER, name, "StartTimeout", f"pod {name} did not start: {failure.message}")
    return failure


def _await_start(observed: ObservedState, decision: Decision, starting: list[Object]) -> None:
    """Waits for pods to start, for a limited time, since those that did start hold devices meanwhile."""
    pod = next((pod for pod in starting if obstacle_of(pod)), starting[0])
    name, obstacle = name_of(pod), obstacle_of(pod)
    limit = observed.settings.stuck_pod_seconds if obstacle else observed.settings.start_timeout_seconds
    if decision.reached_or_requeue(created_at(pod) + timedelta(seconds=limit)):
        late = f"pod {name} did not start in {limit:g} s; its Events say why"
        reason, message = (obstacle.reason, obstacle.message) if obstacle else ("StartTimeout", late)
        _end_attempt(observed, decision, PodFailure(Blame.CLUSTER, name, reason, message, node=node_of(pod)))
        if is_aggregator(pod):
            keep_place(observed, decision)
    elif obstacle:
        _show_starting(decision, obstacle.message, obstacle.reason)
    else:
        _show_starting(
            decision, f"starting {format_count(len(_gang(observed) | aggregators_of(observed)), 'pod')}"
        )


def _show_starting(decision: Decision, message: str, reason: str = "Starting") -> None:
    decision.set_phase("Starting", message)
    decision.set_condition("Running", False, reason, message)
