"""Keeps two copies of the operator from both describing the cluster."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client.core import Metric
from prometheus_client.registry import Collector


class LeaderOnlyCollector:
    """Passes other collectors' metrics on only while this copy holds the Lease.

    A copy that is cut off from the API server lives on for a while after another has taken over.
    """

    def __init__(self, is_leading: Callable[[], bool], collectors: Sequence[Collector]) -> None:
        self._is_leading, self._collectors = is_leading, collectors

    def collect(self) -> Iterator[Metric]:
        if self._is_leading():
            for collector in self._collectors:
                yield from collector.collect()
