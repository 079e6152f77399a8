"""The metrics that come from the jobs' status."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import Gauge
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from autostage.api.resources.status import PHASES, TERMINAL_PHASES
from autostage.operator.core.objects import condition_of, dig, key_of
from autostage.operator.kube.cache import Store

_LABELS = ("tenant", "autostage_dev_job")
"""Namespace and name. Prometheus itself sets `namespace` and `job`; stage pods have the second label too."""

_JOBS = Gauge("autostage_jobs", "AutoParallelJobs in each phase", ["phase"])


def count_phases(jobs: Store) -> None:
    """Called before each scrape. A copy that stands by has no jobs in its cache, and reports zeros."""
    counts = Counter(dig(job, "status", "phase") or "Pending" for job in jobs.all())
    for phase in PHASES:
        _JOBS.labels(phase).set(counts[phase])


class JobCollector:
    """Collects each unfinished job's phase, devices, restarts, preemptions and resizes."""

    def __init__(self, jobs: Store) -> None:
        self._jobs = jobs

    def collect(self) -> Iterator[Metric]:
        def counter(name: str, meaning: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"autostage_job_status_{name}", meaning, labels=_LABELS)

        phases = GaugeMetricFamily(
            "autostage_job_status_phase",
            "1 for the job's phase, with the reason if it is Waiting",
            labels=(*_LABELS, "phase", "reason"),
        )
        devices = GaugeMetricFamily("autostage_job_status_devices", "Devices that it holds", labels=_LABELS)
        restarts = counter("restarts", "Its restarts after a failure or a disruption")
        preemptions = counter("preemptions", "Times that it gave all of its devices to another job")
        resizes = counter("resizes", "Times that it was stopped to go on under another plan")
        for job in self._jobs.all():
            status, key, admitted = job.get("status") or {}, key_of(job), condition_of(job, "Admitted")
            if (phase := status.get("phase") or "Pending") in TERMINAL_PHASES:
                continue
            # In other phases the reason may come from a pod, and a tenant must not choose label values.
            phases.add_metric((*key, phase, admitted.get("reason", "") if phase == "Waiting" else ""), 1)
            held = dig(status, "plan", "devices") if admitted.get("status") == "True" else 0
            devices.add_metric(key, held or 0)
            restarts.add_metric(key, status.get("restarts", 0))
            preemptions.add_metric(key, dig(status, "scheduling", "preemptions") or 0)
            resizes.add_metric(key, dig(status, "scheduling", "resizes") or 0)
        yield from (phases, devices, restarts, preemptions, resizes)
