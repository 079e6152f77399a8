"""Who has the slots for aggregation, and which of them a job could have."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from autostage.api.documents.plan import Plan
from autostage.api.resources.status import PlanSummary
from autostage.operator.accounting.cluster_state import ClusterState
from autostage.operator.admission.workloads.store import WorkloadStore
from autostage.operator.admission.workloads.workload import Workload
from autostage.operator.core.objects import Key
from autostage.operator.nodes.slots import Place, has_room, open_places, places_of, point_of

JobsBySlot = Mapping[Place, set[Key]]


def gain_of(plan: Plan | PlanSummary) -> float:
    """The devices that its slots are worth: all of its own, times the part of a step that they save."""
    slower = plan.without_slots().step_seconds if isinstance(plan, Plan) else plan.step_seconds_without_slots
    return plan.devices * (1 - plan.step_seconds / slower) if slower else 0


class SlotUsage:
    def __init__(self, store: WorkloadStore, cluster: ClusterState) -> None:
        self._store, self._cluster = store, cluster

    def holders(self) -> defaultdict[Place, set[Key]]:
        """Pods speak for attempts that start or stop. A tenant can relabel those, but not edit a status."""
        cluster, holders = self._cluster, defaultdict[Place, set[Key]](set)
        for job, pods in cluster.pod_usage.gangs.items():
            for entry in pods.values():
                if entry.place and entry.node in cluster.node_table.ready:
                    holders[entry.place].add(job)
        for key, workload in self._store.workloads.items():
            if workload.request.admitted and workload.job.status.plan:
                for place in places_of(workload.job.status.plan):
                    holders[place].add(key)
        return holders

    def takers(self) -> JobsBySlot:
        """The holders, and the jobs that slots are kept for."""
        if not self._cluster.slots:
            return {}
        takers, now = self.holders(), self._store.clock()
        for key, workload in self._store.workloads.items():
            if workload.slot_reservation and now < workload.slot_reservation.until:
                for place in workload.slot_reservation.places:
                    takers[place].add(key)
        return takers

    def open_to(self, workload: Workload, workers: Collection[str]) -> list[Place]:
        """However full they are."""
        cluster, job = self._cluster, workload.job
        barred = job.status.scheduling.has_no_aggregators(self._store.clock())
        places = [place for place in cluster.slots if place.kind == "switch" or not barred]
        return open_places(job.spec, places, cluster.node_table.by_name, workers) if places else []

    def free_for(
        self, workload: Workload, workers: Collection[str], takers: JobsBySlot | None = None
    ) -> list[Place]:
        """Its own count as free. The emptiest come first."""
        cluster, key = self._cluster, workload.job.key
        takers = self.takers() if takers is None else takers
        own = {entry.place for entry in cluster.pod_usage.gangs.get(key, {}).values()}
        others = {place: len(takers.get(place, set()) - {key}) for place in self.open_to(workload, workers)}
        free = [
            place
            for place, count in others.items()
            if count < cluster.slots[place]
            and (place in own or has_room(place, cluster.node_table.by_name, cluster.pod_usage.usage))
        ]
        return sorted(free, key=lambda place: others[place] / cluster.slots[place])

    def moved_to(self, plan: Plan, places: Collection[Place]) -> Plan | None:
        """The same plan on the first of these places that are as good as its own, if there are enough."""
        left, chosen = list(places), []
        workers = {pod.node for pod in plan.pods}
        for wanted in places_of(plan):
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

    def _equivalence_key(self, place: Place, workers: Collection[str]) -> object:
        if place.kind == "switch" or place.name in workers:
            return place
        point = point_of(self._cluster.node_table.by_name[place.name], self._cluster.slots[place])
        return point.zone, point.switches, point.slots
