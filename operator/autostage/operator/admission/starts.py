"""Turns the policy's starts into grants: one pass asks for a plan, and a later one checks it."""

from autostage.operator.admission.adviser import Adviser
from autostage.operator.admission.desk import Desk
from autostage.operator.admission.granting import grant
from autostage.operator.admission.scene import Scene
from autostage.operator.admission.ticket import Misfit, Overdraft, Proposal, Ticket
from autostage.operator.books.snapshot import Books
from autostage.operator.lifecycle.observation import Obstacle
from autostage.operator.scheduling.picture import Gang, Start
from autostage.operator.settings import Sharing

_MISFIT_SECONDS = 30
"""Then it is tried again even if nothing was freed, since the policy does not see all that a plan needs."""


class Starts:
    def __init__(self, desk: Desk, books: Books, adviser: Adviser, image: str, sharing: Sharing) -> None:
        self._desk, self._books, self._adviser = desk, books, adviser
        self._image, self._sharing = image, sharing

    def carry_out(self, scene: Scene, gang: Gang, start: Start) -> None:
        ticket, floor = scene.tickets[gang], self._books.floor
        turn, proposal = ticket.turn, ticket.turn.proposal
        ticket.hint = seats = floor.named(start.lot.seats)
        turn.seated_since = turn.seated_since or self._desk.clock()
        busy = ticket.outlook_is_stale or (turn.task is not None and not turn.task.done())
        if busy or ticket.request.admitted or not ticket.request.ready:
            return
        misfit = Misfit(Obstacle("", ""), floor, start.free, self._desk.clock() + _MISFIT_SECONDS)
        turn.proposal = None
        if proposal and gang.planned:
            self._grant(ticket, proposal, scene, misfit)
            return
        turn.overtaken |= proposal is not None
        offer = seats
        if not turn.overtaken or turn.strict:
            offer = {floor.names[node]: int(start.offer[node]) for node in start.offer.nonzero()[0].tolist()}
        turn.task = self._desk.spawn(ticket, self._propose(ticket, seats, offer, misfit))

    def _grant(self, ticket: Ticket, proposal: Proposal, scene: Scene, misfit: Misfit) -> None:
        result = grant(
            ticket, proposal, scene.queues[ticket], self._books, self._image, self._sharing.max_stop_seconds
        )
        if isinstance(result, Overdraft):
            ticket.turn.overdraft = result
        elif isinstance(result, Obstacle) and not result.final:
            _miss(ticket, misfit._replace(obstacle=result))
        else:
            self._desk.decide(ticket, result)
        self._desk.changed.set()

    async def _propose(
        self, ticket: Ticket, seats: dict[str, int], offer: dict[str, int], misfit: Misfit
    ) -> None:
        answer = await self._adviser.plan_to_start(ticket, seats, offer)
        if answer.plan:
            ticket.turn.proposal = Proposal(answer.plan, answer.memory_share)
        elif answer.final:
            self._desk.decide(ticket, Obstacle(answer.reason, answer.message, final=True))
        else:
            _miss(ticket, misfit._replace(obstacle=Obstacle(answer.reason, answer.message)))


def _miss(ticket: Ticket, misfit: Misfit) -> None:
    ticket.turn.misfit = misfit if ticket.turn.strict else None
    ticket.turn.strict = True
