"""Checks that the cluster would accept a plan's pods, before a job is admitted and before it is resized."""

import math
from collections.abc import Mapping
from dataclasses import replace

from autostage.api.documents.plan import Plan
from autostage.operator.accounting.cluster_state import ClusterState
from autostage.operator.accounting.queues import Queue
from autostage.operator.admission.checks.dry_runs import DryRuns
from autostage.operator.admission.checks.granting import gang_pods, grant
from autostage.operator.admission.wait_reasons import over_quota
from autostage.operator.admission.workload_planner import WorkloadPlanner
from autostage.operator.admission.workloads.mutations import Mutations
from autostage.operator.admission.workloads.size_limits import SizeLimits
from autostage.operator.admission.workloads.states import (
    CheckedSize,
    GangPods,
    Proposal,
    QuotaShortfall,
    Running,
    is_busy,
)
from autostage.operator.admission.workloads.store import WorkloadStore
from autostage.operator.admission.workloads.workload import Workload
from autostage.operator.core.objects import Object
from autostage.operator.core.requests import pod_requests
from autostage.operator.core.settings import SchedulingSettings
from autostage.operator.core.verdicts import Grant, Obstacle
from autostage.operator.planning.eligible_nodes import node_requirements_of
from autostage.operator.planning.process import PlanResponse
from autostage.operator.submission.refusals import Refused, obstacle_for

_VALID_SECONDS = 30
_AFTER_A_REFUSAL_SECONDS = 60
_LIMITED_SECONDS = 300
"""No watch tells that a LimitRange or a policy has gone, so what they refuse is tried again after this."""


