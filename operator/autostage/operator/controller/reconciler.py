"""For each job that may have changed: observe, decide, carry out."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NoReturn

from autostage.api.documents.reports import GRAPH_KEY
from autostage.api.hardware.node_faults import Fault
from autostage.operator.admission.loop import Admission, Request
from autostage.operator.controller.deferred_status import DeferredStatuses
from autostage.operator.controller.errors import CleanupFailed, JobErrors, log_error
from autostage.operator.controller.node_writer import note_fault
from autostage.operator.controller.observer import Observer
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
from autostage.operator.core.per_job import PerJob
from autostage.operator.core.settings import Settings
from autostage.operator.core.verdicts import Grant, Obstacle
from autostage.operator.kube.cache import Cache
from autostage.operator.kube.client import FAILURES, ApiError, Client
from autostage.operator.lifecycle.decision import Decision, Deletion
from autostage.operator.lifecycle.errors import decide_after_error
from autostage.operator.lifecycle.observation import Observation
from autostage.operator.lifecycle.reconcile import reconcile
from autostage.operator.monitoring.meters import Meters
from autostage.operator.monitoring.transitions import count_transitions
from autostage.operator.submission.refusals import Refused


class Controller:
    """Reconciles the jobs that the work queue hands out, and enqueues a job when its pods or nodes change."""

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
        self._errors = JobErrors()
        self._trace_slots = TraceSlots(settings.max_traces_per_namespace, queue.add)
        self._observer = Observer(client, cache, admission, self._trace_slots, self._errors, settings, clock)
        self._deferred = DeferredStatuses(cache.quotas, lambda: admission.is_backlogged())
        self._parsed = PerJob[Job]()
        """Each unfinished job as it was last reconciled, so that an unchanged spec is not parsed again."""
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
            await asyncio.sleep(0)  # A reconcile that writes nothing never yields to other tasks.

    async def look_at(self, key: Key) -> datetime | None:
        """Reads the job's state, decides, and applies the decision. Returns when to requeue the job."""
        raw = self._cache.jobs.get(key)
        if raw is None or is_deleted(raw):
            await self._finalize(key)
            return None
        stored = Job(raw, self._settings.job_defaults)
        if earlier := self._parsed.get(stored):
            stored.adopt_spec(earlier)
        deferred = self._deferred.get(stored)
        seen = await self._observer.observe(stored.with_status(deferred) if deferred else stored)
        decision = reconcile(seen)
        try:
            cleanup_error = await self._apply_or_defer(stored, seen, decision)
        except Refused as refused:
            self._record_refusal(seen, refused)
            return seen.now
        self._update_admission(seen, decision)
        count_transitions(seen, decision, self.meters.waits)
        await self._record_node_fault(stored, decision)
        self._errors.record_cleanup(stored, cleanup_error)
        if cleanup_error:
            raise CleanupFailed from cleanup_error
        # The status just written still warns of the denial, and one more reconcile removes that.
        return seen.now if seen.cleanup_denial is not None else decision.recheck_time

    async def report(self, key: Key, error: Exception) -> None:
        """Logs why a reconcile raised, and shows that in the job's status where it helps the user."""
        if (obstacle := log_error(key, error)) and (raw := self._cache.jobs.get(key)):
            with suppress(*FAILURES, OutdatedDefinition):
                await self._write_error(Job(raw), obstacle)

    async def _apply_or_defer(self, stored: Job, seen: Observation, decision: Decision) -> ApiError | None:
        """Returns the first error in cleaning up. Raises `Refused` if an object cannot be created."""
        if self._deferred.defer(stored, seen, decision):
            if decision.wants_devices:  # Its trace pod stays, and so counts against the namespace's limit.
                self._trace_slots.take(stored.key, anyway=True)
            return None
        if not (decision.tracing or decision.wants_trace_slot):
            self._trace_slots.leave(stored.key)
        cleanup_error = await self._writer.carry_out(stored, decision)
        self._deferred.forget(stored.key)
        if decision.create:
            self._errors.clear_refusal(stored)
        return cleanup_error

    def _record_refusal(self, seen: Observation, refused: Refused) -> None:
        """The next reconcile shows it. A transient error is raised instead, to be retried with back-off."""
        if (obstacle := self._errors.record_refusal(seen.job, refused, seen.now)) is None:
            raise refused.error from None
        if isinstance(seen.verdict, Grant):
            self._admission.refused(seen.job, seen.verdict, refused, obstacle.tries)

    def _update_admission(self, seen: Observation, decision: Decision) -> None:
        """Tells admission whether the job holds or wants devices."""
        key, status = seen.job.key, decision.status
        if status.finished:
            self._parsed.forget(key)
            self._admission.withdraw(key)
            return
        self._parsed.set(seen.job, job := seen.job.with_status(status))
        if not (decision.wants_devices or decision.keeps_place or status.holds("Admitted")):
            self._admission.withdraw(key)
            return
        # While it is traced again, it keeps its place in the queue with its previous graph.
        known = self._admission.known(job)
        previous = known.graph_digest if known and status.scheduling.place_kept_until else ""
        graph = seen.report(GRAPH_KEY) or previous
        self._admission.request(Request(job, status.attempt + 1, graph, seen.claims, decision.wants_devices))

    async def _record_node_fault(self, job: Job, decision: Decision) -> None:
        if decision.node_fault:
            node, reason = decision.node_fault
            fault = Fault(
                tenant=decision.status.queue or job.namespace,
                namespace=job.namespace,
                job=job.uid,
                reason=reason,
                time=decision.timestamp,
            )
            await note_fault(self._client, self._cache, node, fault, self._settings.bad_node_seconds)

    async def _write_error(self, stored: Job, error: Obstacle) -> None:
        try:
            status = self._deferred.get(stored) or stored.status
        except ValueError:  # The stored status cannot be parsed, so only its message is replaced.
            if (raw := stored.raw.get("status") or {}).get("message") != error.message:
                await self._writer.put_status(stored.raw, raw | {"message": error.message})
            return
        if status.finished:
            return
        if not status.holds("Admitted"):
            self._admission.withdraw(stored.key)
            self._trace_slots.leave(stored.key)
        now = datetime.fromtimestamp(self._clock(), UTC)
        await self._writer.carry_out(stored, decide_after_error(status, error, now))
        self._deferred.forget(stored.key)

    async def _finalize(self, key: Key) -> None:
        """Forgets a job that has gone, and removes the finalizer from its pods.

        Pods that it has left as orphans run on until admission needs their devices.
        """
        self._admission.withdraw(key)
        self._trace_slots.leave(key)
        for by_job in (self._errors, self._deferred, self._parsed):
            by_job.forget(key)
        pods, watched = self._cache.pods.children_of(key), self._cache.watches(key[0])
        tracked = [pod for pod in pods if is_tracked(pod) and (watched or is_deleted(pod))]
        evicted = pods if self._admission.takes_from_orphans(key) else []
        if failed := await self._writer.clean_up(
            tracked, [Deletion(pod) for pod in evicted if not is_deleted(pod)]
        ):
            raise CleanupFailed from failed
