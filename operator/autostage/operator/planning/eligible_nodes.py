"""The nodes that a job could use if they were idle."""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autostage.api.hardware.cluster_settings import PROFILE_ANNOTATION
from autostage.api.hardware.topology import Topology
from autostage.api.resources.job import TRAINER_CONTAINER, JobSpec
from autostage.operator.accounting.node_table import NodeTable
from autostage.operator.accounting.queue_quota import NodeCounts
from autostage.operator.core.objects import Object, dig
from autostage.operator.nodes.claims import Claim
from autostage.operator.planning.shortlist import NodeSummary, anonymous, shortlist, summary_of

_PLACING = ("nodeSelector", "affinity", "tolerations", "overhead", "resources", "hostNetwork")


def node_requirements_of(spec: JobSpec, claims: Sequence[Claim], pod_devices: int | None = None) -> str:
    """Returns a key that is equal for jobs that can use the same nodes.

    It has all that `topology_for` reads of a job, and the size of its largest pod.
    """
    pod = spec.template.get("spec") or {}
    parts: list[Any] = [spec.devices.type, spec.min_devices, spec.devices.min, spec.max_devices, pod_devices]
    parts += [*map(pod.get, _PLACING), dig(spec.template, "metadata", "annotations", PROFILE_ANNOTATION)]
    for group in ("containers", "initContainers"):
        parts.append(list(map(_container_requirements, pod.get(group) or [])))
    parts += [repr(claim) for claim in claims if claim.single_node or claim.node_selector]
    return json.dumps(parts)


def _container_requirements(container: Object) -> list[Any]:
    return [container["name"] == TRAINER_CONTAINER, *map(container.get, ("resources", "restartPolicy"))]


class EligibleNodes:
    """A job's usable nodes, and small samples to plan on. Jobs with equal requirements share one."""

    def __init__(self, idle: Topology, most_devices: int) -> None:
        nodes = {node.name: node for node in idle.nodes if node.free_devices}
        self.excluded, self.single_node = idle.excluded, idle.single_node
        self.summaries: Mapping[str, NodeSummary] = {name: summary_of(node) for name, node in nodes.items()}

        def sample(names: Collection[str]) -> Topology:
            offer = {name: self.summaries[name].devices for name in names}
            chosen = [nodes[name] for name in shortlist(offer, most_devices, self.summaries)]
            return anonymous(idle.model_copy(update={"nodes": chosen}), most_devices)[0]

        self.sample = sample(nodes)
        """The best few of all the nodes. `samples` has the same for each GPU type."""
        self.samples = {
            product: sample([name for name, site in self.summaries.items() if site.product == product])
            for product in sorted({site.product for site in self.summaries.values()})
        }
        # Cached by node table, since the scheduler tells equivalent gangs by the identity of their arrays.
        self.counts = lru_cache(maxsize=1)(self._counts)
        self.mask = lru_cache(maxsize=len(self.samples))(self._mask)

    def _counts(self, node_table: NodeTable) -> NodeCounts:
        usable = self.summaries.keys() & node_table.ready
        return np.array(
            [self.summaries[name].devices if name in usable else 0 for name in node_table.names], np.int64
        )

    def _mask(self, node_table: NodeTable, product: str) -> NDArray[np.bool_]:
        return np.array(
            [name in self.summaries and self.summaries[name].product == product for name in node_table.names],
            bool,
        )
