"""Holds the tickets, runs their slow work off the loop, and tells the controller of verdicts."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from autostage.operator.admission.ticket import Ticket
from autostage.operator.core import metrics
from autostage.operator.core.objects import Key
from autostage.operator.core.verdicts import Obstacle, Verdict
from autostage.operator.kube.client import FAILURES
from autostage.operator.kube.graphs import GraphGone

logger = logging.getLogger(__name__)

_RETRY_SECONDS, _FAULT_SECONDS = 5, 60
_DOUBT_SECONDS = 2
"""Another cause for a wait must last this long to be shown, or each release would rewrite many jobs."""


class Desk:
    def __init__(self, notify: Callable[[Key], None], clock: Callable[[], float]) -> None:
        self.tickets: dict[Key, Ticket] = {}
        self.changed = asyncio.Event()
        self.tasks: set[asyncio.Task[None]] = set()
        self.evicted_orphans: set[Key] = set()
        """By the job that has left them."""
        self.clock, self._notify = clock, notify

    def decide(self, ticket: Ticket, verdict: Verdict) -> None:
        ticket.turn.doubt = None
        if verdict != ticket.turn.verdict:
            ticket.turn.verdict = verdict
            self._notify(ticket.job.key)

    def evict_orphans(self, job: Key) -> None:
        self.evicted_orphans.add(job)
        self._notify(job)

    def hold_up(self, ticket: Ticket, obstacle: Obstacle) -> None:
        turn, now = ticket.turn, self.clock()
        if ticket.request.admitted or not ticket.request.ready:
            return
        if turn.doubt is None or turn.doubt[0] != obstacle:
            turn.doubt = obstacle, now
        if obstacle.final or turn.verdict in (None, obstacle) or now >= turn.doubt[1] + _DOUBT_SECONDS:
            self.decide(ticket, obstacle)

    def spawn(self, ticket: Ticket, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A pass follows it."""

        def ended(task: asyncio.Task[None]) -> None:
            self.tasks.discard(task)
            self.changed.set()
            if not task.cancelled() and (error := task.exception()):
                self.blame(ticket, error)

        task = asyncio.create_task(work)
        task.add_done_callback(ended)
        self.tasks.add(task)
        return task

    def blame(self, ticket: Ticket, error: BaseException) -> None:
        """One job's oddity must not stop the others from being admitted."""
        if isinstance(error, (GraphGone, *FAILURES)):
            logger.warning("%s/%s: admission will try again after %r", *ticket.job.key, error)
            ticket.survey_due = min(ticket.survey_due, self.clock() + _RETRY_SECONDS)
            obstacle, seconds = (
                Obstacle("Refused", f"its graph could not be read: {error!r:.300}"),
                _RETRY_SECONDS,
            )
        else:
            logger.error("%s/%s: admission failed", *ticket.job.key, exc_info=error)
            obstacle, seconds = (
                Obstacle("InternalError", f"admission failed with {error!r:.300}"),
                _FAULT_SECONDS,
            )
        metrics.RECONCILE_ERRORS.inc()
        is_news = ticket.turn.fault is None or ticket.turn.fault[0] != obstacle
        ticket.turn.fault = obstacle, self.clock() + seconds
        if is_news:
            self.changed.set()
            self._notify(ticket.job.key)
