"""All the meters that describe the cluster. A new one is a file in this folder and an entry here."""

from collections.abc import Callable

from autostage.operator.admission.loop import Admission
from autostage.operator.monitoring.gpus import GpuMeter
from autostage.operator.monitoring.jobs import JobMeter
from autostage.operator.monitoring.nodes import NodeMeter
from autostage.operator.monitoring.quotas import QuotaMeter
from autostage.operator.monitoring.slots import SlotMeter
from autostage.operator.monitoring.waits import WaitMeter


class Meters:
    """The Prometheus collectors that read admission's state. Two of them follow each scheduling cycle."""

    def __init__(self, admission: Admission, clock: Callable[[], float]) -> None:
        books = admission.books
        self.waits, self._gpus = WaitMeter(books, admission.desk), GpuMeter(books, clock)
        self.collectors = (
            JobMeter(books.jobs),
            QuotaMeter(books, lambda: admission.queue_statuses),
            self.waits,
            self._gpus,
            SlotMeter(books, admission.slots),
            NodeMeter(books, clock),
        )
        admission.after_cycle = self._update

    def _update(self) -> None:
        self.waits.update()
        self._gpus.update()
