"""Turns the workloads and the cluster's state into the scheduler's input for one cycle."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from autostage.operator.accounting.allocation import Allocation
from autostage.operator.accounting.cluster_state import ClusterState
from autostage.operator.accounting.node_table import amounts_of
from autostage.operator.accounting.queue_quota import NodeCounts
from autostage.operator.accounting.queues import Queue
from autostage.operator.admission.leftover_pods import allocation_of, leftover_gang
from autostage.operator.admission.wait_reasons import blocking_obstacle, error_obstacle
from autostage.operator.admission.workloads.preemption_backoff import PreemptionBackoff
from autostage.operator.admission.workloads.size_limits import SizeLimits
from autostage.operator.admission.workloads.states import Assumed, Pending, QuotaShortfall, Running, Stopping
from autostage.operator.admission.workloads.store import WorkloadStore
from autostage.operator.admission.workloads.workload import Workload
from autostage.operator.core.job import Job
from autostage.operator.core.objects import Key
from autostage.operator.core.requests import device_requests
from autostage.operator.core.settings import SchedulingSettings
from autostage.operator.core.verdicts import Grant, Obstacle
from autostage.operator.planning.scaling_curve import SHORTEST_STEP_SECONDS
from autostage.operator.scheduler.snapshot import Gang, Snapshot

_USUAL_START_SECONDS = 60
_RESTART_FACTOR = 1.5
"""Saving and stopping are taken to need half as long as starting."""
_CURVE_PATIENCE_SECONDS = 30
"""Running jobs do not grow for this long while a new job's first scaling curve is estimated."""
_TRACE_PATIENCE_SECONDS = 60
"""A trace pod that has had room this long lacks something else, so the room is no longer kept."""


@dataclass(frozen=True)
class Cycle:
    """One cycle's snapshot, and what is needed to map the scheduler's result back to workloads."""

    snapshot: Snapshot
    workloads: Mapping[Gang, Workload]
    orphans: Mapping[Gang, Key]
    """The gangs of pods whose job was deleted."""
    queues: Mapping[Workload, Queue]
    blocked: Mapping[Workload, Obstacle]
    """Workloads that want devices and are left out of the snapshot, with the reason."""
    closed_nodes: Mapping[Workload, int]
    """How many of a workload's eligible nodes are closed to it after faults."""
    is_complete: bool
    """No workload is missing only because its first scaling curve is still being estimated."""


