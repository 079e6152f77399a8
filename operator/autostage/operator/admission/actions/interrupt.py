"""Takes workloads from `Running` to `Stopping`: to resize or evict them, or to rebalance their stages."""

from collections import defaultdict
from collections.abc import Mapping

from autostage.api.encoding.units import format_count, format_seconds
from autostage.operator.accounting.cluster_state import ClusterState
from autostage.operator.accounting.queues import Queue
from autostage.operator.admission.checks.preflight import Preflight
from autostage.operator.admission.snapshot_builder import Cycle
from autostage.operator.admission.workload_planner import WorkloadPlanner
from autostage.operator.admission.workloads.states import Running, VerifiedGrowth, is_busy
from autostage.operator.admission.workloads.store import WorkloadStore
from autostage.operator.admission.workloads.workload import Workload
from autostage.operator.core.job import Job
from autostage.operator.core.objects import dig
from autostage.operator.core.verdicts import Interruption
from autostage.operator.kube.client import CONFIG_MAPS, Client
from autostage.operator.planning.process import MeasuredStages
from autostage.operator.scheduler.sizing import repays
from autostage.operator.scheduler.snapshot import Gang, Reallocation
from autostage.operator.specs.assignments import ASSIGNMENT_FILE

GROWTH_PAUSE_SECONDS = 60
_REBALANCE_SECONDS = 600
_IMBALANCE = 1.15
"""The busiest stage's time over the mean. Below this no other split could be clearly faster."""
_PROVEN = 0.95
"""A job is rebalanced again only if the last time cut its step time to this part, or less."""


