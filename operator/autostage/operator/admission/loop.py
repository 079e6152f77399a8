"""The scheduling loop: the one place that gives devices to jobs and takes them back.

Each cycle builds a snapshot, runs the scheduler on it and applies the result, without awaiting anything.
Slow work, such as planning and dry runs, runs in tasks and leaves its result in the workload for a later
cycle. `workloads/states.py` has the states that a workload goes through.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

from autostage.api.resources.queue import QueueStatus
from autostage.operator.accounting.cluster_state import ClusterState
from autostage.operator.admission.actions.admit import Admitter
from autostage.operator.admission.actions.interrupt import Interrupter
from autostage.operator.admission.actions.reassign_slots import SlotReassigner
from autostage.operator.admission.checks.dry_runs import DryRuns
from autostage.operator.admission.checks.preflight import Preflight
from autostage.operator.admission.curve_updater import CurveUpdater
from autostage.operator.admission.queue_status import queue_statuses
from autostage.operator.admission.slot_usage import SlotUsage
from autostage.operator.admission.snapshot_builder import Cycle, SnapshotBuilder
from autostage.operator.admission.wait_reasons import explain_wait
from autostage.operator.admission.workload_planner import WorkloadPlanner
from autostage.operator.admission.workloads.preemption_backoff import PreemptionBackoff
from autostage.operator.admission.workloads.remaining_work import RemainingWork
from autostage.operator.admission.workloads.size_limits import SizeLimits
from autostage.operator.admission.workloads.states import Pending
from autostage.operator.admission.workloads.store import WorkloadStore
from autostage.operator.admission.workloads.workload import Workload, WorkloadRequest
from autostage.operator.core import metrics
from autostage.operator.core.job import Job
from autostage.operator.core.job_map import JobMap
from autostage.operator.core.objects import Key, dig, name_of
from autostage.operator.core.settings import Settings
from autostage.operator.core.verdicts import Grant, Obstacle, Verdict
from autostage.operator.kube.cache import Cache
from autostage.operator.kube.client import Client
from autostage.operator.nodes.slots import is_aggregator
from autostage.operator.planning.pool import PlannerPool
from autostage.operator.planning.process import PlannerProcess
from autostage.operator.scheduler.policy import schedule
from autostage.operator.scheduler.snapshot import ScheduleResult
from autostage.operator.submission.refusals import Refused

__all__ = ["Admission", "WorkloadRequest"]

logger = logging.getLogger(__name__)

_PERIOD_SECONDS = 2
"""The longest pause between cycles. No event tells that a minimum run time is over or a job nearly done."""
_REST_FACTOR, _BUSY_REST_FACTOR = 3, 15
"""Cycles take at most a quarter of the operator's time, and far less while the controller has a backlog."""


