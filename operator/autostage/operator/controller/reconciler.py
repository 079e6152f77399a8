"""For each job that may have changed: observe, decide, carry out."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NoReturn

from autostage.api.documents.reports import GRAPH_KEY
from autostage.api.hardware.node_faults import Fault
from autostage.api.resources.status import Applied
from autostage.operator.admission.loop import Admission, Request
from autostage.operator.controller.node_writer import note_fault
from autostage.operator.controller.observer import Observer
from autostage.operator.controller.postponement import Postponements
from autostage.operator.controller.trace_slots import TraceSlots
from autostage.operator.controller.work_queue import WorkQueue
from autostage.operator.controller.writer import OutdatedDefinition, Writer
from autostage.operator.core import metrics
from autostage.operator.core.job import Job
from autostage.operator.core.objects import (
    Key,
    Object,
    condition_of,
    is_deleted,
    is_tracked,
    key_of,
    name_of,
    owner_key,
)
from autostage.operator.core.settings import Settings
from autostage.operator.core.verdicts import Grant, Interruption, Obstacle
from autostage.operator.kube.cache import Cache
from autostage.operator.kube.client import FAILURES, ApiError, Client
from autostage.operator.lifecycle.decision import Decision, Deletion
from autostage.operator.lifecycle.observation import Observation
from autostage.operator.lifecycle.reconcile import reconcile
from autostage.operator.monitoring.meters import Meters
from autostage.operator.monitoring.waits import WaitMeter
from autostage.operator.submission.refusals import Refused
from autostage.operator.submission.refused_jobs import RefusedJobs

logger = logging.getLogger(__name__)

_DENIALS = (400, 403, 422)
_UNDONE = "the cluster refuses to let the operator clean up after the job"


class Unfinished(Exception):
    """The job's status is written, and some of its objects could not be deleted or let go."""


