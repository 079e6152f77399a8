"""Turns the policy's starts into grants: one pass asks for a plan, and a later one checks it."""

from collections.abc import Mapping
from dataclasses import replace

from autostage.api.documents.gradient_exchange import ALL_REDUCE_BECAUSE
from autostage.api.documents.plan import Plan
from autostage.operator.accounting.cluster_state import Books
from autostage.operator.accounting.queues import Queue
from autostage.operator.admission.adviser import Adviser
from autostage.operator.admission.clearance import Clearance
from autostage.operator.admission.desk import Desk
from autostage.operator.admission.granting import grant
from autostage.operator.admission.scene import Scene
from autostage.operator.admission.slots import Slots, gain_of
from autostage.operator.admission.ticket import Misfit, Overdraft, Proposal, Ticket
from autostage.operator.core.settings import Sharing
from autostage.operator.core.verdicts import Grant, Obstacle
from autostage.operator.nodes.slots import places_of
from autostage.operator.scheduler.snapshot import Gang, Start

_MISFIT_SECONDS = 30
"""Then it is tried again even if nothing was freed, since the policy does not see all that a plan needs."""
_RIVALS_SECONDS = 10
"""A plan with slots waits this long for those of jobs that start with it, which may gain more."""
_MOST_REPLANS = 2


class Starts:
    def __init__(
        self,
        desk: Desk,
        books: Books,
        slots: Slots,
        adviser: Adviser,
        clearance: Clearance,
        image: str,
        sharing: Sharing,
    ) -> None:
        self._desk, self._books, self._slots, self._adviser = desk, books, slots, adviser
        self._clearance, self._image, self._sharing = clearance, image, sharing

    def carry_out(self, scene: Scene, starts: Mapping[Gang, Start]) -> None:
        """Those that gain most from each of their slots go first."""
        ready = (gang for gang in starts if scene.tickets[gang].request.ready)
        all_planned = scene.is_complete and all(gang.planned for gang in ready)
        for gang in sorted(starts, key=lambda gang: -_gain_per_slot(scene.tickets[gang].turn.proposal)):
            try:
                self._start(scene, gang, starts[gang], all_planned)
            except Exception as error:
                self._desk.blame(scene.tickets[gang], error)

    def _start(self, scene: Scene, gang: Gang, start: Start, all_planned: bool) -> None:
        ticket, floor = scene.tickets[gang], self._books.floor
        turn, proposal, now = ticket.turn, ticket.turn.proposal, self._desk.clock()
        ticket.hint = seats = floor.named(start.lot.seats)
        turn.seated_since = turn.seated_since or now
        outdated = ticket.outlook_is_stale or ticket.outlook_needs != ticket.needs
        busy = outdated or (turn.task is not None and not turn.task.done())
        if busy or ticket.request.admitted or not ticket.request.ready:
            return
        misfit = Misfit(Obstacle("", ""), floor, start.free, now + _MISFIT_SECONDS)
        turn.proposal = None
        if proposal and gang.planned:
            if places_of(proposal.plan) and not all_planned and now < proposal.made + _RIVALS_SECONDS:
                turn.proposal = proposal
            else:
                self._grant(ticket, proposal, scene, misfit)
            return
        turn.overtaken |= proposal is not None
        offer = seats
        if not turn.overtaken or turn.strict:
            offer = {floor.names[node]: int(start.offer[node]) for node in start.offer.nonzero()[0].tolist()}
        turn.task = self._desk.spawn(
            ticket, self._propose(ticket, scene.queues[ticket], seats, offer, misfit)
        )

    def _grant(self, ticket: Ticket, proposal: Proposal, scene: Scene, misfit: Misfit) -> None:
        def check(plan: Plan) -> Grant | Obstacle | Overdraft:
            queue = scene.queues[ticket]
            return grant(ticket, proposal._replace(plan=plan), queue, self._books, self._image, self._sharing)

        self._desk.changed.set()
        wanted, workers = proposal.plan, {pod.node for pod in proposal.plan.pods}
        free = self._slots.free_for(ticket, workers)
        kept = ticket.earmark.places if ticket.earmark else ()
        plan = self._slots.moved_to(wanted, sorted(free, key=lambda place: place not in kept))
        if plan is None and ticket.turn.outbid < _MOST_REPLANS:
            ticket.turn.outbid += 1  # The slots that are left may call for another shape altogether.
            return
        cause = self._lack(ticket, wanted, bool(free)) if plan is None or not places_of(plan) else None
        result = check(plan or wanted.without_slots())
        if plan and plan.exchange.aggregators and not isinstance(result, Grant):
            cause = "their nodes or the namespace's ResourceQuota have no room for aggregators"
            result = check(plan.without_slots())
        if isinstance(result, Grant):
            ticket.earmark = None
            self._clearance.ceilings.starts(ticket.job)
            self._desk.decide(ticket, _explained(result, cause) if cause else result)
        elif isinstance(result, Overdraft):
            ticket.turn.overdraft = result
        elif isinstance(result, Obstacle) and not result.final:
            _miss(ticket, misfit._replace(obstacle=result))
        else:
            self._desk.decide(ticket, result)

    def _lack(self, ticket: Ticket, plan: Plan, any_free: bool) -> str | None:
        """Why a job that starts without slots has none, unless it would not have used any."""
        job, workers = ticket.job, {pod.node for pod in plan.pods}
        pin = job.spec.parallelism.gradient_exchange
        spans = pin == "auto" and len(workers) > 1 and not plan.sharded
        if plan.replicas == 1 or not (pin == "aggregator" or spans or places_of(plan)):
            return None
        if job.status.scheduling.has_no_aggregators(self._desk.clock()):
            return "an aggregator was lost"
        if not self._slots.open_to(ticket, workers):
            return "the cluster has no slot for aggregation that it can use" if pin == "aggregator" else None
        return "no slot for aggregation was free" if places_of(plan) or not any_free else None

    async def _propose(
        self, ticket: Ticket, queue: Queue, seats: dict[str, int], offer: dict[str, int], misfit: Misfit
    ) -> None:
        answer = await self._adviser.plan_to_start(ticket, seats, offer)
        if answer.plan:
            proposal = Proposal(answer.plan, answer.memory_share, self._desk.clock(), answer.checkpoint_bytes)
            if counted := await self._clearance.to_start(ticket, proposal, queue):
                ticket.turn.proposal = proposal._replace(counted=counted)
        elif answer.final:
            self._desk.decide(ticket, Obstacle(answer.reason, answer.message, final=True))
        else:
            _miss(ticket, misfit._replace(obstacle=Obstacle(answer.reason, answer.message)))


def _explained(granted: Grant, cause: str) -> Grant:
    note = f"{ALL_REDUCE_BECAUSE} {cause}."
    others = (one for one in granted.plan.notes if not one.startswith(ALL_REDUCE_BECAUSE))
    plan = granted.plan.model_copy(update={"notes": [note, *others]})
    return replace(granted, plan=plan, without_slots=note)


def _gain_per_slot(proposal: Proposal | None) -> float:
    places = places_of(proposal.plan) if proposal else []
    return gain_of(proposal.plan) / len(places) if proposal and places else 0


def _miss(ticket: Ticket, misfit: Misfit) -> None:
    ticket.turn.misfit = misfit if ticket.turn.strict else None
    ticket.turn.strict = True