class Admission:
    """Runs the scheduling cycles. The controller tells it of jobs with `request`, and reads `verdict`."""

    def __init__(
        self,
        client: Client,
        cache: Cache,
        planners: Sequence[PlannerProcess],
        notify: Callable[[Key], None],
        settings: Settings,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._cache, self._settings, image = cache, settings, settings.runtime_image
        self.store = store = WorkloadStore(notify, clock)
        self.cluster = cluster = ClusterState(cache, settings.cluster, store.changed.set)
        self.slots = slots = SlotUsage(store, cluster)
        # These are kept by job, since they must outlast a workload that is withdrawn and comes back.
        self._size_limits = SizeLimits()
        self._backoff = PreemptionBackoff()
        self._remaining = JobMap[RemainingWork]()

        planner = WorkloadPlanner(cluster, slots, PlannerPool(planners), partial(cache.graphs.read, client))
        self._dry_runs = DryRuns(client, cluster, image, clock)
        preflight = Preflight(store, cluster, planner, self._dry_runs, self._size_limits, image, settings)
        self._curves = CurveUpdater(store, planner, preflight)
        self._admitter = Admitter(store, cluster, slots, planner, preflight)
        self._interrupter = Interrupter(store, cluster, planner, preflight, client)
        self._reassigner = SlotReassigner(store, cluster, slots, planner, preflight, settings)

        self._last_cycle = time.monotonic()
        self.is_backlogged: Callable[[], bool] = lambda: False
        """Whether jobs wait in the controller's work queue."""
        self.queue_statuses: dict[str, QueueStatus] = {}
        self.after_cycle: Callable[[], None] = lambda: None

    async def run(self) -> NoReturn:
        while True:
            began = time.monotonic()
            try:
                self.run_cycle()
                self._last_cycle = time.monotonic()
            except Exception:
                logger.exception("A scheduling cycle failed")
                metrics.RECONCILE_ERRORS.inc()
            seconds = time.monotonic() - began
            metrics.ADMISSION_SECONDS.observe(seconds)
            await asyncio.sleep(_REST_FACTOR * seconds)
            latest = began + min(_BUSY_REST_FACTOR * seconds, _PERIOD_SECONDS)
            while self.is_backlogged() and time.monotonic() < latest:
                await asyncio.sleep(seconds)
            with suppress(TimeoutError):
                async with asyncio.timeout(_PERIOD_SECONDS):
                    await self.store.changed.wait()

    def run_cycle(self) -> None:
        store, cluster = self.store, self.cluster
        store.changed.clear()

        # 1. Bring the inputs up to date.
        cluster.refresh()
        for by_job in (self._size_limits, self._backoff, self._remaining):
            by_job.keep_only(self._cache.jobs.get)
        for workload in store.workloads.values():
            try:
                self._curves.update(workload)
            except Exception as error:
                store.record_error(workload, error)

        # 2. Take a snapshot, and schedule on it.
        cycle = SnapshotBuilder(cluster, store, self._size_limits, self._backoff, self._settings).build()
        try:
            result = schedule(cycle.snapshot)
        except Exception:
            self._isolate_failure(cycle)
            raise

        # 3. Apply the result.
        self._record_preemptions(cycle, result)
        self._record_waits(cycle, result)
        self._admitter.apply(cycle, result.nominations)
        self._interrupter.apply(cycle, result.reallocations)
        self._reassigner.apply(cycle, result.reallocations)

        # 4. Publish the queues' statuses and the metrics.
        waiting = Counter(queue.name for one, queue in cycle.queues.items() if not one.holds_devices)
        self.queue_statuses = queue_statuses(cluster.queues, cluster.node_table, cycle.snapshot, waiting)
        self.after_cycle()

    @property
    def standstill_seconds(self) -> float:
        """The time since a cycle last completed."""
        return time.monotonic() - self._last_cycle

    def request(self, new: WorkloadRequest) -> None:
        """Adds or updates the workload of a job that holds devices or wants some, after each reconcile."""
        job = new.job
        if (old := self.last_request(job)) is None:
            self.withdraw(job.key)
            remaining = self._remaining.setdefault(job, RemainingWork())
            self.store.workloads[job.key] = Workload(new, remaining=remaining)
        workload = self.store.workloads[job.key]
        workload.request = new
        if new.admitted and job.status.scheduling.training_since:
            self._backoff.record_training(job)
        same_model = old is not None and (old.claims, old.graph_digest) == (new.claims, new.graph_digest)
        if old is None or not same_model or old.corrections != new.corrections:
            self._curves.invalidate(workload, keep_curve=same_model)
        elif (old.attempt, old.admitted) == (new.attempt, new.admitted):  # It stays in its state.
            if old.ready != new.ready:
                self.store.changed.set()
            if new.admitted:
                self._assume_unbound_pods(new)
            return
        if not (same_model and new.admitted):  # The cluster's rules may have changed since it last started.
            workload.sample.due = 0
        self._reassigner.carry_over_slots(workload)
        self.store.reset(workload)
        self._curves.retry_now(workload)
        self._assume_unbound_pods(new)

    def withdraw(self, key: Key) -> None:
        """Forgets the workload of a job that neither holds devices nor wants any."""
        if workload := self.store.workloads.pop(key, None):
            workload.cancel_tasks()
            self.cluster.pod_usage.assume(key, ())
            self.store.changed.set()

    def refused(self, job: Job, granted: Grant, refused: Refused, tries: int) -> None:
        """Notes that a pod was refused despite its dry run. If that repeats, its size is the likely cause."""
        self._dry_runs.forget()
        if tries > 1 and refused.kind == "Pod" and not (refused.is_transient or is_aggregator(refused.item)):
            obstacle = Obstacle("Refused", refused.message)
            self._size_limits.refuse(job, granted.plan.devices, obstacle, self.store.clock())

    def last_request(self, job: Job) -> WorkloadRequest | None:
        """Returns the job's latest request, but not that of an earlier job with the same name."""
        workload = self.store.workloads.get(job.key)
        return workload.request if workload and workload.job.uid == job.uid else None

    def verdict(self, job: Job) -> Verdict | None:
        """Returns admission's answer, unless it is for an attempt that has begun since."""
        request = self.last_request(job)
        current = request and request.attempt == job.status.attempt + 1
        return self.store.workloads[job.key].state.verdict if current else None

    def error(self, job: Job) -> Obstacle | None:
        """Returns the error of admission's own for which the job is set aside, if there is one."""
        return (
            self.store.workloads[job.key].active_error(self.store.clock()) if self.last_request(job) else None
        )

    def pop_orphan_eviction(self, job: Key) -> bool:
        """Whether the pods that a deleted job has left behind are to be evicted. It says so only once."""
        evicted = job in self.store.evicted_orphans
        self.store.evicted_orphans.discard(job)
        return evicted

    def _isolate_failure(self, cycle: Cycle) -> None:
        """Sets aside each workload on which the scheduler fails even when it is alone."""
        for gang, workload in cycle.workloads.items():
            try:
                schedule(replace(cycle.snapshot, gangs=[gang]))
            except Exception as error:
                self.store.record_error(workload, error)

    def _record_preemptions(self, cycle: Cycle, result: ScheduleResult) -> None:
        for gang in result.nominations:
            self._backoff.record_nomination(cycle.workloads[gang].job, cycle.snapshot.now)
        for gang in {change.beneficiary for change in result.reallocations.values()}:
            if gang.allocation is None:
                self._backoff.record_preemption(cycle.workloads[gang].job)

    def _record_waits(self, cycle: Cycle, result: ScheduleResult) -> None:
        for workload, obstacle in cycle.blocked.items():
            self.store.keep_waiting(workload, obstacle)
        for gang, reason in result.waits.items():
            workload = cycle.workloads[gang]
            if isinstance(workload.state, Pending):
                workload.state.proposal = workload.state.nominated_since = None
                queue, closed = cycle.queues[workload], cycle.closed_nodes.get(workload, 0)
                obstacle = explain_wait(reason, gang, workload, queue, self.cluster.quotas, closed)
                self.store.keep_waiting(workload, obstacle)

    def _assume_unbound_pods(self, request: WorkloadRequest) -> None:
        """Keeps counting those pods of the attempt that kube-scheduler has not bound yet."""
        job, plan = request.job, request.job.status.plan
        names = plan.pod_names if plan and request.admitted else set()
        pods = (pod for pod in self._cache.pods.children_of(job.key) if name_of(pod) in names)
        self.cluster.pod_usage.assume(job.key, [pod for pod in pods if not dig(pod, "spec", "nodeName")])
