"""Each queue's use against its quota."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily, Metric

from autostage.api.resources.queue import QueueStatus, Quota
from autostage.operator.accounting.cluster_state import ClusterState


class _Amounts:
    """The three gauges of one kind of quota."""

    def __init__(self, unit: str, label: str) -> None:
        self.families = [
            GaugeMetricFamily(f"autostage_queue_{name}_{unit}", meaning, labels=["queue", label])
            for name, meaning in (
                ("used", "What the queue's jobs hold"),
                ("guaranteed", "What the queue gets whenever it wants it"),
                ("limit", "The most that the queue may hold, if it has a limit"),
            )
        ]
        self._added: set[tuple[str, str]] = set()

    def add(self, queue: str, kind: str, used: int, quota: Quota) -> None:
        # gpuTypes may name a product twice. GPUs count for the first entry.
        if (queue, kind) not in self._added:
            self._added.add((queue, kind))
            for family, amount in zip(self.families, (used, quota.guaranteed, quota.limit), strict=True):
                if amount is not None:
                    family.add_metric([queue, kind], amount)


class QuotaCollector:
    """Collects each queue's used, guaranteed and maximum devices, by device type and by GPU product."""

    def __init__(self, cluster: ClusterState, statuses: Callable[[], Mapping[str, QueueStatus]]) -> None:
        self._cluster, self._statuses = cluster, statuses

    def collect(self) -> Iterator[Metric]:
        devices, gpus = _Amounts("devices", "device_type"), _Amounts("gpus", "product")
        for name, status in self._statuses().items():
            if (queue := self._cluster.queues.named.get(name)) is None:
                continue
            overall = queue.spec.gpus.model_copy(update={"guaranteed": queue.guaranteed_gpus})
            devices.add(name, "gpu", status.gpus.used, overall)
            devices.add(name, "cpu", status.cpu_devices.used, queue.spec.cpu_devices or Quota())
            for quota, use in zip(queue.spec.gpu_types, status.gpu_types, strict=False):
                gpus.add(name, quota.product, use.used, quota)
        yield from (*devices.families, *gpus.families)
