"""Who has the slots for aggregation, and which of them a job could have."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from autostage.api.documents.plan import Plan
from autostage.api.resources.status import PlanSummary
from autostage.operator.accounting.cluster_state import Books
from autostage.operator.admission.desk import Desk
from autostage.operator.admission.ticket import Ticket
from autostage.operator.core.objects import Key
from autostage.operator.nodes.slots import Place, has_room, open_places, places_of, point_of

Takers = Mapping[Place, set[Key]]


def gain_of(plan: Plan | PlanSummary) -> float:
    """The devices that its slots are worth: all of its own, times the part of a step that they save."""
    slower = plan.without_slots().step_seconds if isinstance(plan, Plan) else plan.step_seconds_without_slots
    return plan.devices * (1 - plan.step_seconds / slower) if slower else 0


class Slots:
    def __init__(self, desk: Desk, books: Books) -> None:
        self._desk, self._books = desk, books

    def holders(self) -> defaultdict[Place, set[Key]]:
        """Pods speak for attempts that start or stop. A tenant can relabel those, but not edit a status."""
        books, holders = self._books, defaultdict[Place, set[Key]](set)
        for job, pods in books.ledger.gangs.items():
            for entry in pods.values():
                if entry.place and entry.node in books.floor.ready:
                    holders[entry.place].add(job)
        for key, ticket in self._desk.tickets.items():
            if ticket.request.admitted and ticket.job.status.plan:
                for place in places_of(ticket.job.status.plan):
                    holders[place].add(key)
        return holders

    def takers(self) -> Takers:
        """The holders, and the jobs that slots are kept for."""
        if not self._books.slots:
            return {}
        takers, now = self.holders(), self._desk.clock()
        for key, ticket in self._desk.tickets.items():
            if ticket.earmark and now < ticket.earmark.until:
                for place in ticket.earmark.places:
                    takers[place].add(key)
        return takers

    def open_to(self, ticket: Ticket, workers: Collection[str]) -> list[Place]:
        """However full they are."""
        books, job = self._books, ticket.job
        barred = job.status.scheduling.has_no_aggregators(self._desk.clock())
        places = [place for place in books.slots if place.kind == "switch" or not barred]
        return open_places(job.spec, places, books.floor.by_name, workers) if places else []

    def free_for(self, ticket: Ticket, workers: Collection[str], takers: Takers | None = None) -> list[Place]:
        """Its own count as free. The emptiest come first."""
        books, key = self._books, ticket.job.key
        takers = self.takers() if takers is None else takers
        own = {entry.place for entry in books.ledger.gangs.get(key, {}).values()}
        others = {place: len(takers.get(place, set()) - {key}) for place in self.open_to(ticket, workers)}
        free = [
            place
            for place, count in others.items()
            if count < books.slots[place]
            and (place in own or has_room(place, books.floor.by_name, books.ledger.usage))
        ]
        return sorted(free, key=lambda place: others[place] / books.slots[place])

    def moved_to(self, plan: Plan, places: Collection[Place]) -> Plan | None:
        """The same plan on the first of these places that are as good as its own, if there are enough."""
        left, chosen = list(places), []
        workers = {pod.node for pod in plan.pods}
        for wanted in places_of(plan):
            if wanted.kind == "aggregator" and wanted not in self._books.slots:
                return None
            likeness = self._likeness(wanted, workers)
            if (found := next((p for p in left if self._likeness(p, workers) == likeness), None)) is None:
                return None
            left.remove(found)
            chosen.append(found.name)
        if not plan.exchange.aggregators:
            return plan
        return plan.model_copy(update={"exchange": plan.exchange.model_copy(update={"aggregators": chosen})})

    def _likeness(self, place: Place, workers: Collection[str]) -> object:
        if place.kind == "switch" or place.name in workers:
            return place
        point = point_of(self._books.floor.by_name[place.name], self._books.slots[place])
        return point.zone, point.switches, point.slots
