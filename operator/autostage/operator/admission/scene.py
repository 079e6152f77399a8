"""Draws the policy's picture from the tickets and the books."""

import math
from collections.abc import Hashable

from autostage.operator.accounting.allocation import Lot
from autostage.operator.accounting.cluster_state import Books
from autostage.operator.accounting.node_table import amounts_of
from autostage.operator.accounting.queue_quota import Counts
from autostage.operator.accounting.queues import Queue
from autostage.operator.admission.ceilings import Ceilings
from autostage.operator.admission.desk import Desk
from autostage.operator.admission.strays import lot_of, stray
from autostage.operator.admission.ticket import Ticket
from autostage.operator.core.job import Job
from autostage.operator.core.objects import dig
from autostage.operator.core.requests import device_requests
from autostage.operator.core.settings import Sharing
from autostage.operator.core.verdicts import Grant, Interruption, Obstacle
from autostage.operator.planning.scaling_curve import SHORTEST_STEP_SECONDS
from autostage.operator.scheduler.snapshot import Gang, Picture

_USUAL_START_SECONDS = 60
_RESTART_FACTOR = 1.5
"""Saving and stopping are taken to need half as long as starting."""
_SURVEY_PATIENCE_SECONDS = 30
_TRACE_PATIENCE_SECONDS = 60
"""A trace pod that has had room this long lacks something else."""


