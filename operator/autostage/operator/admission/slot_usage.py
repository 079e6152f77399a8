"""Tracks which jobs hold the slots for gradient aggregation, and which slots a job could get."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from autostage.api.documents.plan import Plan
from autostage.api.resources.status import PlanSummary
from autostage.operator.accounting.cluster_state import ClusterState
from autostage.operator.admission.workloads.store import WorkloadStore
from autostage.operator.admission.workloads.workload import Workload
from autostage.operator.core.objects import Key
from autostage.operator.nodes.slots import (
    SlotProvider,
    has_room,
    point_of,
    slot_providers_of,
    usable_providers,
)

JobsBySlot = Mapping[SlotProvider, set[Key]]


def gain_of(plan: Plan | PlanSummary) -> float:
    """Returns its slots' value in devices: the plan's devices times the part of a step that slots save."""
    slower = plan.without_slots().step_seconds if isinstance(plan, Plan) else plan.step_seconds_without_slots
    return plan.devices * (1 - plan.step_seconds / slower) if slower else 0


class SlotUsage:
    """Answers questions about slots from the pods and the workloads. It keeps no state of its own."""

    def __init__(self, store: WorkloadStore, cluster: ClusterState) -> None:
        self._store, self._cluster = store, cluster

    def holders(self) -> defaultdict[SlotProvider, set[Key]]:
        """Returns the jobs that hold a slot at each provider.

        Pods cover attempts that are starting or stopping. Statuses count too, since a tenant can relabel
        pods.
        """
        cluster, holders = self._cluster, defaultdict[SlotProvider, set[Key]](set)
        for job, pods in cluster.pod_usage.gangs.items():
            for entry in pods.values():
                if entry.provider and entry.node in cluster.node_table.ready:
                    holders[entry.provider].add(job)
        for key, workload in self._store.workloads.items():
            if workload.request.admitted and workload.job.status.plan:
                for provider in slot_providers_of(workload.job.status.plan):
                    holders[provider].add(key)
        return holders

    def claimants(self) -> JobsBySlot:
        """Returns the holders together with the jobs for which slots are reserved."""
        if not self._cluster.slots:
            return {}
        claimants, now = self.holders(), self._store.clock()
        for key, workload in self._store.workloads.items():
            if workload.slot_reservation and now < workload.slot_reservation.until:
                for provider in workload.slot_reservation.providers:
                    claimants[provider].add(key)
        return claimants

    def open_to(self, workload: Workload, workers: Collection[str]) -> list[SlotProvider]:
        """Returns the providers that the job may use from these worker nodes, even if they are full."""
        cluster, job = self._cluster, workload.job
        barred = job.status.scheduling.has_no_aggregators(self._store.clock())
        providers = [provider for provider in cluster.slots if provider.kind == "switch" or not barred]
        return usable_providers(job.spec, providers, cluster.node_table.by_name, workers) if providers else []

    def free_for(
        self, workload: Workload, workers: Collection[str], claimants: JobsBySlot | None = None
    ) -> list[SlotProvider]:
        """Returns the providers with a free slot for the job, the emptiest first. Its own count as free."""
        cluster, key = self._cluster, workload.job.key
        claimants = self.claimants() if claimants is None else claimants
        own = {entry.provider for entry in cluster.pod_usage.gangs.get(key, {}).values()}
        others = {
            provider: len(claimants.get(provider, set()) - {key})
            for provider in self.open_to(workload, workers)
        }
        free = [
            provider
            for provider, count in others.items()
            if count < cluster.slots[provider]
            and (provider in own or has_room(provider, cluster.node_table.by_name, cluster.pod_usage.usage))
        ]
        return sorted(free, key=lambda provider: others[provider] / cluster.slots[provider])

    def moved_to(self, plan: Plan, providers: Collection[SlotProvider]) -> Plan | None:
        """Returns the plan on the first of these providers that match its own, or None if too few."""
        left, chosen = list(providers), []
        workers = {pod.node for pod in plan.pods}
        for wanted in slot_providers_of(plan):
            if wanted.kind == "aggregator" and wanted not in self._cluster.slots:
                return None
            equivalence_key = self._equivalence_key(wanted, workers)
            if (
                found := next((p for p in left if self._equivalence_key(p, workers) == equivalence_key), None)
            ) is None:
                return None
            left.remove(found)
            chosen.append(found.name)
        if not plan.exchange.aggregators:
            return plan
        return plan.model_copy(update={"exchange": plan.exchange.model_copy(update={"aggregators": chosen})})

    def _equivalence_key(self, provider: SlotProvider, workers: Collection[str]) -> object:
        if provider.kind == "switch" or provider.name in workers:
            return provider
        point = point_of(self._cluster.node_table.by_name[provider.name], self._cluster.slots[provider])
        return point.zone, point.switches, point.slots