class Interrupter:
    """Stops running workloads, but only once it is known that their next attempt could start."""

    def __init__(
        self,
        store: WorkloadStore,
        cluster: ClusterState,
        planner: WorkloadPlanner,
        preflight: Preflight,
        client: Client,
    ) -> None:
        self._store, self._cluster, self._planner = store, cluster, planner
        self._preflight, self._client = preflight, client

    def apply(self, cycle: Cycle, reallocations: Mapping[Gang, Reallocation]) -> None:
        groups = defaultdict[Gang, dict[Gang, Reallocation]](dict)
        for gang, change in reallocations.items():
            groups[change.beneficiary][gang] = change
        for beneficiary, group in groups.items():
            if beneficiary.allocation is None or self._may_grow(cycle, beneficiary, group.get(beneficiary)):
                self._stop_together(cycle, group)
        for gang, workload in cycle.workloads.items():
            state = workload.state
            if (
                isinstance(state, Running)
                and gang not in reallocations
                and self._is_unbalanced(gang, workload, state)
            ):
                state.next_rebalance = self._store.clock() + _REBALANCE_SECONDS
                rebalance = self._rebalance(gang, workload, state, cycle.queues[workload])
                state.planning = self._store.spawn(workload, rebalance)

    def _stop_together(self, cycle: Cycle, group: Mapping[Gang, Reallocation]) -> None:
        """Stops all the gangs that make room for one beneficiary, or none of them."""
        targets = {
            cycle.workloads[gang]: self._cluster.node_table.by_node_name(change.allocation.devices_by_node)
            for gang, change in group.items()
            if change.allocation
        }
        # A list, so that all the checks start in this cycle.
        checks = [
            self._preflight.may_resize(one, target, cycle.queues[one]) for one, target in targets.items()
        ]
        if not all(checks):
            return
        for gang, change in group.items():
            if gang in cycle.orphans:
                self._store.evict_orphans(cycle.orphans[gang])
            else:
                workload = cycle.workloads[gang]
                why = _interruption(gang, change, workload.state_as(Running).growth)
                self._store.interrupt(workload, why, targets.get(workload))

    def _may_grow(self, cycle: Cycle, gang: Gang, change: Reallocation | None) -> bool:
        """Whether a plan on the real devices repays the restart. The scaling curve assumes idle nodes."""
        workload = cycle.workloads[gang]
        if not isinstance(state := workload.state, Running):  # It has just been stopped for another.
            return False
        if change is None or change.allocation is None:
            state.next_growth = self._store.clock() + GROWTH_PAUSE_SECONDS
            return False
        target, growth = (
            self._cluster.node_table.by_node_name(change.allocation.devices_by_node),
            state.growth,
        )
        if growth and growth.devices_by_node == target and _repays(gang, growth.step_seconds):
            return True
        if not is_busy(state.planning):
            state.planning = self._store.spawn(workload, self._verify_growth(gang, workload, state, target))
        return False

    async def _verify_growth(
        self, gang: Gang, workload: Workload, state: Running, target: dict[str, int]
    ) -> None:
        plan = None
        try:
            plan = (await self._planner.plan_to_grow(workload, target)).plan
        finally:
            if plan and _repays(gang, plan.step_seconds):
                state.growth, state.next_growth = VerifiedGrowth(target, plan.step_seconds), 0
            else:
                state.growth, state.next_growth = None, self._store.clock() + GROWTH_PAUSE_SECONDS

    def _is_unbalanced(self, gang: Gang, workload: Workload, state: Running) -> bool:
        """Whether the measured stage times are uneven enough to ask the planner now."""
        status, is_due = (
            workload.job.status,
            self._store.clock() >= max(gang.interruptible_at, state.next_rebalance),
        )
        if not (is_due and gang.options and gang.resumable) or is_busy(state.planning):
            return False
        progress, before = status.progress, status.scheduling.step_seconds_before
        if not (progress and status.plan and progress.step_seconds) or progress.attempt != status.attempt:
            return False
        seconds = progress.stage_seconds or []
        return (
            len(seconds) == status.plan.stages
            and max(seconds) > _IMBALANCE * sum(seconds) / len(seconds)
            and (before is None or progress.step_seconds < _PROVEN * before)
        )

    async def _rebalance(self, gang: Gang, workload: Workload, state: Running, queue: Queue) -> None:
        """Plans again with the measured stage times, and stops the job if the new plan repays that."""
        status = workload.job.status
        assert status.plan and status.progress and status.progress.stage_seconds and gang.allocation
        if not (assignment := await self._read_assignment(workload.job)):
            return
        measured = MeasuredStages(assignment=assignment, stage_seconds=status.progress.stage_seconds)
        response = await self._planner.plan_to_rebalance(workload, status.plan.devices_by_node, measured)
        plan, present_seconds = response.plan, response.present_step_seconds
        if not (plan and response.paces and present_seconds and workload.state is state):
            return
        # Time that no stage accounts for, such as reading data, stays under any plan.
        explained = min(present_seconds / (status.progress.step_seconds or 1), 1)
        part = 1 - explained * (1 - plan.step_seconds / present_seconds)
        if not _repays(gang, part * gang.allocation.step_seconds):
            return
        if await self._preflight.accepts(workload, state, plan, queue) and workload.state is state:
            message = f"its measured stage times show that another plan takes {1 - part:.0%} less time"
            why = Interruption("rebalance", message, response.paces)
            self._store.interrupt(workload, why, status.plan.devices_by_node)

    async def _read_assignment(self, job: Job) -> str | None:
        item = await self._client.get(CONFIG_MAPS, (job.namespace, job.attempt_name(job.status.attempt)))
        return dig(item, "data", ASSIGNMENT_FILE)


def _repays(gang: Gang, step_seconds: float) -> bool:
    return gang.allocation is not None and repays(gang, gang.allocation.step_seconds, step_seconds)


def _interruption(gang: Gang, change: Reallocation, growth: VerifiedGrowth | None) -> Interruption:
    """The message names no other job, since that may be another tenant's."""
    other = change.beneficiary
    if other is gang and change.allocation and growth:
        step = format_seconds(growth.step_seconds)
        return Interruption(
            "grow", f"it can have {format_count(change.allocation.devices, 'device')}, at {step} a step"
        )
    if other.queue.name != gang.queue.name:
        who = f"queue {other.queue.name}"
    else:
        who = "a job of higher priority" if other.priority > gang.priority else "another job"
    if change.allocation is None:
        return Interruption("evict", f"it gives its devices to {who}, and waits for others")
    return Interruption("shrink", f"it gives some of its devices to {who}")
