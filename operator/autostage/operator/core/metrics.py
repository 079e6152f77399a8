"""The metrics of the operator's own loops: their durations, errors and backlog.

They are here because the lower layers update them. Metrics of jobs, queues and nodes go in `monitoring`.
"""

from prometheus_client import Counter, Gauge, Histogram

ADMISSION_SECONDS = Histogram("autostage_admission_pass_duration_seconds", "Time of one pass over all jobs")
LEADER = Gauge("autostage_leader", "1 in the copy of the operator that holds the Lease")
PLANNING_SECONDS = Histogram(
    "autostage_planning_duration_seconds",
    "Time of one search for a plan",
    buckets=(0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100),
)
RECONCILE_SECONDS = Histogram(
    "autostage_reconcile_duration_seconds", "Time of one reconcile of one job, its API calls included"
)
RECONCILE_ERRORS = Counter("autostage_reconcile_errors", "Reconciles that failed and will be repeated")
QUEUE_DEPTH = Gauge("autostage_reconcile_queue_depth", "Jobs that wait to be reconciled")
LAST_RESYNC = Gauge("autostage_last_resync_timestamp_seconds", "When the cluster was last listed in full")
