"""Counts what happens to jobs: admissions, preemptions, restarts, interruptions and faults of nodes."""

from prometheus_client import Counter

from autostage.operator.core.verdicts import Interruption
from autostage.operator.lifecycle.decision import Decision
from autostage.operator.lifecycle.observed_state import ObservedState
from autostage.operator.monitoring.waits import WaitCollector

RESTARTS = Counter(
    "autostage_job_restarts", "Restarts after a job's own failure or a disruption by the cluster", ["cause"]
)
INTERRUPTIONS = Counter(
    "autostage_job_interruptions", "Attempts that were stopped to be resized or preempted", ["cause"]
)
NODE_FAULTS = Counter("autostage_node_faults", "Attempts that a node's GPU, driver or network card ended")

# Each series starts at 0, or Prometheus would not see its first increase.
for _cause in ("failure", "disruption"):
    RESTARTS.labels(_cause)
for _cause in ("grow", "shrink", "rebalance", "evict", "take_slots", "yield_slots"):
    INTERRUPTIONS.labels(_cause)


def count_transitions(observed: ObservedState, decision: Decision, waits: WaitCollector) -> None:
    """Called once for each decision, after it has been applied."""
    before, after = observed.job.status, decision.status
    if after.holds("Admitted") and not before.holds("Admitted"):
        waits.admitted(observed.job, after.queue)
    if after.scheduling.preemptions > before.scheduling.preemptions:
        waits.preempted(after.queue)
    if after.restarts > before.restarts:
        RESTARTS.labels("failure" if after.failures > before.failures else "disruption").inc()
    elif isinstance(observed.verdict, Interruption) and after.phase == "Restarting":
        INTERRUPTIONS.labels(observed.verdict.cause).inc()
    if decision.node_fault:
        NODE_FAULTS.inc()
