"""The one place that gives devices to jobs and takes them back.

Each pass draws the cluster afresh, lets the policy decide, and acts on that without awaiting anything.
Whatever is slow runs in a task, and leaves its result in the job's ticket for a later pass.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from autostage.api.cluster_settings import ClusterSettings
from autostage.api.queue import QueueStatus
from autostage.operator import metrics
from autostage.operator.admission.adviser import Adviser
from autostage.operator.admission.desk import Desk
from autostage.operator.admission.false_starts import FalseStarts
from autostage.operator.admission.handovers import Handovers
from autostage.operator.admission.interruptions import Interruptions, ReadAssignment
from autostage.operator.admission.planner import Planner
from autostage.operator.admission.pool import Pool
from autostage.operator.admission.scene import Scene
from autostage.operator.admission.slots import Slots
from autostage.operator.admission.starts import Starts
from autostage.operator.admission.ticket import Request, Ticket, Turn
from autostage.operator.admission.waiting import obstacle_for
from autostage.operator.books.queue_status import queue_statuses
from autostage.operator.books.snapshot import Books
from autostage.operator.cluster.cache import Cache
from autostage.operator.job import Job
from autostage.operator.lifecycle.observation import Verdict
from autostage.operator.monitoring.gpus import GpuMeter
from autostage.operator.monitoring.jobs import JobMeter
from autostage.operator.monitoring.quotas import QuotaMeter
from autostage.operator.monitoring.slots import SlotMeter
from autostage.operator.monitoring.waits import WaitMeter
from autostage.operator.objects import Key, dig, name_of
from autostage.operator.outlook.reach import needs_of
from autostage.operator.scheduling.picture import Orders
from autostage.operator.scheduling.policy import decide
from autostage.operator.settings import Sharing

__all__ = ["Admission", "Request"]

logger = logging.getLogger(__name__)

_PERIOD_SECONDS = 2
"""Minimum run times end, and jobs near their end, without any event."""
_RESURVEY_SECONDS = 300
"""After a survey that failed."""
_REST_FACTOR = 3
"""Passes take at most a quarter of the operator's time."""


