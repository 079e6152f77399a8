"""Stops running jobs: for the policy's changes, and where their stage times show a better plan."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping

from autostage.api.encoding.units import format_count, format_seconds
from autostage.operator.accounting.cluster_state import Books
from autostage.operator.accounting.queues import Queue
from autostage.operator.admission.adviser import Adviser
from autostage.operator.admission.clearance import Clearance
from autostage.operator.admission.desk import Desk
from autostage.operator.admission.scene import Scene
from autostage.operator.admission.ticket import Ticket
from autostage.operator.core.job import Job
from autostage.operator.core.objects import dig
from autostage.operator.core.verdicts import Interruption
from autostage.operator.kube.client import CONFIG_MAPS, Client
from autostage.operator.planning.process import Evidence
from autostage.operator.scheduler.sizing import repays
from autostage.operator.scheduler.snapshot import Change, Gang
from autostage.operator.specs.assignments import ASSIGNMENT_FILE

ReadAssignment = Callable[[Job], Awaitable[str | None]]

GROWTH_PAUSE_SECONDS = 60
_REVIEW_SECONDS = 600
_IMBALANCE = 1.15
"""The busiest stage over the mean. Below this no other cut could be clearly faster."""
_PROVEN = 0.95


class Interruptions:
    def __init__(
        self, desk: Desk, books: Books, adviser: Adviser, clearance: Clearance, read: ReadAssignment
    ) -> None:
        self._desk, self._books, self._adviser, self._read = desk, books, adviser, read
        self._clearance = clearance

    def carry_out(self, scene: Scene, changes: Mapping[Gang, Change]) -> None:
        groups = defaultdict[Gang, list[Gang]](list)
        for gang, change in changes.items():
            groups[change.beneficiary].append(gang)
        for beneficiary, gangs in groups.items():
            if beneficiary.lot and not self._is_verified(scene, beneficiary, changes.get(beneficiary)):
                continue
            seats = {gang: self._books.floor.named(lot.seats) for gang in gangs if (lot := changes[gang].lot)}
            resized = [(scene.tickets[gang], seats[gang]) for gang in seats]
            cleared = [self._clearance.to_resize(one, where, scene.queues[one]) for one, where in resized]
            for gang in gangs if all(cleared) else ():
                if gang in scene.orphans:
                    self._desk.evict_orphans(scene.orphans[gang])
                    continue
                ticket = scene.tickets[gang]
                ticket.hint = seats.get(gang)
                self._desk.decide(ticket, _interruption(gang, changes[gang], ticket))
                self._desk.changed.set()
        for gang, ticket in scene.tickets.items():
            if gang not in changes and self._deserves_review(gang, ticket):
                ticket.turn.next_review = self._desk.clock() + _REVIEW_SECONDS
                ticket.turn.task = self._desk.spawn(ticket, self._review(gang, ticket, scene.queues[ticket]))

    def _is_verified(self, scene: Scene, gang: Gang, change: Change | None) -> bool:
        """The survey is of idle nodes. Nobody stops for a growth until a plan on its real seats repays."""
        ticket, turn = scene.tickets[gang], scene.tickets[gang].turn
        if change is None or change.lot is None or change.beneficiary is not gang:
            turn.next_growth = self._desk.clock() + GROWTH_PAUSE_SECONDS
            return False
        seats = self._books.floor.named(change.lot.seats)
        if turn.growth and turn.growth[0] == seats and _repays(gang, turn.growth[1]):
            return True
        if turn.task is None or turn.task.done():
            turn.task = self._desk.spawn(ticket, self._verify(gang, ticket, seats))
        return False

    async def _verify(self, gang: Gang, ticket: Ticket, seats: dict[str, int]) -> None:
        plan = None
        try:
            plan = (await self._adviser.plan_to_grow(ticket, seats)).plan
        finally:
            worthwhile = plan is not None and _repays(gang, plan.step_seconds)
            ticket.turn.growth = (seats, plan.step_seconds) if plan and worthwhile else None
            ticket.turn.next_growth = 0 if worthwhile else self._desk.clock() + GROWTH_PAUSE_SECONDS

    def _deserves_review(self, gang: Gang, ticket: Ticket) -> bool:
        status, turn, now = ticket.job.status, ticket.turn, self._desk.clock()
        if not (gang.lot and gang.options and gang.resumable) or now < max(gang.settled, turn.next_review):
            return False
        progress, before = status.progress, status.scheduling.step_seconds_before
        if not (progress and status.plan and progress.step_seconds) or progress.attempt != status.attempt:
            return False
        seconds = progress.stage_seconds or []
        return (
            len(seconds) == status.plan.stages
            and max(seconds) > _IMBALANCE * sum(seconds) / len(seconds)
            and (before is None or progress.step_seconds < _PROVEN * before)
            and (turn.task is None or turn.task.done())
        )

    async def _review(self, gang: Gang, ticket: Ticket, queue: Queue) -> None:
        status = ticket.job.status
        assert status.plan and status.progress and status.progress.stage_seconds and gang.lot
        if not (assignment := await self._read(ticket.job)):
            return
        evidence = Evidence(assignment=assignment, stage_seconds=status.progress.stage_seconds)
        answer = await self._adviser.plan_to_rebalance(ticket, status.plan.devices_by_node, evidence)
        if not (answer.plan and answer.paces and answer.present_step_seconds and ticket.holds):
            return
        # Time that no stage accounts for, such as reading data, stays under any plan.
        part = answer.plan.step_seconds / answer.present_step_seconds
        explained = min(answer.present_step_seconds / (status.progress.step_seconds or 1), 1)
        part = 1 - explained * (1 - part)
        if not _repays(gang, part * gang.lot.step_seconds):
            return
        if await self._clearance.clear(ticket, answer.plan, queue) and ticket.holds:
            ticket.hint = dict(status.plan.devices_by_node)
            message = f"its measured stage times show that another plan takes {1 - part:.0%} less time"
            self._desk.decide(ticket, Interruption("rebalance", message, answer.paces))


def _repays(gang: Gang, step_seconds: float) -> bool:
    return gang.lot is not None and repays(gang, gang.lot.step_seconds, step_seconds)


def _interruption(gang: Gang, change: Change, ticket: Ticket) -> Interruption:
    """It names no other job, which may be another tenant's."""
    other = change.beneficiary
    if other is gang and change.lot and ticket.turn.growth:
        step = format_seconds(ticket.turn.growth[1])
        return Interruption(
            "grow", f"it can have {format_count(change.lot.devices, 'device')}, at {step} a step"
        )
    if other.team.name != gang.team.name:
        who = f"queue {other.team.name}"
    else:
        who = "a job of higher priority" if other.priority > gang.priority else "another job"
    if change.lot is None:
        return Interruption("evict", f"it gives its devices to {who}, and waits for others")
    return Interruption("shrink", f"it gives some of its devices to {who}")


async def read_assignment(client: Client, job: Job) -> str | None:
    """That of the job's newest attempt."""
    item = await client.get(CONFIG_MAPS, (job.namespace, job.attempt_name(job.status.attempt)))
    return dig(item, "data", ASSIGNMENT_FILE)
