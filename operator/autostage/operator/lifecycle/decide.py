"""Decides what should happen to one job, from its observed state alone: no I/O, no clock, no memory."""

from contextlib import suppress
from datetime import timedelta

from autostage.api.documents.reports import (
    AGGREGATOR_LOST,
    MAX_PROGRESS_LENGTH,
    PROGRESS_KEY,
    STEPS_KEY,
    Progress,
)
from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from autostage.api.resources.status import JobProgress
from autostage.operator.core.job import attempt_of
from autostage.operator.core.template import warnings_for
from autostage.operator.core.verdicts import Grant, Obstacle, Verdict
from autostage.operator.lifecycle.aggregators import do_without_aggregators
from autostage.operator.lifecycle.applied import (
    NO_OUTPUT,
    VERSION_MISMATCH,
    follow_runtime_image,
    record_applied,
    traced_image,
)
from autostage.operator.lifecycle.attempts import complete_if_done, launch, supervise
from autostage.operator.lifecycle.cleanup import (
    clean_up,
    clean_up_finished_job,
    earlier_pods_gone,
    has_only_trace_pod,
)
from autostage.operator.lifecycle.decision import Decision
from autostage.operator.lifecycle.errors import show_cleanup_denial
from autostage.operator.lifecycle.failure_policy import enforce_backoff_limit
from autostage.operator.lifecycle.observed_state import ObservedState
from autostage.operator.lifecycle.tracing import is_traced, trace

_LONGEST_START_SECONDS = 900
_MAX_REFUSALS_KEEPING_PLACE = 2
"""A job that stopped to resize loses its place in line after more refused launches than this.

That is enough for it to have tried a smaller size.
"""


def decide(observed: ObservedState) -> Decision:
    decision = Decision(observed.now, observed.job.status.model_copy(deep=True))
    status = decision.status
    _read_progress(observed, decision)
    if not status.finished:
        try:
            spec = observed.job.spec
        except UserError as error:
            decision.fail(error.reason, error.message)
        else:
            _advance(observed, decision, spec)
    if not status.holds("Admitted"):
        _skip_abandoned_attempts(observed, decision)
        _keep_or_lose_place(observed, decision)
    clean_up(observed, decision)
    clean_up_finished_job(observed, decision)
    show_cleanup_denial(decision, observed.cleanup_denial)
    status.observed_generation = observed.job.raw["metadata"]["generation"]
    for condition in status.conditions:
        condition.observed_generation = status.observed_generation
    return decision


def _advance(observed: ObservedState, decision: Decision, spec: JobSpec) -> None:
    status = decision.status
    if status.phase is None:
        _initialize_status(decision, spec)
    admitted = status.holds("Admitted")
    if (admitted and complete_if_done(observed, decision)) or enforce_backoff_limit(decision, spec):
        return
    record_applied(observed, decision)
    if not admitted and is_traced(observed):
        decision.applied.image = traced_image(observed)
    if spec.suspend:
        _suspend(decision)
        return
    if status.holds("Suspended"):
        decision.set_condition("Suspended", False, "Resumed")
        decision.set_phase("Pending", "resuming")
        decision.add_event("Resumed", "the job was resumed")
    status.start_time = status.start_time or decision.timestamp
    deadline = spec.active_deadline_seconds
    if deadline and decision.reached_or_requeue(status.start_time + timedelta(seconds=deadline)):
        message = f"the job was active for longer than activeDeadlineSeconds ({deadline})"
        decision.fail("DeadlineExceeded", f"{message}; its last state: {status.message}")
    elif admitted:
        supervise(observed, decision)
    else:
        _prepare(observed, decision)


def _initialize_status(decision: Decision, spec: JobSpec) -> None:
    decision.set_phase("Pending", "the operator has seen the job")
    for kind in ("Planned", "Admitted", "Running"):
        decision.set_condition(kind, False, "Pending")
    warnings = warnings_for(spec)
    decision.status.warnings = list(warnings.values()) or None
    for reason, message in warnings.items():
        decision.add_event(reason, message, warning=True)


def _suspend(decision: Decision) -> None:
    message = "spec.suspend is true; set it to false to go on"
    decision.set_phase("Suspended", message)
    decision.end_attempt("Suspended")
    decision.status.start_time = decision.status.retry_time = None
    if decision.set_condition("Suspended", True, "Suspended", message):
        decision.add_event("Suspended", message)