class Admission:
    def __init__(
        self,
        cache: Cache,
        planner: Planner | Sequence[Planner],
        image: str,
        notify: Callable[[Key], None],
        settings: ClusterSettings | None = None,
        sharing: Sharing | None = None,
        read_assignment: ReadAssignment | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._cache, self._sharing = cache, sharing or Sharing()
        self.desk = desk = Desk(notify, clock)
        self._books = books = Books(cache, settings or ClusterSettings(), desk.changed.set)
        slots = Slots(desk, books)
        self._adviser = Adviser(books, slots, Pool([planner] if isinstance(planner, Planner) else planner))
        self._starts = Starts(desk, books, slots, self._adviser, image, self._sharing)
        self._handovers = Handovers(desk, books, slots, self._adviser, self._sharing)
        self._interruptions = Interruptions(desk, books, self._adviser, read_assignment)
        self._false_starts = FalseStarts()
        self.queue_statuses: dict[str, QueueStatus] = {}
        self.waits, self._gpus = WaitMeter(books, desk), GpuMeter(books, self._sharing, clock)
        quotas = QuotaMeter(books, lambda: self.queue_statuses)
        self.meters = JobMeter(cache.jobs), quotas, self.waits, self._gpus, SlotMeter(books, slots)

    def request(self, new: Request) -> None:
        """For a job that holds devices or wants some, whenever it has been looked at."""
        job = new.job
        if self.known(job) is None:
            self.withdraw(job.key)
        ticket = self.desk.tickets.setdefault(job.key, Ticket(new))
        old, ticket.request = ticket.request, new
        if new.admitted and job.status.scheduling.training_since:
            self._false_starts.trains(job)
        same_model = old is not new and (old.claims, old.packed_graph) == (new.claims, new.packed_graph)
        if not same_model or old.corrections != new.corrections:
            ticket.cancel()
            ticket.needs = needs_of(job.spec, new.claims or ())
            ticket.outlook, ticket.outlook_is_stale = ticket.outlook if same_model else None, True
            ticket.outlook_basis = ticket.surveying = None
        elif (old.attempt, old.admitted) == (new.attempt, new.admitted):
            if old.ready != new.ready:
                self.desk.changed.set()
            if new.admitted:
                self._vouch(new)
            return
        if ticket.turn.task:
            ticket.turn.task.cancel()
        self._handovers.turn_ends(ticket)
        ticket.turn = Turn()
        if ticket.survey_due < math.inf and not ticket.surveying:
            ticket.survey_due = 0
        self._vouch(new)
        self.desk.changed.set()

    def withdraw(self, key: Key) -> None:
        if ticket := self.desk.tickets.pop(key, None):
            ticket.cancel()
            self._books.ledger.vouch(key, ())
            self.desk.changed.set()

    def known(self, job: Job) -> Request | None:
        ticket = self.desk.tickets.get(job.key)
        return ticket.request if ticket and ticket.job.uid == job.uid else None

    def verdict(self, job: Job) -> Verdict | None:
        request = self.known(job)
        current = request and request.attempt == job.status.attempt + 1
        return self.desk.tickets[job.key].turn.verdict if current else None

    async def run(self) -> NoReturn:
        while True:
            began = time.monotonic()
            try:
                self.make_pass()
            except Exception:
                logger.exception("A pass of admission failed")
                metrics.RECONCILE_ERRORS.inc()
            seconds = time.monotonic() - began
            metrics.ADMISSION_SECONDS.observe(seconds)
            await asyncio.sleep(_REST_FACTOR * seconds)
            with suppress(TimeoutError):
                async with asyncio.timeout(_PERIOD_SECONDS):
                    await self.desk.changed.wait()

    def make_pass(self) -> None:
        desk, books = self.desk, self._books
        desk.changed.clear()
        books.refresh()
        self.waits.update()
        for ticket in desk.tickets.values():
            self._keep_outlook_current(ticket)
        scene = Scene(books, desk.tickets, self._sharing, desk.clock())
        orders = self._orders_for(scene)
        for ticket, obstacle in scene.blocked.items():
            desk.hold_up(ticket, obstacle)
        for gang, cause in orders.waits.items():
            ticket = scene.tickets[gang]
            ticket.turn.proposal = ticket.turn.seated_since = None
            desk.hold_up(ticket, obstacle_for(cause, gang, ticket, scene.queues[ticket], books.quotas))
        self._starts.carry_out(scene, orders.starts)
        self._interruptions.carry_out(scene, orders.changes)
        self._handovers.carry_out(scene, orders.changes)
        waiting = Counter(queue.name for ticket, queue in scene.queues.items() if not ticket.holds)
        self.queue_statuses = queue_statuses(books.queues, books.floor, scene.picture, waiting)
        self._gpus.update()

    def _orders_for(self, scene: Scene) -> Orders:
        false_starts, now = self._false_starts, scene.picture.now
        false_starts.keep_only(self._cache.jobs.get)
        for gang, ticket in scene.tickets.items():
            gang.displaces = gang.lot is not None or false_starts.may_displace(ticket.job, now)
        orders = decide(scene.picture)
        for gang in orders.starts:
            false_starts.has_its_chance(scene.tickets[gang].job, now)
        for gang in {change.beneficiary for change in orders.changes.values()}:
            if gang.lot is None:
                false_starts.displaces(scene.tickets[gang].job)
        return orders

    def _keep_outlook_current(self, ticket: Ticket) -> None:
        async def look() -> None:
            outlook = await self._adviser.outlook(ticket)
            # A job that runs has a plan, so it was the planner that failed.
            if not (ticket.request.admitted and outlook.obstacle and outlook.obstacle.final):
                ticket.outlook, ticket.outlook_is_stale, ticket.survey_due = outlook, False, math.inf

        if ticket.surveying and ticket.surveying.done():
            ticket.surveying = None
        # Nothing will change for a running job that cannot resume.
        if ticket.surveying or (ticket.request.admitted and ticket.job.spec.output is None):
            return
        basis, now = self._adviser.basis(ticket), self.desk.clock()
        if basis != ticket.outlook_basis or now >= ticket.survey_due:
            ticket.outlook_basis, ticket.survey_began, ticket.survey_due = basis, now, now + _RESURVEY_SECONDS
            ticket.surveying = self.desk.spawn(ticket, look())

    def _vouch(self, request: Request) -> None:
        """For the attempt's pods that the scheduler has not reached yet."""
        job, plan = request.job, request.job.status.plan
        names = plan.pod_names if plan and request.admitted else set()
        pods = (pod for pod in self._cache.pods.children_of(job.key) if name_of(pod) in names)
        self._books.ledger.vouch(job.key, [pod for pod in pods if not dig(pod, "spec", "nodeName")])
