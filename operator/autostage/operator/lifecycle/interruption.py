"""Stops a healthy attempt to resize or preempt it. Its pods checkpoint as they stop, so no step is lost."""

from datetime import timedelta

from autostage.api.resources.corrections import Corrections
from autostage.operator.core.verdicts import Interruption
from autostage.operator.lifecycle.decision import Decision
from autostage.operator.lifecycle.observed_state import ObservedState

_PLANNING_SECONDS = 120


def interrupt(observed: ObservedState, decision: Decision, order: Interruption) -> None:
    status, evicted = decision.status, order.cause == "evict"
    if observed.missing and not evicted:  # It could not restart, so it is not resized.
        return
    if evicted:
        status.scheduling.preemptions += 1
    else:
        status.scheduling.resizes += 1
        keep_place(observed, decision)
    if order.cause == "rebalance":
        status.corrections = (status.corrections or Corrections()).model_copy(
            update={"paces": list(order.paces)}
        )
        status.scheduling.step_seconds_before = status.progress.step_seconds if status.progress else None
    reason, message = "Preempted" if evicted else "Resizing", f"the job saves and stops: {order.message}"
    decision.end_attempt(reason, message)
    decision.set_phase("Restarting", message)
    decision.add_event(reason, message, warning=evicted)


def keep_place(observed: ObservedState, decision: Decision) -> None:
    """Keeps the job's place in admission's queue while its pods stop and its next plan is made."""
    seconds = observed.settings.stop_wait_seconds(observed.job.raw) + _PLANNING_SECONDS
    decision.status.scheduling.place_kept_until = decision.timestamp + timedelta(seconds=seconds)
