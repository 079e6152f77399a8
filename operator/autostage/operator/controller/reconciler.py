"""The reconcile loop: for each job that may have changed, read its state, decide, and apply the decision."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NoReturn

from autostage.api.documents.reports import GRAPH_KEY
from autostage.api.hardware.node_faults import Fault
from autostage.operator.admission.loop import Admission, WorkloadRequest
from autostage.operator.controller.deferred_status import DeferredStatuses
from autostage.operator.controller.errors import CleanupFailed, JobErrors, log_error
from autostage.operator.controller.node_writer import record_node_fault
from autostage.operator.controller.state_reader import StateReader
from autostage.operator.controller.trace_slots import TraceSlots
from autostage.operator.controller.work_queue import WorkQueue
from autostage.operator.controller.writer import DecisionWriter, OutdatedDefinition
from autostage.operator.core import metrics
from autostage.operator.core.job import Job
from autostage.operator.core.job_map import JobMap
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
from autostage.operator.core.verdicts import Grant, Obstacle
from autostage.operator.kube.cache import Cache
from autostage.operator.kube.client import FAILURES, ApiError, Client
from autostage.operator.lifecycle.decide import decide
from autostage.operator.lifecycle.decision import Decision, Deletion
from autostage.operator.lifecycle.errors import decide_after_error
from autostage.operator.lifecycle.observed_state import ObservedState
from autostage.operator.monitoring.collectors import Collectors
from autostage.operator.monitoring.transitions import count_transitions
from autostage.operator.submission.refusals import Refused


class Reconciler:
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
        self.collectors = Collectors(admission, clock)
        self._writer = DecisionWriter(client, cache)
        self._errors = JobErrors()
        self._trace_slots = TraceSlots(settings.max_traces_per_namespace, queue.add)
        self._reader = StateReader(client, cache, admission, self._trace_slots, self._errors, settings, clock)
        self._deferred = DeferredStatuses(cache.quotas, lambda: admission.is_backlogged())
        self._parsed = JobMap[Job]()
        """Each unfinished job as it was last reconciled, so that an unchanged spec is not parsed again."""
        self._not_yet_reconciled: set[Key] = set()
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

    async def reconcile_all(self) -> None:
        """Returns once every job in the cache has been reconciled."""
        self._not_yet_reconciled = set(map(key_of, self._cache.jobs.all()))
        for key in self._not_yet_reconciled:
            self._queue.add(key)
        while self._not_yet_reconciled:
            await asyncio.sleep(0.02)

    async def run_worker(self) -> NoReturn:
        """Reconciles one job after another. Several workers run at once, never on the same job."""
        while True:
            key = await self._queue.get()
            try:
                with metrics.RECONCILE_SECONDS.time():
                    requeue_at = await self.reconcile(key)
            except Exception as error:
                await self.handle_error(key, error)
                self._queue.retry(key)
            else:
                self._queue.done(key, requeue_at.timestamp() - self._clock() if requeue_at else None)
            self._not_yet_reconciled.discard(key)
            await asyncio.sleep(0)  # A reconcile that writes nothing never yields to other tasks.

    async def reconcile(self, key: Key) -> datetime | None:
        """Reads the job's state, decides, and applies the decision. Returns when to requeue the job."""
        raw = self._cache.jobs.get(key)
        if raw is None or is_deleted(raw):
            await self._finalize(key)
            return None
        stored = Job(raw, self._settings.job_defaults)
        if earlier := self._parsed.get(stored):
            stored.reuse_parsed_spec(earlier)
        deferred = self._deferred.get(stored)
        observed = await self._reader.read(stored.with_status(deferred) if deferred else stored)
        decision = decide(observed)
        try:
            cleanup_error = await self._apply_or_defer(stored, observed, decision)
        except Refused as refused:
            self._record_refusal(observed, refused)
            return observed.now
        self._update_admission(observed, decision)
        count_transitions(observed, decision, self.collectors.waits)
        await self._record_node_fault(stored, decision)
        self._errors.record_cleanup(stored, cleanup_error)
        if cleanup_error:
            raise CleanupFailed from cleanup_error
        # The status just written still warns of the denial, and one more reconcile removes that.
        return observed.now if observed.cleanup_denial is not None else decision.recheck_time

    async def handle_error(self, key: Key, error: Exception) -> None:
        """Logs why a reconcile raised, and shows that in the job's status where it helps the user."""
        if (obstacle := log_error(key, error)) and (raw := self._cache.jobs.get(key)):
            with suppress(*FAILURES, OutdatedDefinition):
                await self._write_error(Job(raw), obstacle)

    async def _apply_or_defer(
        self, stored: Job, observed: ObservedState, decision: Decision
    ) -> ApiError | None:
        """Returns the first error in cleaning up. Raises `Refused` if an object cannot be created."""
        if self._deferred.defer(stored, observed, decision):
            if decision.wants_devices:  # Its trace pod stays, and so counts against the namespace's limit.
                self._trace_slots.acquire(stored.key, force=True)
            return None
        if not (decision.tracing or decision.wants_trace_slot):
            self._trace_slots.release(stored.key)
        cleanup_error = await self._writer.apply(stored, decision)
        self._deferred.forget(stored.key)
        if decision.create:
            self._errors.clear_refusal(stored)
        return cleanup_error

    def _record_refusal(self, observed: ObservedState, refused: Refused) -> None:
        """The next reconcile shows it. A transient error is raised instead, to be retried with back-off."""
        if (obstacle := self._errors.record_refusal(observed.job, refused, observed.now)) is None:
            raise refused.error from None
        if isinstance(observed.verdict, Grant):
            self._admission.refused(observed.job, observed.verdict, refused, obstacle.tries)

    def _update_admission(self, observed: ObservedState, decision: Decision) -> None:
        """Tells admission whether the job holds or wants devices."""
        key, status = observed.job.key, decision.status
        if status.finished:
            self._parsed.forget(key)
            self._admission.withdraw(key)
            return
        self._parsed.set(observed.job, job := observed.job.with_status(status))
        if not (decision.wants_devices or decision.keeps_place or status.holds("Admitted")):
            self._admission.withdraw(key)
            return
        # While it is traced again, it keeps its place in the queue with its previous graph.
        known = self._admission.last_request(job)
        previous = known.graph_digest if known and status.scheduling.place_kept_until else ""
        graph = observed.report(GRAPH_KEY) or previous
        self._admission.request(
            WorkloadRequest(job, status.attempt + 1, graph, observed.claims, decision.wants_devices)
        )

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
            await record_node_fault(self._client, self._cache, node, fault, self._settings.bad_node_seconds)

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
            self._trace_slots.release(stored.key)
        now = datetime.fromtimestamp(self._clock(), UTC)
        await self._writer.apply(stored, decide_after_error(status, error, now))
        self._deferred.forget(stored.key)

    async def _finalize(self, key: Key) -> None:
        """Forgets a job that has gone, and removes the finalizer from its pods.

        Pods that it has left as orphans run on until admission needs their devices.
        """
        self._admission.withdraw(key)
        self._trace_slots.release(key)
        for by_job in (self._errors, self._deferred, self._parsed):
            by_job.forget(key)
        pods, watched = self._cache.pods.children_of(key), self._cache.watches(key[0])
        tracked = [pod for pod in pods if is_tracked(pod) and (watched or is_deleted(pod))]
        evicted = pods if self._admission.pop_orphan_eviction(key) else []
        if failed := await self._writer.clean_up(
            tracked, [Deletion(pod) for pod in evicted if not is_deleted(pod)]
        ):
            raise CleanupFailed from failed
