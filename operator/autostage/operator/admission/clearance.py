"""Sees that the cluster would take a plan's pods: before a job is admitted, and before it is resized."""

import math
from dataclasses import replace

from autostage.api.documents.plan import Plan
from autostage.operator.accounting.cluster_state import Books
from autostage.operator.accounting.queues import Queue
from autostage.operator.admission.adviser import Adviser
from autostage.operator.admission.ceilings import Ceilings
from autostage.operator.admission.desk import Desk
from autostage.operator.admission.dry_runs import DryRuns
from autostage.operator.admission.granting import gang_for
from autostage.operator.admission.mutations import Mutations
from autostage.operator.admission.ticket import Proposal, Ticket
from autostage.operator.admission.waiting import over_quota
from autostage.operator.core.objects import Object
from autostage.operator.core.requests import pod_requests
from autostage.operator.core.settings import Sharing
from autostage.operator.core.verdicts import Obstacle
from autostage.operator.planning.eligible_nodes import needs_of
from autostage.operator.submission.refusals import Refused, obstacle_for

_VALID_SECONDS = 30
_AFTER_A_REFUSAL_SECONDS = 60
_LIMITED_SECONDS = 300
"""Nothing tells of a LimitRange or a policy that has gone, so what they refuse is tried again."""


class Clearance:
    def __init__(
        self, desk: Desk, books: Books, adviser: Adviser, dry_runs: DryRuns, image: str, sharing: Sharing
    ) -> None:
        self._desk, self._books, self._adviser, self._dry_runs = desk, books, adviser, dry_runs
        self._image, self._sharing = image, sharing
        self.ceilings = Ceilings()

    async def sample(self, ticket: Ticket) -> bool:
        """Brings the ticket's mutations up to date. Returns whether that changes where it can run."""
        found = await self._dry_runs.sample(ticket.job)
        pause = _AFTER_A_REFUSAL_SECONDS if found.refuses_all else _LIMITED_SECONDS
        ticket.sample_due = self._desk.clock() + pause if found.refusal else math.inf
        if found.refuses_all and ticket.mutations:  # That has shown nothing new of its pods.
            found = replace(ticket.mutations, pod_devices=None, refusal=found.refusal)
        before = ticket.needs
        ticket.mutations, ticket.mutated_spec = found, found.on_spec(ticket.job.spec)
        ticket.needs = needs_of(ticket.spec, ticket.request.claims or (), found.pod_devices)
        return ticket.needs != before

    async def to_start(self, ticket: Ticket, proposal: Proposal, queue: Queue) -> list[Object] | None:
        """The stage pods as they would count, or None if the job is to be planned again."""
        try:
            counted = await self._try(ticket, proposal, queue)
        except Refused as refused:
            await self._step_down(ticket, proposal.plan, refused)
            return None
        known = ticket.mutations
        expected = (
            known and not known.refuses_all and _placing(known.on_pod(counted[0])) == _placing(counted[0])
        )
        return counted if expected or not await self.sample(ticket) else None

    def to_resize(self, ticket: Ticket, seats: dict[str, int], queue: Queue) -> bool:
        """Whether the job may be stopped for those seats. If that is not known, a later pass will know."""
        turn, now = ticket.turn, self._desk.clock()
        if turn.cleared and turn.cleared[0] == sum(seats.values()) and now < turn.cleared[1]:
            return True
        if now >= turn.next_resize and (turn.clearing is None or turn.clearing.done()):
            turn.clearing = self._desk.spawn(ticket, self._plan_and_clear(ticket, seats, queue))
        return False

    async def clear(self, ticket: Ticket, plan: Plan, queue: Queue) -> bool:
        """For a job that is running."""
        job, turn = ticket.job, ticket.turn
        try:
            counted = await self._try(ticket, Proposal(plan, None), queue)
        except Refused as refused:
            await self._step_down(ticket, plan, refused)
        else:
            own = [entry.pod for entry in self._books.ledger.gangs.get(job.key, {}).values()]
            if (account := self._books.quotas.short_for(job.namespace, counted, own)) is None:
                return True
            self.ceilings.refuse(job, plan.devices, over_quota(account), self._desk.clock())
        # A larger size that is refused is no reason not to try a smaller one.
        grows = job.status.plan and plan.devices > job.status.plan.devices
        if not grows:
            turn.next_resize = self._desk.clock() + _AFTER_A_REFUSAL_SECONDS
        return False

    async def _plan_and_clear(self, ticket: Ticket, seats: dict[str, int], queue: Queue) -> None:
        turn = ticket.turn
        try:
            plan = (await self._adviser.plan_to_grow(ticket, seats)).plan
            # Without a plan there is nothing to ask about, and those who wait must not wait for ever.
            if plan is None or await self.clear(ticket, plan, queue):
                turn.cleared = sum(seats.values()), self._desk.clock() + _VALID_SECONDS
        except Exception:
            turn.next_resize = self._desk.clock() + _AFTER_A_REFUSAL_SECONDS
            raise

    async def _try(self, ticket: Ticket, proposal: Proposal, queue: Queue) -> list[Object]:
        stages, _ = gang_for(ticket, proposal, queue, self._books, self._image, self._sharing)
        return await self._dry_runs.gang(ticket.job, stages, ticket.mutations or Mutations())

    async def _step_down(self, ticket: Ticket, plan: Plan, refused: Refused) -> None:
        self._dry_runs.forget()
        changed = not refused.is_transient and await self.sample(ticket)
        whole = refused.is_transient or bool(ticket.mutations and ticket.mutations.refuses_all)
        obstacle = obstacle_for(ticket.job, refused)
        if obstacle.final and whole:
            self._desk.decide(ticket, obstacle)
        elif whole and ticket.request.admitted:
            ticket.turn.next_resize = self._desk.clock() + _AFTER_A_REFUSAL_SECONDS
        elif whole or not changed:
            waiting = Obstacle("Refused", refused.message)
            self.ceilings.refuse(ticket.job, 0 if whole else plan.devices, waiting, self._desk.clock())


def _placing(pod: Object) -> object:
    spec = pod["spec"]
    return spec.get("nodeSelector"), spec.get("priorityClassName"), pod_requests(spec)
