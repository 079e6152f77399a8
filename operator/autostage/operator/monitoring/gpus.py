"""The cluster's GPUs, and the time for which each namespace's stage pods hold them."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from autostage.operator.accounting.cluster_state import ClusterState
from autostage.operator.core.requests import accelerators_in

LINGER_SECONDS = 120
"""A namespace's series outlive its last job by this long, so that their final values are scraped."""


@dataclass
class _Tenant:
    seen: float = 0
    gpus: int = 0
    gpu_seconds: float = 0


class GpuCollector:
    """Collects each namespace's GPUs and GPU-seconds, and the cluster's total of GPUs."""

    def __init__(self, cluster: ClusterState, clock: Callable[[], float]) -> None:
        self._cluster, self._clock = cluster, clock
        self._tenants: dict[str, _Tenant] = {}
        self._updated = clock()

    def update(self) -> None:
        """Adds up the time since the last scheduling cycle. Every pod that comes or goes causes a cycle."""
        cluster, now, held = self._cluster, self._clock(), Counter[str]()
        for (namespace, _), pods in cluster.pod_usage.gangs.items():
            if cluster.watches(namespace):
                # A pod on a dead node can stay for days, and its GPUs are of no use to anyone.
                live = (pod for pod in pods.values() if pod.node in cluster.node_table.ready)
                held[namespace] += sum(accelerators_in(pod.requests) for pod in live)
        for tenant in self._tenants.values():
            tenant.gpu_seconds += tenant.gpus * max(now - self._updated, 0)
        self._updated = now
        for namespace in {job["metadata"]["namespace"] for job in cluster.jobs.all()} | set(+held):
            self._tenants.setdefault(namespace, _Tenant()).seen = now
        for namespace, tenant in list(self._tenants.items()):
            tenant.gpus = held[namespace]
            if now > tenant.seen + LINGER_SECONDS:
                del self._tenants[namespace]

    def collect(self) -> Iterator[Metric]:
        gpus = GaugeMetricFamily(
            "autostage_tenant_gpus", "GPUs that a namespace's stage pods hold", labels=["tenant"]
        )
        seconds = CounterMetricFamily(
            "autostage_tenant_gpu_seconds", "GPUs times the time that they were held", labels=["tenant"]
        )
        for namespace, tenant in self._tenants.items():
            gpus.add_metric([namespace], tenant.gpus)
            seconds.add_metric([namespace], tenant.gpu_seconds)
        yield from (gpus, seconds)
        yield GaugeMetricFamily("autostage_cluster_gpus", "GPUs of the nodes", self._cluster.node_table.gpus)
