"""From what is observed of one job to what should happen to it. No I/O, no clock, no memory."""

from contextlib import suppress
from datetime import timedelta

from autostage.api.documents.reports import AGGREGATOR_LOST, MAX_PROGRESS_LENGTH, PROGRESS_KEY, Progress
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
from autostage.operator.lifecycle.cleanup import clean_up, earlier_pods_gone, has_only_traced, wind_up
from autostage.operator.lifecycle.decision import Decision
from autostage.operator.lifecycle.errors import show_cleanup_denial
from autostage.operator.lifecycle.failure_policy import enforce_backoff_limit
from autostage.operator.lifecycle.observation import Observation
from autostage.operator.lifecycle.tracing import is_traced, trace

_LONGEST_START_SECONDS = 900
_REFUSALS_IN_PLACE = 2
"""By then a job that was stopped for a resize has stepped down in size."""


def reconcile(seen: Observation) -> Decision:
    decision = Decision(seen.now, seen.job.status.model_copy(deep=True))
    status = decision.status
    _read_progress(seen, decision)
    if not status.finished:
        try:
            spec = seen.job.spec
        except UserError as error:
            decision.fail(error.reason, error.message)
        else:
            _advance(seen, decision, spec)
    if not status.holds("Admitted"):
        _skip_abandoned_attempts(seen, decision)
        _keep_or_lose_place(seen, decision)
    clean_up(seen, decision)
    wind_up(seen, decision)
    show_cleanup_denial(decision, seen.cleanup_denial)
    status.observed_generation = seen.job.raw["metadata"]["generation"]
    for condition in status.conditions:
        condition.observed_generation = status.observed_generation
    return decision


def _advance(seen: Observation, decision: Decision, spec: JobSpec) -> None:
    status = decision.status
    if status.phase is None:
        _greet(decision, spec)
    admitted = status.holds("Admitted")
    if (admitted and complete_if_done(seen, decision)) or enforce_backoff_limit(decision, spec):
        return
    record_applied(seen, decision)
    if not admitted and is_traced(seen):
        decision.applied.image = traced_image(seen)
    if spec.suspend:
        _suspend(decision)
        return
    if status.holds("Suspended"):
        decision.set("Suspended", False, "Resumed")
        decision.enter("Pending", "resuming")
        decision.tell("Resumed", "the job was resumed")
    status.start_time = status.start_time or decision.timestamp
    deadline = spec.active_deadline_seconds
    if deadline and decision.reached(status.start_time + timedelta(seconds=deadline)):
        message = f"the job was active for longer than activeDeadlineSeconds ({deadline})"
        decision.fail("DeadlineExceeded", f"{message}; its last state: {status.message}")
    elif admitted:
        supervise(seen, decision)
    else:
        _prepare(seen, decision)


def _greet(decision: Decision, spec: JobSpec) -> None:
    decision.enter("Pending", "the operator has seen the job")
    for kind in ("Planned", "Admitted", "Running"):
        decision.set(kind, False, "Pending")
    warnings = warnings_for(spec)
    decision.status.warnings = list(warnings.values()) or None
    for reason, message in warnings.items():
        decision.tell(reason, message, warning=True)


def _suspend(decision: Decision) -> None:
    message = "spec.suspend is true; set it to false to go on"
    decision.enter("Suspended", message)
    decision.release("Suspended")
    decision.status.start_time = decision.status.retry_time = None
    if decision.set("Suspended", True, "Suspended", message):
        decision.tell("Suspended", message)


def _prepare(seen: Observation, decision: Decision) -> None:
    """Everything before an attempt. The job holds no devices here."""
    status, refusal = decision.status, seen.refusal
    if status.retry_time and not decision.reached(status.retry_time):
        return
    status.retry_time = None
    if not (decision.applied.output or decision.applied.discards_output):
        decision.block(NO_OUTPUT)
    elif refusal and (refusal.until is None or not decision.reached(refusal.until)):
        if refusal.reason == AGGREGATOR_LOST:
            do_without_aggregators(decision)
        decision.block(refusal)
    elif seen.missing:
        decision.block(seen.missing)
    elif not is_traced(seen):
        trace(seen, decision)
    elif isinstance(seen.verdict, Grant):
        launch(seen, seen.verdict, decision)
    elif _is_mismatch(seen.verdict) and follow_runtime_image(seen, decision):
        decision.enter("Pending", "its image cannot run this release's plans, so it takes the chart's")
    elif has_only_traced(seen) or earlier_pods_gone(seen, decision):
        if isinstance(seen.verdict, Obstacle):
            decision.block(seen.verdict)
        decision.wants_devices = not status.finished
    elif any(attempt_of(pod) is not None for pod in seen.pods) and status.phase in ("Pending", "Tracing"):
        decision.enter("Pending", "waiting for earlier pods of this job's name to stop")


def _is_mismatch(verdict: Verdict | None) -> bool:
    return isinstance(verdict, Obstacle) and verdict.reason == VERSION_MISMATCH


def _keep_or_lose_place(seen: Observation, decision: Decision) -> None:
    status = decision.status
    until = status.scheduling.place_kept_until
    refused = seen.refusal and seen.refusal.tries > _REFUSALS_IN_PLACE
    hindered = status.finished or status.holds("Suspended") or seen.missing or refused
    if until and (hindered or decision.reached(until)):
        status.scheduling.place_kept_until = None
    decision.keeps_place |= status.scheduling.place_kept_until is not None


def _skip_abandoned_attempts(seen: Observation, decision: Decision) -> None:
    """A launch that was refused, or cut short by a crash, uses its number up. Its pods are then stale."""
    children = [item for item in (*seen.pods, *seen.config_maps) if seen.job.owns(item)]
    numbers = [attempt_of(item) or 0 for item in children]
    granted = seen.verdict.attempt if isinstance(seen.verdict, Grant) else 0
    decision.status.attempt = max(decision.status.attempt, granted, *numbers)


def _read_progress(seen: Observation, decision: Decision) -> None:
    # A tenant can write anything here. What cannot be read leaves the last good report in place.
    with suppress(ValueError, UserError, RecursionError):
        report = Progress.from_json((seen.report(PROGRESS_KEY) or "")[:MAX_PROGRESS_LENGTH])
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
            scheduling = decision.status.scheduling
            if report.step > (scheduling.furthest_step or 0):
                scheduling.unproven_faults = scheduling.furthest_step = None
            if (
                report.step_seconds
                and scheduling.training_since is None
                and decision.status.holds("Admitted")
            ):
                scheduling.training_since = decision.timestamp
                waited = (seen.now - seen.job.since("Admitted")).total_seconds() - report.step_seconds
                # An operator that was away, or is new to the job, did not see the first report.
                scheduling.start_seconds = round(min(max(waited, 1), _LONGEST_START_SECONDS), 1)


def _readable(number: float) -> float:
    """kubectl prints every digit that it is given."""
    return float(f"{number:.6g}")
