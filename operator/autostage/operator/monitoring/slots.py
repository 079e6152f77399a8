"""The slots for aggregation, and how many of them jobs hold."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import GaugeMetricFamily, Metric

from autostage.operator.accounting.cluster_state import ClusterState
from autostage.operator.admission.slot_usage import SlotUsage
from autostage.operator.nodes.slots import SlotKind


class SlotCollector:
    """Collects the declared and the used slots, on aggregator nodes and in switches."""

    def __init__(self, cluster: ClusterState, slots: SlotUsage) -> None:
        self._cluster, self._slots = cluster, slots

    def collect(self) -> Iterator[Metric]:
        held = {provider: len(jobs) for provider, jobs in self._slots.holders().items()}
        for name, meaning, counts in (
            ("autostage_aggregation_slots", "Slots that are declared", self._cluster.slots),
            ("autostage_aggregation_used_slots", "Slots that jobs hold", held),
        ):
            gauge = GaugeMetricFamily(name, meaning, labels=["kind"])
            for kind in get_args(SlotKind):
                gauge.add_metric(
                    [kind], sum(count for provider, count in counts.items() if provider.kind == kind)
                )
            yield gauge
