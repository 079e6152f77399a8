"""The metrics of the operator's own work, whose labels are fixed. `monitoring` describes the cluster."""

from prometheus_client import Counter, Gauge, Histogram

JOBS = Gauge("autostage_jobs", "AutoParallelJobs in each phase", ["phase"])
RESTARTS = Counter(
    "autostage_job_restarts", "Restarts after a job's own failure or a disruption by the cluster", ["cause"]
)
INTERRUPTIONS = Counter(
    "autostage_job_interruptions", "Attempts that were stopped to be resized or preempted", ["cause"]
)
ADMISSION_SECONDS = Histogram("autostage_admission_pass_duration_seconds", "Time of one pass over all jobs")
NODE_FAULTS = Counter("autostage_node_faults", "Attempts that a node's GPU, driver or network card ended")
LEADER = Gauge("autostage_leader", "1 in the copy of the operator that holds the Lease")
PLANNING_SECONDS = Histogram(
    "autostage_planning_duration_seconds",
    "Time of one search for a plan",
    buckets=(0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100),
)
RECONCILE_SECONDS = Histogram(
    "autostage_reconcile_duration_seconds", "Time of one look at one job, its API calls included"
)
RECONCILE_ERRORS = Counter("autostage_reconcile_errors", "Looks at a job that failed and will be repeated")
QUEUE_DEPTH = Gauge("autostage_reconcile_queue_depth", "Jobs that wait to be looked at")
LAST_RESYNC = Gauge("autostage_last_resync_timestamp_seconds", "When the cluster was last listed in full")

for _cause in ("failure", "disruption"):
    RESTARTS.labels(_cause)
for _cause in ("grow", "shrink", "rebalance", "evict", "take_slots", "yield_slots"):
    INTERRUPTIONS.labels(_cause)
