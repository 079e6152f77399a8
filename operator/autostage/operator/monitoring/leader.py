"""Keeps two copies of the operator from both describing the cluster."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client.core import Metric
from prometheus_client.registry import Collector


class WhileLeading:
    """A copy that is cut off from the API server lives on for a while after another has taken over."""

    def __init__(self, is_leading: Callable[[], bool], meters: Sequence[Collector]) -> None:
        self._is_leading, self._meters = is_leading, meters

    def collect(self) -> Iterator[Metric]:
        if self._is_leading():
            for meter in self._meters:
                yield from meter.collect()
