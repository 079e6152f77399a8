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
from dataclasses import replace
from functools import partial
from typing import NoReturn

from autostage.api.resources.queue import QueueStatus
from autostage.operator.accounting.cluster_state import Books
from autostage.operator.admission.adviser import Adviser
from autostage.operator.admission.clearance import Clearance
from autostage.operator.admission.desk import Desk
from autostage.operator.admission.dry_runs import DryRuns
from autostage.operator.admission.false_starts import FalseStarts
from autostage.operator.admission.handovers import Handovers
from autostage.operator.admission.interruptions import Interruptions, read_assignment
from autostage.operator.admission.queue_status import queue_statuses
from autostage.operator.admission.remaining import Remaining
from autostage.operator.admission.scene import Scene
from autostage.operator.admission.slots import Slots
from autostage.operator.admission.starts import Starts
from autostage.operator.admission.ticket import Request, Ticket, Turn
from autostage.operator.admission.waiting import obstacle_for
from autostage.operator.core import metrics
from autostage.operator.core.job import Job
from autostage.operator.core.job_map import JobMap
from autostage.operator.core.objects import Key, dig, name_of
from autostage.operator.core.settings import Settings
from autostage.operator.core.verdicts import Grant, Obstacle, Verdict
from autostage.operator.kube.cache import Cache
from autostage.operator.kube.client import Client
from autostage.operator.nodes.slots import is_aggregator
from autostage.operator.planning.eligible_nodes import needs_of
from autostage.operator.planning.pool import Pool
from autostage.operator.planning.process import Planner
from autostage.operator.scheduler.policy import decide
from autostage.operator.scheduler.snapshot import Orders
from autostage.operator.submission.refusals import Refused

__all__ = ["Admission", "Request"]

logger = logging.getLogger(__name__)

_PERIOD_SECONDS = 2
"""Minimum run times end, and jobs near their end, without any event."""
_RESURVEY_SECONDS = 300
"""After a survey that failed."""
_REST_FACTOR, _BUSY_REST_FACTOR = 3, 15
"""Passes take at most a quarter of the operator's time, and far less while verdicts would only queue."""