class Scene:
    def __init__(self, books: Books, desk: Desk, ceilings: Ceilings, sharing: Sharing) -> None:
        self._books, self._ceilings, self._sharing, self._now = books, ceilings, sharing, desk.clock()
        self._narrowed: dict[Hashable, Counts] = {}
        self.tickets: dict[Gang, Ticket] = {}
        self.queues: dict[Ticket, Queue] = {}
        self.blocked: dict[Ticket, Obstacle] = {}
        """Those that want devices and are left out of the picture."""
        self.closed: dict[Ticket, int] = {}
        """How many of a job's nodes faults have closed to it."""
        # Whoever grew into the devices of a job that is about to ask would keep them for the minimum run.
        self.is_complete = not any(self._is_about_to_ask(ticket) for ticket in desk.tickets.values())
        for ticket in desk.tickets.values():
            try:
                if gang := self._holding(ticket) if ticket.holds else ticket.wants and self._waiting(ticket):
                    self.tickets[gang] = ticket
            except Exception as error:
                desk.blame(ticket, error)
        holding = {ticket.job.key for gang, ticket in self.tickets.items() if gang.lot}
        rest = (key for key in books.ledger.gangs if key not in holding)
        strays = {
            gang: key
            for key in rest
            if (gang := stray(books, key, desk.tickets.get(key), sharing, self._now))
        }
        self.orphans = {gang: key for gang, key in strays.items() if gang.settled < math.inf}
        accounts = dict[Hashable, float](books.quotas.left.items())
        free = books.floor.free(books.ledger.usage)
        self.picture = Picture(self._now, free, [*self.tickets, *strays], accounts, sharing.patience_seconds)

    def _is_about_to_ask(self, ticket: Ticket) -> bool:
        recent = self._now < ticket.survey_began + _SURVEY_PATIENCE_SECONDS
        return ticket.outlook is None and ticket.wants and recent

    def _gang(self, ticket: Ticket, queue: Queue) -> Gang:
        job, books, outlook, turn = ticket.job, self._books, ticket.outlook, ticket.turn
        spec, priority = ticket.spec, books.priorities.of(ticket.spec)
        start_seconds = job.status.scheduling.start_seconds or _USUAL_START_SECONDS
        self.queues[ticket] = queue
        gang = Gang(
            job.key,
            queue.teams[spec.devices.type],
            amounts_of(device_requests(spec)),
            books.floor.nowhere,
            steps_left=ticket.remaining.steps(job, self._now),
            created=job.created.timestamp(),
            priority=priority.value,
            preempts=priority.preempts,
            resumable=spec.output is not None,
            restart_seconds=_RESTART_FACTOR * start_seconds,
            grain=(spec.parallelism.tensor or 1) if ticket.request.graph_digest else 1,
            draws=dict(books.quotas.draws(job.namespace, spec).items()),
            overdue=ticket.remaining.overdue,
        )
        if outlook and outlook.speeds and ticket.request.claims is not None:
            gang.reach, gang.single_node = outlook.reach.counts(books.floor), outlook.reach.single_node
            gang.options = outlook.options(books.floor, guesses=not turn.strict)
            host_bytes = (max if turn.strict else min)(speed.host_bytes for speed in outlook.speeds)
            gang.demand[2] = gang.demand[2] or host_bytes
            gang.grain = outlook.speeds[0].grain if turn.strict else gang.grain
            self._avoid_bad_nodes(gang, ticket, queue)
        return gang

    def _avoid_bad_nodes(self, gang: Gang, ticket: Ticket, queue: Queue) -> None:
        floor, avoided = self._books.floor, ticket.job.status.scheduling.avoided_nodes or []
        closed = floor.closed_to(queue.name or ticket.job.namespace, self._now)
        gang.shunned = list(
            floor.seats({node.name: 1 for node in avoided if self._now < node.until.timestamp()})
        )
        barred = {node.name for node in avoided if self._now < node.not_before.timestamp()}
        if not (closed or barred):
            return
        whole, reach = gang.reach, self._without(gang.reach, closed | barred)
        # One job's fault may have been a passing one, and it would wait in vain where it has no other nodes.
        fits = (reach.max(initial=0) if gang.single_node else reach.sum()) >= gang.options[0].devices
        gang.reach = reach if fits else self._without(whole, closed)
        self.closed[ticket] = int((gang.reach != whole).sum())

    def _without(self, reach: Counts, names: set[str]) -> Counts:
        """The policy tells like gangs by the identity of their arrays."""
        if (key := (id(reach), frozenset(names))) not in self._narrowed:
            self._narrowed[key] = narrowed = reach.copy()
            narrowed[list(self._books.floor.seats(dict.fromkeys(names, 1)))] = 0
        return self._narrowed[key]

    def _holding(self, ticket: Ticket) -> Gang | None:
        job, status, grant = ticket.job, ticket.job.status, ticket.turn.verdict
        queue = self._books.queues.charged(
            job.namespace, (grant if isinstance(grant, Grant) else status).queue
        )
        if ticket.turn.fault and self._now < ticket.turn.fault[1]:
            return None  # Its pods still count.
        floor = self._books.floor
        gang, entries = self._gang(ticket, queue), self._books.ledger.gangs.get(job.key, {})
        if isinstance(grant, Grant):
            gang.lot = lot_of(floor, grant.plan.ranks_by_node, grant.plan.step_seconds, entries.values())
            return gang
        if status.plan is None:
            return None
        gang.lot = lot_of(floor, status.plan.devices_by_node, status.plan.step_seconds, entries.values())
        gang.options = self._ceilings.below(job, gang.options, self._now, held=status.plan.devices)
        admitting = self._books.queues.admitting(job.namespace, job.spec.queue)
        if admitting is not queue or self._now < ticket.turn.next_resize:
            gang.options = ()  # It would not be admitted again as it is.
        gang.grows = (
            self.is_complete
            and bool(status.scheduling.training_since)
            and self._now >= ticket.turn.next_growth
        )
        if ticket.outlook or ticket.surveying is None:  # Or it would be evicted for want of a smaller size.
            gang.settled = self._settled(job, queue)
        return gang

    def _settled(self, job: Job, queue: Queue) -> float:
        """A job cannot put that off for long by reporting no progress."""
        own = queue.spec.min_run_seconds
        seconds = self._sharing.min_run_seconds if own is None else own
        training = job.status.scheduling.training_since
        latest = job.since("Admitted").timestamp() + seconds
        return min(training.timestamp() if training else math.inf, latest) + seconds

    def _waiting(self, ticket: Ticket) -> Gang | None:
        job, turn, floor = ticket.job, ticket.turn, self._books.floor
        had_room = turn.seated_since and self._now > turn.seated_since + _TRACE_PATIENCE_SECONDS
        if had_room and not ticket.request.graph_digest:
            return None
        queue = self._books.queues.admitting(job.namespace, job.spec.queue)
        if obstacle := self._hindrance(ticket, queue):
            self.blocked[ticket] = obstacle
        if obstacle or not isinstance(queue, Queue) or not (gang := self._gang(ticket, queue)).options:
            return None
        gang.options = self._ceilings.below(job, gang.options, self._now)
        if not gang.options:
            self.blocked[ticket] = self._ceilings.obstacle(job)
            return None
        gang.displaces = not (ticket.mutations and ticket.mutations.refuses_all)
        if (
            turn.overdraft
            and self._books.quotas.left.get(turn.overdraft.account, math.inf) <= turn.overdraft.left
        ):
            gang.options = [option for option in gang.options if option.devices < turn.overdraft.devices]
            if not gang.options:
                self.blocked[ticket] = turn.overdraft.obstacle
                return None
        if turn.misfit and turn.misfit.floor is floor and self._now < turn.misfit.until:
            gang.refused = turn.misfit.free
        gang.waiting_since = job.since("Admitted").timestamp()
        kept = job.status.scheduling.place_kept_until
        stopping = isinstance(turn.verdict, Interruption) and turn.verdict.cause != "evict"
        gang.returning = stopping or (kept is not None and self._now < kept.timestamp())
        if turn.proposal and (seats := turn.proposal.plan.ranks_by_node).keys() <= floor.index.keys():
            seconds = max(turn.proposal.plan.step_seconds, SHORTEST_STEP_SECONDS)
            gang.hint, gang.planned = Lot(floor.seats(seats), seconds), True
        elif ticket.hint:
            gang.hint = Lot(floor.seats(ticket.hint), 0)
        return gang

    def _hindrance(self, ticket: Ticket, queue: Queue | Obstacle) -> Obstacle | None:
        fault, unfit = ticket.turn.fault, None
        if ticket.outlook and not ticket.outlook_is_stale:
            unfit = ticket.outlook.obstacle
        if fault and (ticket.outlook_is_stale or self._now < fault[1]):
            return fault[0]
        if isinstance(queue, Obstacle):
            return unfit if unfit and unfit.final else queue
        self.queues[ticket] = queue
        has_claims = dig(ticket.spec.template, "spec", "resourceClaims")
        if has_claims and queue.name and not queue.spec.allow_resource_claims:
            message = f"queue {queue.name} cannot count the devices of the template's resourceClaims"
            return Obstacle("NoQueue", f"{message}; remove them, or have its allowResourceClaims set")
        return unfit