def _prepare(observed: ObservedState, decision: Decision) -> None:
    """Takes a job that holds no devices one step towards an attempt: wait, trace, ask for devices, launch."""
    status, refusal = decision.status, observed.refusal
    if status.retry_time and not decision.reached_or_requeue(status.retry_time):
        return
    status.retry_time = None
    if not (decision.applied.output or decision.applied.discards_output):
        decision.block(NO_OUTPUT)
    elif refusal and (refusal.until is None or not decision.reached_or_requeue(refusal.until)):
        if refusal.reason == AGGREGATOR_LOST:
            do_without_aggregators(decision)
        decision.block(refusal)
    elif observed.missing:
        decision.block(observed.missing)
    elif not is_traced(observed):
        trace(observed, decision)
    elif isinstance(observed.verdict, Grant):
        launch(observed, observed.verdict, decision)
    elif _is_mismatch(observed.verdict) and follow_runtime_image(observed, decision):
        decision.set_phase("Pending", "its image cannot run this release's plans, so it takes the chart's")
    elif has_only_trace_pod(observed) or earlier_pods_gone(observed, decision):
        if isinstance(observed.verdict, Obstacle):
            decision.block(observed.verdict)
        decision.wants_devices = not status.finished
    elif any(attempt_of(pod) is not None for pod in observed.pods) and status.phase in ("Pending", "Tracing"):
        decision.set_phase("Pending", "waiting for earlier pods of this job's name to stop")


def _is_mismatch(verdict: Verdict | None) -> bool:
    return isinstance(verdict, Obstacle) and verdict.reason == VERSION_MISMATCH


def _keep_or_lose_place(observed: ObservedState, decision: Decision) -> None:
    status = decision.status
    until = status.scheduling.place_kept_until
    refused = observed.refusal and observed.refusal.tries > _MAX_REFUSALS_KEEPING_PLACE
    hindered = status.finished or status.holds("Suspended") or observed.missing or refused
    if until and (hindered or decision.reached_or_requeue(until)):
        status.scheduling.place_kept_until = None
    decision.keeps_place |= status.scheduling.place_kept_until is not None


def _skip_abandoned_attempts(observed: ObservedState, decision: Decision) -> None:
    """Uses up the number of a launch that was refused or cut short, which makes its pods stale."""
    children = [item for item in (*observed.pods, *observed.config_maps) if observed.job.owns(item)]
    numbers = [attempt_of(item) or 0 for item in children]
    granted = observed.verdict.attempt if isinstance(observed.verdict, Grant) else 0
    decision.status.attempt = max(decision.status.attempt, granted, *numbers)


def _read_progress(observed: ObservedState, decision: Decision) -> None:
    # A tenant can write anything here. What cannot be read leaves the last good report in place.
    with suppress(ValueError):
        if not decision.status.steps and 0 < (steps := int(observed.report(STEPS_KEY) or "")) < 2**31:
            decision.status.steps = steps
    with suppress(ValueError, UserError, RecursionError):
        report = Progress.from_json((observed.report(PROGRESS_KEY) or "")[:MAX_PROGRESS_LENGTH])
        if report.attempt == decision.status.attempt:
            decision.status.progress = JobProgress(
                step=report.step,
                first_step=report.first_step or None,
                loss=_readable(report.loss),
                eval_loss=None if report.eval_loss is None else _readable(report.eval_loss),
                step_seconds=_readable(report.step_seconds),
                attempt=report.attempt,
                stage_seconds=report.stage_seconds or None,
            )
            if report.last_step and (
                decision.status.steps or report.last_step != observed.job.spec.training.steps
            ):
                decision.status.steps = report.last_step
            scheduling = decision.status.scheduling
            if report.step > (scheduling.furthest_step or 0):
                scheduling.unproven_faults = scheduling.furthest_step = None
            if (
                report.step_seconds
                and scheduling.training_since is None
                and decision.status.holds("Admitted")
            ):
                scheduling.training_since = decision.timestamp
                waited = (observed.now - observed.job.since("Admitted")).total_seconds() - report.step_seconds
                # An operator that was away, or is new to the job, did not see the first report.
                scheduling.start_seconds = round(min(max(waited, 1), _LONGEST_START_SECONDS), 1)


def _readable(number: float) -> float:
    """Rounds to six digits, since kubectl prints every digit that it is given."""
    return float(f"{number:.6g}")
