"""For each job that may have changed: observe, decide, carry out."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NoReturn

from autostage.api.errors import UserError
from autostage.api.reports import AGGREGATOR_LOST, GRAPH_KEY
from autostage.operator import metrics
from autostage.operator.admission.loop import Admission, Request
from autostage.operator.capacity.claims import Claim, trace_nodes
from autostage.operator.capacity.slots import is_aggregator
from autostage.operator.cluster.cache import Cache, owner_key
from autostage.operator.cluster.client import CONFIG_MAPS, FAILURES, ApiError, Client
from autostage.operator.cluster.mounts import find_mounts
from autostage.operator.cluster.writer import Refused, Writer
from autostage.operator.job import Job
from autostage.operator.lifecycle.decision import Decision
from autostage.operator.lifecycle.failure_policy import retry_delay
from autostage.operator.lifecycle.lost_nodes import lost_nodes
from autostage.operator.lifecycle.observation import Interruption, Observation, Obstacle
from autostage.operator.lifecycle.pod_states import has_succeeded
from autostage.operator.lifecycle.reconcile import reconcile
from autostage.operator.lifecycle.tracing import is_traced
from autostage.operator.monitoring.waits import WaitMeter
from autostage.operator.objects import Key, Object, is_deleted, is_ready, key_of, name_of
from autostage.operator.settings import Settings
from autostage.operator.specs.network import refusal_advice
from autostage.operator.trace_slots import TraceSlots
from autostage.operator.work_queue import WorkQueue

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Refusal:
    """Kept in memory only: a restarted operator just tries again."""

    job_uid: str
    count: int
    obstacle: Obstacle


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
        self._writer = Writer(client, cache)
        self._refusals: dict[Key, _Refusal] = {}
        self._trace_slots = TraceSlots(settings.max_traces_per_namespace, queue.add)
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
        if old and (new is None or is_ready(old) != is_ready(new)):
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
                if not isinstance(error, FAILURES):
                    logger.exception("%s/%s: reconciling failed", *key)
                    metrics.RECONCILE_ERRORS.inc()
                elif not (isinstance(error, ApiError) and error.code in (404, 409)):  # just outdated
                    logger.warning("%s/%s: reconciling failed, and will be repeated: %r", *key, error)
                    metrics.RECONCILE_ERRORS.inc()
                self._queue.retry(key)
            else:
                self._queue.done(key, again.timestamp() - self._clock() if again else None)
            self._unseen.discard(key)
            await asyncio.sleep(0)  # A look that writes nothing never yields.

    async def look_at(self, key: Key) -> datetime | None:
        """Returns when to look again, if nothing changes before."""
        raw = self._cache.jobs.get(key)
        if raw is None or is_deleted(raw):
            self._admission.withdraw(key)
            self._trace_slots.leave(key)
            self._refusals.pop(key, None)
            return None
        known = self._admission.known(job := Job(raw))
        if known:
            job.adopt_spec(known.job)
        seen, claims = await self._observe(job)
        decision = reconcile(seen)
        if not (decision.tracing or decision.wants_trace_slot):
            self._trace_slots.leave(key)
        try:
            await self._writer.carry_out(job, decision)
        except Refused as refused:
            self._remember(job, refused)
            return seen.now
        if decision.create:
            self._refusals.pop(key, None)
        status = decision.status
        if decision.wants_devices or decision.keeps_place or status.holds("Admitted"):
            graph = seen.report(GRAPH_KEY) or ""
            latest = job.with_status(status)
            self._admission.request(
                Request(latest, status.attempt + 1, graph, claims, decision.wants_devices)
            )
        else:
            self._admission.withdraw(key)
        _count(job, decision, seen, self._admission.waits)
        return decision.recheck_time

    async def _observe(self, job: Job) -> tuple[Observation, Sequence[Claim] | None]:
        cache, now = self._cache, datetime.fromtimestamp(self._clock(), UTC)
        mounts = await self._mounts(job, now)
        pods = cache.pods.children_of(job.key)
        # A pod's exit can be seen before the report that it wrote first, since they are on two watches.
        reported = not job.status.finished and any(has_succeeded(pod) and job.owns(pod) for pod in pods)
        if reported and (report := await self._client.get(CONFIG_MAPS, (job.namespace, job.report_name))):
            cache.put(report)
        refusal = self._refusals.get(job.key)
        claims = None if isinstance(mounts, Obstacle) else mounts
        seen = Observation(
            job,
            now,
            self._settings,
            pods=pods,
            config_maps=[item for item in cache.config_maps.children_of(job.key) if job.owns(item)],
            missing=mounts if isinstance(mounts, Obstacle) else None,
            refusal=refusal.obstacle if refusal and refusal.job_uid == job.uid else None,
            verdict=self._admission.verdict(job),
            lost_nodes=lost_nodes(pods, cache.nodes),
        )
        if (
            claims is not None
            and _is_active(job)
            and not job.status.holds("Admitted")
            and not is_traced(seen)
        ):
            exists = seen.pod(job.trace_pod_name) is not None
            seen = replace(seen, may_trace=self._trace_slots.take(job.key, anyway=exists))
            if claims and seen.may_trace and not exists:
                nodes = trace_nodes(job.spec, claims, cache.nodes.all(), cache.pods.all())
                seen = replace(seen, trace_nodes=nodes)
        return seen, claims

    async def _mounts(self, job: Job, now: datetime) -> Sequence[Claim] | Obstacle:
        """A running job's are looked up once, and again before it is stopped to start anew."""
        if not _is_active(job):
            return []
        known = self._admission.known(job)
        if known and known.admitted and known.claims is not None and self._admission.verdict(job) is None:
            return known.claims
        return await find_mounts(self._client, job, now)

    def _remember(self, job: Job, refused: Refused) -> None:
        last = self._refusals.get(job.key)
        count = last.count + 1 if last and last.job_uid == job.uid else 1
        advice = refusal_advice(refused.item, refused.message)
        until = datetime.fromtimestamp(self._clock(), UTC) + retry_delay(count)
        if is_aggregator(refused.item):
            message = f"{refused.message}; the job goes on with all-reduce"
            obstacle = Obstacle(AGGREGATOR_LOST, message, until=until)
        elif refused.invalid:
            reason = "InvalidTemplate" if refused.kind == "Pod" else "Refused"
            obstacle = Obstacle(reason, refused.message + _remedy(refused) + advice, final=True)
        else:
            # A quota or a namespace's policy can change while the job waits.
            obstacle = Obstacle("Refused", refused.message + advice, until=until)
        self._refusals[job.key] = _Refusal(job.uid, count, obstacle)


def _remedy(invalid: Refused) -> str:
    if invalid.kind != "Pod":
        return ""
    if "resources.requests" in invalid.message and " limit of " in invalid.message:
        return (
            "; set a higher limit in the trainer's resources in spec.template, which also overrides "
            "the default of the namespace's LimitRange"
        )
    return "; correct spec.template"


def _is_active(job: Job) -> bool:
    try:
        return not (job.status.finished or job.spec.suspend)
    except UserError:
        return False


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
