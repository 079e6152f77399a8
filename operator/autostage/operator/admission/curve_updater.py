"""Keeps each workload's scaling curve in step with its job, the nodes and the cluster's rules for pods."""

import math

from autostage.operator.admission.checks.preflight import Preflight
from autostage.operator.admission.workload_planner import WorkloadPlanner
from autostage.operator.admission.workloads.states import is_busy
from autostage.operator.admission.workloads.store import WorkloadStore
from autostage.operator.admission.workloads.workload import Workload
from autostage.operator.planning.eligible_nodes import node_requirements_of

_RETRY_SECONDS = 300
"""The pause after an estimate that failed."""


class CurveUpdater:
    """Estimates a curve again, in a task, whenever something that it depends on has changed."""

    def __init__(self, store: WorkloadStore, planner: WorkloadPlanner, preflight: Preflight) -> None:
        self._store, self._planner, self._preflight = store, planner, preflight

    def invalidate(self, workload: Workload, keep_curve: bool) -> None:
        """For a job whose graph, claims or corrections have changed. All work on the old ones is dropped."""
        workload.cancel_tasks()
        workload.node_requirements = node_requirements_of(workload.spec, workload.request.claims or ())
        estimate = workload.estimate
        estimate.curve, estimate.is_stale = estimate.curve if keep_curve else None, True
        estimate.basis = estimate.task = None

    def retry_now(self, workload: Workload) -> None:
        """Ends the pause after an estimate that failed."""
        if workload.estimate.retry_at < math.inf and not workload.estimate.task:
            workload.estimate.retry_at = 0

    def update(self, workload: Workload) -> None:
        estimate, request = workload.estimate, workload.request
        if not is_busy(estimate.task):
            estimate.task = None
        # Nothing will change for a running job that cannot resume.
        if estimate.task or (request.admitted and workload.job.spec.output is None):
            return
        basis, now = self._planner.basis(workload), self._store.clock()
        with_sample = now >= workload.sample.due and bool(request.graph_digest)
        if with_sample or basis != estimate.basis or now >= estimate.retry_at:
            estimate.basis, estimate.began, estimate.retry_at = basis, now, now + _RETRY_SECONDS
            if with_sample:
                workload.sample.due = estimate.retry_at
            estimate.task = self._store.spawn(workload, self._estimate(workload, with_sample))

    async def _estimate(self, workload: Workload, with_sample: bool) -> None:
        if with_sample:
            await self._preflight.sample(workload)
        estimate, requirements = workload.estimate, workload.node_requirements
        estimate.basis = self._planner.basis(workload)
        curve = await self._planner.curve(workload)
        # A job that runs has a plan, so a final obstacle means that the planner failed.
        if not (workload.request.admitted and curve.obstacle and curve.obstacle.final):
            estimate.curve, estimate.is_stale, estimate.retry_at = curve, False, math.inf
            estimate.node_requirements = requirements