class Controller:
    def __init__(
        self,
        client: Client,
        cache: Cache,
        queue: WorkQueue,
        admission: Admission,
        settings: Settings,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._client = client
        self._cache = cache
        self._queue = queue
        self._admission = admission
        self._settings = settings
        self._clock = clock
        self.meters = Meters(admission, clock)
        self._writer = Writer(client, cache)
        self._refused = RefusedJobs()
        self._trace_slots = TraceSlots(settings.max_traces_per_namespace, queue.add)
        self._observer = Observer(client, cache, admission, self._trace_slots, settings, clock)
        self._postponed = Postponements(cache.quotas, lambda: admission.is_backlogged())
        self._latest: dict[Key, Job] = {}
        self._undone: dict[Key, str] = {}
        self._unseen: set[Key] = set()
        cache.jobs.listeners.append(lambda old, new: queue.add(key_of(new or old or {})))
        cache.pods.listeners.append(self._child_changed)
        cache.config_maps.listeners.append(self._child_changed)
        cache.nodes.listeners.append(self._node_changed)

    def _child_changed(self, old: Object | None, new: Object | None) -> None:
        for item in (old, new):
            if item and (owner := owner_key(item)):
                self._queue.add(owner)

    def _node_changed(self, old: Object | None, new: Object | None) -> None:
        before, after = (condition_of(node or {}, "Ready").get("status") for node in (old, new))
        if old and before != after:
            for pod in self._cache.pods.all():
                if pod["spec"].get("nodeName") == name_of(old):
                    self._child_changed(None, pod)

    async def see_all(self) -> None:
        """Returns when every job has been looked at. Until then admission would not know who is ahead."""
        self._unseen = set(map(key_of, self._cache.jobs.all()))
        for key in self._unseen:
            self._queue.add(key)
        while self._unseen:
            await asyncio.sleep(0.02)

    async def work(self) -> NoReturn:
        while True:
            key = await self._queue.take()
            try:
                with metrics.RECONCILE_SECONDS.time():
                    again = await self.look_at(key)
            except Exception as error:
                await self.report(key, error)
                self._queue.retry(key)
            else:
                self._queue.done(key, again.timestamp() - self._clock() if again else None)
            self._unseen.discard(key)
            await asyncio.sleep(0)  # A look that writes nothing never yields.

    async def look_at(self, key: Key) -> datetime | None:
        """Returns when to look again, if nothing changes before."""
        raw = self._cache.jobs.get(key)
        if raw is None or is_deleted(raw):
            await self._let_go(key)
            return None
        known = self._admission.known(stored := Job(raw, self._settings.job_defaults))
        if earlier := self._latest.get(key):
            stored.adopt_spec(earlier)
        job = self._postponed.current(stored)
        seen, claims = await self._observer.observe(job, self._refused.obstacle(job))
        decision = reconcile(seen)
        _warn(decision, self._undone.get(key))
        put_off = self._postponed.put_off(stored, seen, claims, decision)
        if put_off and decision.wants_devices:  # Its trace pod stays.
            self._trace_slots.take(key, anyway=True)
        elif not (decision.tracing or decision.wants_trace_slot):
            self._trace_slots.leave(key)
        try:
            failed = None if put_off else await self._writer.carry_out(stored, decision)
        except Refused as refused:
            if (obstacle := self._refused.note(job, refused, seen.now)) is None:
                raise refused.error from None
            if isinstance(seen.verdict, Grant):
                self._admission.refused(job, seen.verdict, refused, obstacle.tries)
            return seen.now
        if not put_off:
            self._postponed.forget(key)
        if decision.create:
            self._refused.forget(key)
        status = decision.status
        if not status.finished:
            self._latest[key] = job.with_status(status)
        else:
            self._latest.pop(key, None)
        if decision.wants_devices or decision.keeps_place or status.holds("Admitted"):
            # While it is traced again, the graph that it had keeps its place.
            former = known.graph_digest if known and status.scheduling.place_kept_until else ""
            graph, latest = seen.report(GRAPH_KEY) or former, self._latest[key]
            self._admission.request(
                Request(latest, status.attempt + 1, graph, claims, decision.wants_devices)
            )
        else:
            self._admission.withdraw(key)
        _count(job, decision, seen, self.meters.waits)
        if decision.node_fault:
            node, reason = decision.node_fault
            metrics.NODE_FAULTS.inc()
            fault = Fault(
                tenant=status.queue or job.namespace,
                namespace=job.namespace,
                job=job.uid,
                reason=reason,
                time=decision.timestamp,
            )
            await note_fault(self._client, self._cache, node, fault, self._settings.bad_node_seconds)
        warned = self._undone.pop(key, None)
        if failed:
            if failed.code in _DENIALS:
                self._undone[key] = f"{_UNDONE}: {failed.message:.600}"
            raise Unfinished from failed
        return seen.now if warned else decision.recheck_time

    async def report(self, key: Key, error: Exception) -> None:
        """Shows on the job why a look at it failed, unless the API server cannot be told anyway."""
        if isinstance(error, Unfinished):
            logger.warning("%s/%s: cleaning up will be repeated after %r", *key, error.__cause__)
            return
        code = error.code if isinstance(error, ApiError) else None
        if code in (404, 409):  # It was only outdated.
            return
        metrics.RECONCILE_ERRORS.inc()
        if isinstance(error, FAILURES):
            logger.warning("%s/%s: reconciling failed, and will be repeated: %r", *key, error)
            if code not in _DENIALS:
                return
            obstacle = Obstacle("Refused", f"the cluster refused a request of the operator: {error}")
        else:
            logger.error("%s/%s: reconciling failed", *key, exc_info=error)
            message = f"the operator failed on this job with {error!r:.300}; its log has the traceback"
            obstacle = Obstacle("InternalError", message)
        if raw := self._cache.jobs.get(key):
            with suppress(*FAILURES):
                await self._show(Job(raw), obstacle)

    async def _show(self, job: Job, obstacle: Obstacle) -> None:
        stored = job.raw.get("status") or {}
        try:
            decision = Decision(datetime.fromtimestamp(self._clock(), UTC), job.status.model_copy(deep=True))
        except ValueError:  # The status itself is the trouble.
            if stored.get("message") != obstacle.message:
                await self._writer.put_status(job.raw, stored | {"message": obstacle.message})
            return
        if job.status.finished:
            return
        if job.status.holds("Admitted"):  # Its pods train on.
            decision.enter(job.status.phase or "Running", obstacle.message)
        else:
            self._admission.withdraw(job.key)
            self._trace_slots.leave(job.key)
            if job.status.phase is None:
                decision.status.applied = Applied()  # Or it would pass for an earlier release's job.
            decision.block(obstacle)
        with suppress(OutdatedDefinition):
            await self._writer.carry_out(job, decision)

    async def _let_go(self, key: Key) -> None:
        """Of a job that has gone. Pods that it has left as orphans run on until their devices are needed."""
        self._admission.withdraw(key)
        self._trace_slots.leave(key)
        self._refused.forget(key)
        self._postponed.forget(key)
        self._undone.pop(key, None)
        self._latest.pop(key, None)
        pods, watched = self._cache.pods.children_of(key), self._cache.watches(key[0])
        tracked = [pod for pod in pods if is_tracked(pod) and (watched or is_deleted(pod))]
        evicted = pods if self._admission.takes_from_orphans(key) else []
        if failed := await self._writer.clean_up(
            tracked, [Deletion(pod) for pod in evicted if not is_deleted(pod)]
        ):
            raise Unfinished from failed


def _warn(decision: Decision, undone: str | None) -> None:
    """In the decision's own status, which a second write would only take turns with."""
    others = [text for text in decision.status.warnings or [] if not text.startswith(_UNDONE)]
    decision.status.warnings = [*others, *filter(None, [undone])] or None


def _count(job: Job, decision: Decision, seen: Observation, waits: WaitMeter) -> None:
    before, after = job.status, decision.status
    if after.holds("Admitted") and not before.holds("Admitted"):
        waits.admitted(job, after.queue)
    if after.scheduling.preemptions > before.scheduling.preemptions:
        waits.preempted(after.queue)
    if after.restarts > before.restarts:
        metrics.RESTARTS.labels("failure" if after.failures > before.failures else "disruption").inc()
    elif isinstance(seen.verdict, Interruption) and after.phase == "Restarting":
        metrics.INTERRUPTIONS.labels(seen.verdict.cause).inc()
