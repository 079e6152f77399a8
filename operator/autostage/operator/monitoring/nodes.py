"""The nodes that faults have closed."""

from collections.abc import Callable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from autostage.operator.accounting.cluster_state import ClusterState


class NodeCollector:
    """Collects a series for each node while it is closed, to all jobs or to some tenants'."""

    def __init__(self, cluster: ClusterState, clock: Callable[[], float]) -> None:
        self._cluster, self._clock = cluster, clock

    def collect(self) -> Iterator[Metric]:
        closed = GaugeMetricFamily(
            "autostage_node_closed",
            "1 while faults keep jobs off the node: all of them, or some tenants'",
            labels=["node", "scope"],
        )
        current = (
            pair for pair in self._cluster.node_table.closures if self._clock() < pair[1].until.timestamp()
        )
        for labels in sorted({(name, "tenant" if one.tenant else "all") for name, one in current}):
            closed.add_metric(labels, 1)
        yield closed
