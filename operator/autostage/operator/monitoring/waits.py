"""How long the jobs of each queue wait, and how often they are sent back to wait."""

from collections.abc import Iterator
from itertools import product
from typing import get_args

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric

from autostage.api.resources.job import DeviceType
from autostage.operator.accounting.cluster_state import ClusterState
from autostage.operator.accounting.queues import Queue
from autostage.operator.admission.workloads.states import Pending
from autostage.operator.admission.workloads.store import WorkloadStore
from autostage.operator.core.job import Job

NO_QUEUE = "(none)"
"""The label of jobs outside any queue. No Kubernetes object can have this name."""


class WaitCollector:
    """Collects each queue's waiting jobs, waiting times and preemptions."""

    def __init__(self, cluster: ClusterState, store: WorkloadStore) -> None:
        self._cluster, self._store = cluster, store
        self._queues: set[str] = set()
        self._waits = Histogram(
            "autostage_queue_wait_duration_seconds",
            "Time until admission, from submission, resumption or the end of the attempt before",
            ["queue"],
            buckets=(5, 15, 30, 60, 120, 300, 900, 1800, 3600, 3 * 3600, 8 * 3600, 24 * 3600, 72 * 3600),
            registry=None,
        )
        self._preemptions = Counter(
            "autostage_queue_preemptions", "Evictions of the queue's jobs", ["queue"], registry=None
        )

    def update(self) -> None:
        """Adds and removes queues' series. They start at 0, or Prometheus would miss the first increase."""
        queues = {*self._cluster.queues.named, NO_QUEUE}
        for metric in (self._waits, self._preemptions):
            for name in queues - self._queues:
                metric.labels(name)
            for name in self._queues - queues:
                metric.remove(name)
        self._queues = queues

    def admitted(self, job: Job, queue: str | None) -> None:
        """Records a wait that has ended. `job` must have its status from before the admission."""
        self._waits.labels(self._label(queue)).observe(self._waited_seconds(job))

    def preempted(self, queue: str | None) -> None:
        self._preemptions.labels(self._label(queue)).inc()

    def collect(self) -> Iterator[Metric]:
        waits: dict[tuple[str, str], list[float]] = {
            key: [] for key in product(sorted(self._queues), get_args(DeviceType))
        }
        for workload in self._store.workloads.values():
            if isinstance(workload.state, Pending):
                job = workload.job
                queue = self._cluster.queues.admitting(job.namespace, job.spec.queue)
                name = self._label(queue.name if isinstance(queue, Queue) else None)
                waits.setdefault((name, job.spec.devices.type), []).append(self._waited_seconds(job))
        labels = ["queue", "device_type"]
        jobs = GaugeMetricFamily("autostage_queue_waiting_jobs", "Jobs that wait for devices", labels=labels)
        oldest = GaugeMetricFamily(
            "autostage_queue_oldest_wait_seconds", "The longest of their waits so far, or 0", labels=labels
        )
        for key, seconds in waits.items():
            jobs.add_metric(key, len(seconds))
            oldest.add_metric(key, max(seconds, default=0))
        yield from (jobs, oldest, *self._waits.collect(), *self._preemptions.collect())

    def _label(self, queue: str | None) -> str:
        """A job's status may name a queue that has gone."""
        return queue if queue and queue in self._queues else NO_QUEUE

    def _waited_seconds(self, job: Job) -> float:
        since = max(job.since("Admitted"), job.status.start_time or job.created)
        return max(self._store.clock() - since.timestamp(), 0)
