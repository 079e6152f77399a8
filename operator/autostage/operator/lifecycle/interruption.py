"""Ends a healthy attempt for admission. Its pods checkpoint as they stop, so no finished step is lost."""

from datetime import timedelta

from autostage.api.resources.corrections import Corrections
from autostage.operator.core.verdicts import Interruption
from autostage.operator.lifecycle.decision import Decision
from autostage.operator.lifecycle.observation import Observation

_PLANNING_SECONDS = 120


def interrupt(seen: Observation, decision: Decision, order: Interruption) -> None:
    status, evicted = decision.status, order.cause == "evict"
    if seen.missing and not evicted:  # It could not start again.
        return
    if evicted:
        status.scheduling.preemptions += 1
    else:
        status.scheduling.resizes += 1
        keep_place(seen, decision)
    if order.cause == "rebalance":
        status.corrections = (status.corrections or Corrections()).model_copy(
            update={"paces": list(order.paces)}
        )
        status.scheduling.step_seconds_before = status.progress.step_seconds if status.progress else None
    reason, message = "Preempted" if evicted else "Resizing", f"the job saves and stops: {order.message}"
    decision.release(reason, message)
    decision.enter("Restarting", message)
    decision.tell(reason, message, warning=evicted)


def keep_place(seen: Observation, decision: Decision) -> None:
    seconds = seen.settings.stop_wait_seconds(seen.job.raw) + _PLANNING_SECONDS
    decision.status.scheduling.place_kept_until = decision.timestamp + timedelta(seconds=seconds)