class SnapshotBuilder:
    """Builds one `Cycle`. A workload on which it fails is set aside, and the others go on."""

    def __init__(
        self,
        cluster: ClusterState,
        store: WorkloadStore,
        size_limits: SizeLimits,
        backoff: PreemptionBackoff,
        settings: SchedulingSettings,
    ) -> None:
        self._cluster, self._store, self._settings, self._now = cluster, store, settings, store.clock()
        self._size_limits, self._backoff = size_limits, backoff
        self._narrowed: dict[Hashable, NodeCounts] = {}
        self._queues: dict[Workload, Queue] = {}
        self._blocked: dict[Workload, Obstacle] = {}
        self._closed_nodes: dict[Workload, int] = {}
        self._is_complete = not any(map(self._awaits_first_curve, store.workloads.values()))

    def build(self) -> Cycle:
        cluster, store, now = self._cluster, self._store, self._now
        workloads: dict[Gang, Workload] = {}
        for workload in store.workloads.values():
            try:
                if gang := self._gang_for(workload):
                    workloads[gang] = workload
            except Exception as error:
                store.record_error(workload, error)
        holding = {workload.job.key for gang, workload in workloads.items() if gang.allocation}
        leftovers = {
            gang: key
            for key in cluster.pod_usage.gangs
            if key not in holding
            and (gang := leftover_gang(cluster, key, store.workloads.get(key), self._settings, now))
        }
        snapshot = Snapshot(
            now,
            cluster.node_table.free(cluster.pod_usage.usage),
            [*workloads, *leftovers],
            dict[Hashable, float](cluster.quotas.left.items()),
            self._settings.patience_seconds,
        )
        orphans = {gang: key for gang, key in leftovers.items() if gang.interruptible_at < math.inf}
        return Cycle(
            snapshot, workloads, orphans, self._queues, self._blocked, self._closed_nodes, self._is_complete
        )

    def _awaits_first_curve(self, workload: Workload) -> bool:
        recent = self._now < workload.estimate.began + _CURVE_PATIENCE_SECONDS
        return workload.curve is None and workload.wants_devices and recent

    def _gang_for(self, workload: Workload) -> Gang | None:
        """Returns None for a workload that the scheduler is not to see. Its pods count all the same."""
        match state := workload.state:
            case Pending():
                return self._pending(workload, state)
            case Stopping():  # It asks for its next devices, like one whose wait has just begun.
                return self._pending(workload, Pending(), returning=state.verdict.cause != "evict")
            case Assumed() if not workload.active_error(self._now):
                return self._assumed(workload, state.verdict)
            case Running() if not workload.active_error(self._now):
                return self._running(workload, state)
        return None

    def _pending(self, workload: Workload, state: Pending, returning: bool = False) -> Gang | None:
        job, node_table, now = workload.job, self._cluster.node_table, self._now
        had_room = state.nominated_since and now > state.nominated_since + _TRACE_PATIENCE_SECONDS
        if had_room and not workload.request.graph_digest:
            return None
        queue = self._cluster.queues.admitting(job.namespace, job.spec.queue)
        if obstacle := error_obstacle(workload, now):
            self._blocked[workload] = obstacle
            return None
        if isinstance(queue, Queue):
            self._queues[workload] = queue
        if obstacle := blocking_obstacle(workload, queue):
            self._blocked[workload] = obstacle
            return None
        assert isinstance(queue, Queue)
        gang = self._gang(workload, queue, state.strict_packing)
        if not gang.options:
            return None
        if obstacle := self._drop_refused_sizes(gang, job, state.shortfall):
            self._blocked[workload] = obstacle
            return None
        gang.displaces = not workload.sample.refuses_all and self._backoff.may_preempt(job, now)
        if state.no_fit and state.no_fit.node_table is node_table and now < state.no_fit.until:
            gang.free_at_no_fit = state.no_fit.free
        gang.waiting_since = job.since("Admitted").timestamp()
        kept = job.status.scheduling.place_kept_until
        gang.returning = returning or (kept is not None and now < kept.timestamp())
        plan = state.proposal.plan if state.proposal else None
        if plan and (ranks := plan.ranks_by_node).keys() <= node_table.index.keys():
            seconds = max(plan.step_seconds, SHORTEST_STEP_SECONDS)
            gang.preferred, gang.planned = Allocation(node_table.by_index(ranks), seconds), True
        elif workload.preferred:
            gang.preferred = Allocation(node_table.by_index(workload.preferred), 0)
        return gang

    def _drop_refused_sizes(self, gang: Gang, job: Job, shortfall: QuotaShortfall | None) -> Obstacle | None:
        """Removes the sizes that the API server or a ResourceQuota refused. Says why if none is left."""
        gang.options = self._size_limits.below(job, gang.options, self._now)
        if not gang.options:
            return self._size_limits.obstacle(job)
        if shortfall and self._cluster.quotas.left.get(shortfall.quota_key, math.inf) <= shortfall.left:
            gang.options = [option for option in gang.options if option.devices < shortfall.devices]
            if not gang.options:
                return shortfall.obstacle
        return None

    def _assumed(self, workload: Workload, grant: Grant) -> Gang:
        job = workload.job
        gang = self._gang(workload, self._cluster.queues.charged(job.namespace, grant.queue))
        gang.allocation = self._allocation(job, grant.plan.ranks_by_node, grant.plan.step_seconds)
        return gang

    def _running(self, workload: Workload, state: Running) -> Gang | None:
        job, status, now = workload.job, workload.job.status, self._now
        queue = self._cluster.queues.charged(job.namespace, status.queue)
        gang = self._gang(workload, queue)
        if status.plan is None:
            return None
        gang.allocation = self._allocation(job, status.plan.devices_by_node, status.plan.step_seconds)
        gang.options = self._size_limits.below(job, gang.options, now, held=status.plan.devices)
        admitting = self._cluster.queues.admitting(job.namespace, job.spec.queue)
        if admitting is not queue or now < state.next_resize:
            gang.options = ()  # It would not be admitted again, so it must not be resized.
        # A job that grew into the devices of one that is about to ask would keep them for the minimum run.
        gang.grows = self._is_complete and bool(status.scheduling.training_since) and now >= state.next_growth
        # Until its curve is known it has no smaller size, and would be evicted where shrinking would do.
        if workload.curve or workload.estimate.task is None:
            gang.interruptible_at = self._interruptible_at(job, queue)
        return gang

    def _allocation(self, job: Job, devices_by_node: Mapping[str, int], step_seconds: float) -> Allocation:
        pods = self._cluster.pod_usage.gangs.get(job.key, {}).values()
        return allocation_of(self._cluster.node_table, devices_by_node, step_seconds, pods)

    def _interruptible_at(self, job: Job, queue: Queue) -> float:
        """Returns the end of the minimum run time. A job that reports no progress at most doubles it."""
        own = queue.spec.min_run_seconds
        seconds = self._settings.min_run_seconds if own is None else own
        training = job.status.scheduling.training_since
        latest = job.since("Admitted").timestamp() + seconds
        return min(training.timestamp() if training else math.inf, latest) + seconds

    def _gang(self, workload: Workload, queue: Queue, strict_packing: bool = False) -> Gang:
        """Returns a gang with the fields that do not depend on the workload's state."""
        job, cluster, curve = workload.job, self._cluster, workload.curve
        spec, priority = workload.spec, cluster.priorities.of(workload.spec)
        start_seconds = job.status.scheduling.start_seconds or _USUAL_START_SECONDS
        self._queues[workload] = queue
        gang = Gang(
            job.key,
            queue.quotas[spec.devices.type],
            amounts_of(device_requests(spec)),
            cluster.node_table.zeros,
            steps_left=workload.remaining.steps(job, self._now),
            created=job.created.timestamp(),
            priority=priority.value,
            preempts=priority.preempts,
            resumable=spec.output is not None,
            restart_seconds=_RESTART_FACTOR * start_seconds,
            node_multiple=(spec.parallelism.tensor or 1) if workload.request.graph_digest else 1,
            quota_per_device=dict(cluster.quotas.quota_per_device(job.namespace, spec).items()),
            overdue=workload.remaining.overdue,
        )
        if curve and curve.points and workload.request.claims is not None:
            gang.eligible = curve.eligible.counts(cluster.node_table)
            gang.single_node = curve.eligible.single_node
            gang.options = curve.options(cluster.node_table, guesses=not strict_packing)
            host_bytes = (max if strict_packing else min)(point.host_bytes for point in curve.points)
            gang.demand[2] = gang.demand[2] or host_bytes
            if strict_packing:
                gang.node_multiple = curve.points[0].node_multiple
            self._avoid_bad_nodes(gang, workload, queue)
        return gang

    def _avoid_bad_nodes(self, gang: Gang, workload: Workload, queue: Queue) -> None:
        node_table, avoided = self._cluster.node_table, workload.job.status.scheduling.avoided_nodes or []
        closed = node_table.closed_to(queue.name or workload.job.namespace, self._now)
        gang.avoided_nodes = list(
            node_table.by_index({node.name: 1 for node in avoided if self._now < node.until.timestamp()})
        )
        barred = {node.name for node in avoided if self._now < node.not_before.timestamp()}
        if not (closed or barred):
            return
        whole, eligible = gang.eligible, self._without(gang.eligible, closed | barred)
        # The job's own fault may have been transient, so it keeps those nodes if it has too few others.
        enough = (eligible.max(initial=0) if gang.single_node else eligible.sum()) >= gang.options[0].devices
        gang.eligible = eligible if enough else self._without(whole, closed)
        self._closed_nodes[workload] = int((gang.eligible != whole).sum())

    def _without(self, eligible: NodeCounts, names: set[str]) -> NodeCounts:
        """Equal results share one array, since the scheduler tells equivalent gangs by its identity."""
        if (key := (id(eligible), frozenset(names))) not in self._narrowed:
            self._narrowed[key] = narrowed = eligible.copy()
            narrowed[list(self._cluster.node_table.by_index(dict.fromkeys(names, 1)))] = 0
        return self._narrowed[key]
