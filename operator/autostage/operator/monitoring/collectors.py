"""The table of collectors. A new one is a file in this folder and an entry here."""

from collections.abc import Callable

from autostage.operator.admission.loop import Admission
from autostage.operator.monitoring.gpus import GpuCollector
from autostage.operator.monitoring.jobs import JobCollector
from autostage.operator.monitoring.nodes import NodeCollector
from autostage.operator.monitoring.quotas import QuotaCollector
from autostage.operator.monitoring.slots import SlotCollector
from autostage.operator.monitoring.waits import WaitCollector


class Collectors:
    """The Prometheus collectors that read admission's state. Two are updated after each scheduling cycle."""

    def __init__(self, admission: Admission, clock: Callable[[], float]) -> None:
        cluster = admission.cluster
        self.waits, self._gpus = WaitCollector(cluster, admission.store), GpuCollector(cluster, clock)
        self.all = (
            JobCollector(cluster.jobs),
            QuotaCollector(cluster, lambda: admission.queue_statuses),
            self.waits,
            self._gpus,
            SlotCollector(cluster, admission.slots),
            NodeCollector(cluster, clock),
        )
        admission.after_cycle = self._update

    def _update(self) -> None:
        self.waits.update()
        self._gpus.update()
