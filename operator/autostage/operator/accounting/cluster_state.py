"""Everything that admission counts, in one object that follows the cache."""

from collections.abc import Callable, Collection, Mapping, Sequence

from autostage.api.hardware.cluster_settings import ClusterSettings
from autostage.api.hardware.cuda_build import CudaBuild
from autostage.api.hardware.topology import Topology
from autostage.api.resources.job import JobSpec
from autostage.operator.accounting.node_table import NodeTable
from autostage.operator.accounting.pod_usage import PodUsage
from autostage.operator.accounting.priorities import Priorities
from autostage.operator.accounting.queues import Queues
from autostage.operator.accounting.resource_quotas import ResourceQuotas
from autostage.operator.core.job import Job
from autostage.operator.core.objects import Object, dig, key_of
from autostage.operator.core.requests import Resources
from autostage.operator.kube.cache import Cache
from autostage.operator.nodes.claims import Claim
from autostage.operator.nodes.inventory import topology_for
from autostage.operator.nodes.slots import SlotProvider, declared_slots


class ClusterState:
    """The nodes, queues, quotas, priorities and pod usage. It calls `on_change` when they change."""

    node_table: NodeTable
    queues: Queues
    quotas: ResourceQuotas
    priorities: Priorities
    slots: dict[SlotProvider, int]

    def __init__(self, cache: Cache, settings: ClusterSettings, on_change: Callable[[], None]) -> None:
        self.pod_usage, self.jobs, self.settings = PodUsage(cache.pods), cache.jobs, settings
        self._cache, self._on_change = cache, on_change
        self._outdated = True
        cache.pods.listeners.append(self._pod_changed)
        for store in (cache.nodes, cache.queues):
            store.listeners.append(self._layout_changed)
        for store in (cache.quotas, cache.priorities):
            store.listeners.append(
                lambda old, new: on_change() if _substance(old) != _substance(new) else None
            )
        self.refresh()

    def refresh(self) -> None:
        """Brings everything up to date for a cycle. Only `pod_usage` is current without this."""
        cache = self._cache
        if self._outdated:
            self._outdated, self.node_table = False, NodeTable(cache.nodes.all())
            self.queues = Queues(cache.queues.all(), self.node_table)
            self.slots = declared_slots(self.node_table.nodes, self.settings)
        self.quotas = ResourceQuotas(cache.quotas.all(), self.pod_usage)
        self.priorities = Priorities(cache.priorities.all())

    def claim_users(self, job: Job, claims: Sequence[Claim]) -> list[Object]:
        """Returns the pods of others that tie one of the job's volume claims to a node."""
        names = [claim.name for claim in claims if claim.single_node]
        return [
            pod for name in names for pod in self.pod_usage.users(job.namespace, name) if not job.owns(pod)
        ]

    def topology(
        self,
        job: Job,
        spec: JobSpec,
        claims: Sequence[Claim],
        names: Collection[str] | None = None,
        idle: bool = False,
        build: CudaBuild | None = None,
    ) -> Topology:
        """Returns the named nodes, or all, as the planner sees them.

        It has no aggregation slots, so that scaling curves stay valid while those change hands.
        """
        nodes = list(filter(None, map(self.node, self.node_table.names if names is None else names)))
        usage: Mapping[str, Resources] = {} if idle else self.pod_usage.usage
        users = self.claim_users(job, claims)
        return topology_for(spec, nodes, users, claims, usage, self.settings, slots=False, build=build)

    def watches(self, namespace: str) -> bool:
        return self._cache.watches(namespace)

    def node(self, name: str) -> Object | None:
        return self._cache.nodes.get(("", name))

    def _pod_changed(self, old: Object | None, new: Object | None) -> None:
        if self.pod_usage.update(key_of(new or old or {})):
            self._on_change()

    def _layout_changed(self, old: Object | None, new: Object | None) -> None:
        if _substance(old) != _substance(new):
            self._outdated = True
            self._on_change()


def _substance(item: Object | None) -> object:
    """Returns the fields that matter to scheduling, without those that change all the time."""
    paths = (("spec",), ("value",), ("globalDefault",), ("status", "allocatable"), ("status", "conditions"))
    parts = ("labels", "annotations", "deletionTimestamp")
    return item and [*(dig(item, *path) for path in paths), *map(item["metadata"].get, parts)]