class Preflight:
    """Dry-runs pods and lowers a job's size on a refusal, so that no job stops for pods that cannot exist."""

    def __init__(
        self,
        store: WorkloadStore,
        cluster: ClusterState,
        planner: WorkloadPlanner,
        dry_runs: DryRuns,
        size_limits: SizeLimits,
        image: str,
        settings: SchedulingSettings,
    ) -> None:
        self._store, self._cluster, self._planner, self._dry_runs = store, cluster, planner, dry_runs
        self._size_limits, self._image, self._settings = size_limits, image, settings

    async def sample(self, workload: Workload) -> bool:
        """Updates `workload.sample`. Returns whether that changes which nodes the job can use."""
        found, sample = await self._dry_runs.sample(workload.job), workload.sample
        pause = _AFTER_A_REFUSAL_SECONDS if found.refuses_all else _LIMITED_SECONDS
        sample.due = self._store.clock() + pause if found.refusal else math.inf
        if found.refuses_all and sample.mutations:  # A refusal shows no mutations, so the known ones stay.
            found = replace(sample.mutations, pod_devices=None, refusal=found.refusal)
        sample.mutations, sample.mutated_spec = found, found.on_spec(workload.job.spec)
        before, claims = workload.node_requirements, workload.request.claims or ()
        workload.node_requirements = node_requirements_of(workload.spec, claims, found.pod_devices)
        return workload.node_requirements != before

    async def propose(self, workload: Workload, response: PlanResponse, queue: Queue) -> Proposal | None:
        """Dry-runs the plan of a pending workload. Returns None if the job must be planned again."""
        plan, planned_at = response.plan, self._store.clock()
        assert plan
        pods = self._pods(workload, plan, response.checkpoint_bytes, queue)
        if (mutated := await self._dry_run(workload, plan, pods)) is None:
            return None
        known, first = workload.sample.mutations, mutated[0]
        expected = known and not known.refuses_all and _placing(known.on_pod(first)) == _placing(first)
        if not expected and await self.sample(workload):
            return None
        return Proposal(plan, response.memory_share, response.checkpoint_bytes, planned_at, pods, mutated)

    def grant(
        self, workload: Workload, proposal: Proposal, plan: Plan, queue: Queue
    ) -> Grant | Obstacle | QuotaShortfall:
        """The last check of a proposal. `plan` is its plan with the aggregation slots that it really gets."""
        pods = self._pods(workload, plan, proposal.checkpoint_bytes, queue, proposal.pods)
        result = grant(workload, proposal._replace(plan=plan, pods=pods), queue, self._cluster)
        if isinstance(result, Grant):
            self._size_limits.record_start(workload.job)
        return result

    def may_resize(self, workload: Workload, devices_by_node: Mapping[str, int], queue: Queue) -> bool:
        """Whether a running job may be stopped for those devices. If unknown, it starts the check."""
        state, now = workload.state_as(Running), self._store.clock()
        checked = state.checked
        if checked and checked.devices == sum(devices_by_node.values()) and now < checked.valid_until:
            return True
        if now >= state.next_resize and not is_busy(state.checking):
            check = self._check_size(workload, state, devices_by_node, queue)
            state.checking = self._store.spawn(workload, check)
        return False

    async def accepts(self, workload: Workload, state: Running, plan: Plan, queue: Queue) -> bool:
        """Whether the API server and the ResourceQuotas would take this plan in place of the running one."""
        job = workload.job
        mutated = await self._dry_run(workload, plan, self._pods(workload, plan, 0, queue))
        if mutated is not None:
            own = [entry.pod for entry in self._cluster.pod_usage.gangs.get(job.key, {}).values()]
            if (quota_key := self._cluster.quotas.short_for(job.namespace, mutated, own)) is None:
                return True
            self._size_limits.refuse(job, plan.devices, over_quota(quota_key), self._store.clock())
        # A larger size that is refused is no reason not to try a smaller one.
        grows = job.status.plan and plan.devices > job.status.plan.devices
        if not grows:
            state.next_resize = self._store.clock() + _AFTER_A_REFUSAL_SECONDS
        return False

    async def _check_size(
        self, workload: Workload, state: Running, devices_by_node: Mapping[str, int], queue: Queue
    ) -> None:
        try:
            plan = (await self._planner.plan_to_grow(workload, devices_by_node)).plan
            # Without a plan there are no pods to check, and jobs that wait for this one must not hang.
            if plan is None or await self.accepts(workload, state, plan, queue):
                devices = sum(devices_by_node.values())
                state.checked = CheckedSize(devices, self._store.clock() + _VALID_SECONDS)
        except Exception:
            state.next_resize = self._store.clock() + _AFTER_A_REFUSAL_SECONDS
            raise

    def _pods(
        self,
        workload: Workload,
        plan: Plan,
        checkpoint_bytes: float,
        queue: Queue,
        earlier: GangPods | None = None,
    ) -> GangPods:
        return gang_pods(
            workload, plan, checkpoint_bytes, queue, self._cluster, self._image, self._settings, earlier
        )

    async def _dry_run(self, workload: Workload, plan: Plan, pods: GangPods) -> list[Object] | None:
        """Returns the stage pods as the API server would change them, or None if it refuses one."""
        known = workload.sample.mutations or Mutations()
        try:
            return await self._dry_runs.gang(workload.job, pods.stages, known)
        except Refused as refused:
            await self._handle_refusal(workload, plan, refused)
            return None

    async def _handle_refusal(self, workload: Workload, plan: Plan, refused: Refused) -> None:
        """Rejects the job if its pods are invalid, pauses it if any size is refused, or limits its size."""
        self._dry_runs.forget()
        changed = not refused.is_transient and await self.sample(workload)
        any_size = refused.is_transient or workload.sample.refuses_all
        obstacle, now = obstacle_for(workload.job, refused), self._store.clock()
        if any_size and obstacle.final:
            self._store.reject(workload, obstacle)
        elif any_size and workload.request.admitted:
            if isinstance(workload.state, Running):
                workload.state.next_resize = now + _AFTER_A_REFUSAL_SECONDS
        elif any_size or not changed:
            waiting = Obstacle("Refused", refused.message)
            self._size_limits.refuse(workload.job, 0 if any_size else plan.devices, waiting, now)


def _placing(pod: Object) -> object:
    """Returns the fields that decide where the pod can run."""
    spec = pod["spec"]
    return spec.get("nodeSelector"), spec.get("priorityClassName"), pod_requests(spec)