class Admission:
    def __init__(
        self,
        client: Client,
        cache: Cache,
        planners: Sequence[Planner],
        notify: Callable[[Key], None],
        settings: Settings,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._cache, self._sharing, image = cache, settings, settings.runtime_image
        self.desk = desk = Desk(notify, clock)
        self.books = books = Books(cache, settings.cluster, desk.changed.set)
        self.slots = slots = Slots(desk, books)
        self._adviser = adviser = Adviser(books, slots, Pool(planners), partial(cache.graphs.read, client))
        self._dry_runs = DryRuns(client, books, image, clock)
        self._clearance = clearance = Clearance(desk, books, adviser, self._dry_runs, image, settings)
        self._starts = Starts(desk, books, slots, adviser, clearance, image, settings)
        self._handovers = Handovers(desk, books, slots, adviser, clearance, settings)
        self._interruptions = Interruptions(desk, books, adviser, clearance, partial(read_assignment, client))
        self._false_starts, self._remaining = FalseStarts(), JobMap[Remaining]()  # These outlast a ticket.
        self._last_pass = time.monotonic()
        self.is_backlogged: Callable[[], bool] = lambda: False
        """Whether jobs wait in line for the controller."""
        self.queue_statuses: dict[str, QueueStatus] = {}
        self.after_cycle: Callable[[], None] = lambda: None

    @property
    def standstill_seconds(self) -> float:
        """Since a pass last got to its end."""
        return time.monotonic() - self._last_pass

    def request(self, new: Request) -> None:
        """For a job that holds devices or wants some, whenever it has been looked at."""
        job = new.job
        if self.known(job) is None:
            self.withdraw(job.key)
        ticket = self.desk.tickets.setdefault(
            job.key, Ticket(new, remaining=self._remaining.setdefault(job, Remaining()))
        )
        old, ticket.request = ticket.request, new
        if new.admitted and job.status.scheduling.training_since:
            self._false_starts.trains(job)
        same_model = old is not new and (old.claims, old.graph_digest) == (new.claims, new.graph_digest)
        if not same_model or old.corrections != new.corrections:
            ticket.cancel()
            ticket.needs = needs_of(ticket.spec, new.claims or ())
            ticket.outlook, ticket.outlook_is_stale = ticket.outlook if same_model else None, True
            ticket.outlook_basis = ticket.surveying = None
        elif (old.attempt, old.admitted) == (new.attempt, new.admitted):
            if old.ready != new.ready:
                self.desk.changed.set()
            if new.admitted:
                self._vouch(new)
            return
        for task in filter(None, (ticket.turn.task, ticket.turn.clearing)):
            task.cancel()
        if not (same_model and new.admitted):  # The cluster's rules may have changed since it last started.
            ticket.sample_due = 0
        self._handovers.turn_ends(ticket)
        ticket.turn = Turn()
        if ticket.survey_due < math.inf and not ticket.surveying:
            ticket.survey_due = 0
        self._vouch(new)
        self.desk.changed.set()

    def withdraw(self, key: Key) -> None:
        if ticket := self.desk.tickets.pop(key, None):
            ticket.cancel()
            self.books.ledger.vouch(key, ())
            self.desk.changed.set()

    def refused(self, job: Job, granted: Grant, refused: Refused, tries: int) -> None:
        """A gang that had passed its dry run. If that happens again, its size is the likely cause."""
        self._dry_runs.forget()
        if tries > 1 and refused.kind == "Pod" and not (refused.is_transient or is_aggregator(refused.item)):
            obstacle = Obstacle("Refused", refused.message)
            self._clearance.ceilings.refuse(job, granted.plan.devices, obstacle, self.desk.clock())

    def trouble(self, job: Job) -> Obstacle | None:
        """An error of admission's own that keeps it from seeing to the job."""
        fault = self.desk.tickets[job.key].turn.fault if self.known(job) else None
        return fault[0] if fault and self.desk.clock() < fault[1] else None

    def takes_from_orphans(self, job: Key) -> bool:
        """Whether the pods that the job has left behind are to be evicted. It says so once."""
        evicted = job in self.desk.evicted_orphans
        self.desk.evicted_orphans.discard(job)
        return evicted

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
                self._last_pass = time.monotonic()
            except Exception:
                logger.exception("A pass of admission failed")
                metrics.RECONCILE_ERRORS.inc()
            seconds = time.monotonic() - began
            metrics.ADMISSION_SECONDS.observe(seconds)
            await asyncio.sleep(_REST_FACTOR * seconds)
            latest = began + min(_BUSY_REST_FACTOR * seconds, _PERIOD_SECONDS)
            while self.is_backlogged() and time.monotonic() < latest:
                await asyncio.sleep(seconds)
            with suppress(TimeoutError):
                async with asyncio.timeout(_PERIOD_SECONDS):
                    await self.desk.changed.wait()

    def make_pass(self) -> None:
        desk, books = self.desk, self.books
        desk.changed.clear()
        books.refresh()
        for ticket in desk.tickets.values():
            try:
                self._keep_outlook_current(ticket)
            except Exception as error:
                desk.blame(ticket, error)
        for by_job in (self._clearance.ceilings, self._false_starts, self._remaining):
            by_job.keep_only(self._cache.jobs.get)
        scene = Scene(books, desk, self._clearance.ceilings, self._sharing)
        orders = self._orders_for(scene)
        for ticket, obstacle in scene.blocked.items():
            desk.hold_up(ticket, obstacle)
        for gang, cause in orders.waits.items():
            ticket = scene.tickets[gang]
            ticket.turn.proposal = ticket.turn.seated_since = None
            closed = scene.closed.get(ticket, 0)
            desk.hold_up(
                ticket, obstacle_for(cause, gang, ticket, scene.queues[ticket], books.quotas, closed)
            )
        self._starts.carry_out(scene, orders.starts)
        self._interruptions.carry_out(scene, orders.changes)
        self._handovers.carry_out(scene, orders.changes)
        waiting = Counter(queue.name for ticket, queue in scene.queues.items() if not ticket.holds)
        self.queue_statuses = queue_statuses(books.queues, books.floor, scene.picture, waiting)
        self.after_cycle()

    def _orders_for(self, scene: Scene) -> Orders:
        false_starts, now = self._false_starts, scene.picture.now
        for gang, ticket in scene.tickets.items():
            gang.displaces &= gang.lot is not None or false_starts.may_displace(ticket.job, now)
        try:
            orders = decide(scene.picture)
        except Exception:
            self._find_culprits(scene)
            raise
        for gang in orders.starts:
            false_starts.has_its_chance(scene.tickets[gang].job, now)
        for gang in {change.beneficiary for change in orders.changes.values()}:
            if gang.lot is None:
                false_starts.displaces(scene.tickets[gang].job)
        return orders

    def _find_culprits(self, scene: Scene) -> None:
        """The next pass leaves out the jobs on which the policy fails by themselves."""
        for gang, ticket in scene.tickets.items():
            try:
                decide(replace(scene.picture, gangs=[gang]))
            except Exception as error:
                self.desk.blame(ticket, error)

    def _keep_outlook_current(self, ticket: Ticket) -> None:
        async def look(samples: bool) -> None:
            if samples:
                await self._clearance.sample(ticket)
            ticket.outlook_basis, needs = self._adviser.basis(ticket), ticket.needs
            outlook = await self._adviser.outlook(ticket)
            # A job that runs has a plan, so it was the planner that failed.
            if not (ticket.request.admitted and outlook.obstacle and outlook.obstacle.final):
                ticket.outlook, ticket.outlook_is_stale, ticket.survey_due = outlook, False, math.inf
                ticket.outlook_needs = needs

        if ticket.surveying and ticket.surveying.done():
            ticket.surveying = None
        # Nothing will change for a running job that cannot resume.
        if ticket.surveying or (ticket.request.admitted and ticket.job.spec.output is None):
            return
        basis, now = self._adviser.basis(ticket), self.desk.clock()
        samples = now >= ticket.sample_due and bool(ticket.request.graph_digest)
        if samples or basis != ticket.outlook_basis or now >= ticket.survey_due:
            ticket.outlook_basis, ticket.survey_began, ticket.survey_due = basis, now, now + _RESURVEY_SECONDS
            ticket.sample_due = ticket.survey_due if samples else ticket.sample_due
            ticket.surveying = self.desk.spawn(ticket, look(samples))

    def _vouch(self, request: Request) -> None:
        """For the attempt's pods that the scheduler has not reached yet."""
        job, plan = request.job, request.job.status.plan
        names = plan.pod_names if plan and request.admitted else set()
        pods = (pod for pod in self._cache.pods.children_of(job.key) if name_of(pod) in names)
        self.books.ledger.vouch(job.key, [pod for pod in pods if not dig(pod, "spec", "nodeName")])
