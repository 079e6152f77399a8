"""The nodes at one moment, numbered for the scheduler's arrays."""

import logging
from collections.abc import Iterable, Mapping

import numpy as np

from autostage.operator.accounting.allocation import Amounts, DevicesByNode
from autostage.operator.accounting.queue_quota import NodeCounts
from autostage.operator.core.objects import Object, is_ready, name_of
from autostage.operator.core.requests import UNIT, Resources, accelerators_in, free_on
from autostage.operator.nodes.hardware.gpus import gpus_of, main_resource
from autostage.operator.nodes.quarantine import faults_of

logger = logging.getLogger(__name__)


def amounts_of(resources: Resources) -> Amounts:
    return np.array(
        [accelerators_in(resources), *(resources.get(name, 0) / UNIT for name in ("cpu", "memory"))]
    )


def _read(node: Object) -> tuple[str, Amounts] | None:
    """Returns a node's GPU product and allocatable resources, or None, so that a bad node harms no other."""
    try:
        return gpus_of(node, main_resource(node)).product or "", amounts_of(free_on(node, {}))
    except Exception:
        logger.exception("Node %s cannot be read, and gets no jobs", name_of(node))
        return None


class NodeTable:
    """The nodes in order of name. A new table is built whenever one of them changes."""

    def __init__(self, nodes: Iterable[Object]) -> None:
        facts = {name_of(node): (node, *found) for node in nodes if (found := _read(node))}
        self.nodes = [facts[name][0] for name in sorted(facts)]
        self.names = list(map(name_of, self.nodes))
        self.index = {name: index for index, name in enumerate(self.names)}
        self.by_name = dict(zip(self.names, self.nodes, strict=True))
        self.ready = {name_of(node) for node in self.nodes if is_ready(node)}
        self.products = [facts[name][1] for name in self.names]
        self.allocatable = np.array([facts[name][2] for name in self.names]).reshape(-1, 3)
        self.zeros: NodeCounts = np.zeros(len(self.nodes), np.int64)
        self.closures = [
            (name_of(node), closure) for node in self.nodes for closure in faults_of(node).closures
        ]

    def closed_to(self, tenant: str, now: float) -> set[str]:
        """Returns the nodes that faults have closed to this tenant."""
        current = ((name, one) for name, one in self.closures if now < one.until.timestamp())
        return {name for name, closure in current if closure.tenant in (None, tenant)}

    @property
    def gpus(self) -> int:
        return int(self.allocatable[:, 0].sum())

    def free(self, usage: Mapping[str, Resources]) -> Amounts:
        return self.allocatable - np.array([amounts_of(usage.get(name, {})) for name in self.names]).reshape(
            -1, 3
        )

    def by_index(self, devices: Mapping[str, int]) -> DevicesByNode:
        return {self.index[name]: count for name, count in devices.items() if name in self.index}

    def by_node_name(self, devices_by_node: DevicesByNode) -> dict[str, int]:
        return {self.names[node]: count for node, count in devices_by_node.items()}
