"""Takes workloads from `Pending` to `Assumed`: one cycle asks for a plan, and a later one grants it."""

from collections.abc import Mapping
from dataclasses import replace

from autostage.api.documents.gradient_exchange import ALL_REDUCE_BECAUSE
from autostage.api.documents.plan import Plan
from autostage.operator.accounting.cluster_state import ClusterState
from autostage.operator.accounting.queues import Queue
from autostage.operator.admission.checks.preflight import Preflight
from autostage.operator.admission.slot_usage import SlotUsage, gain_of
from autostage.operator.admission.snapshot_builder import Cycle
from autostage.operator.admission.workload_planner import WorkloadPlanner
from autostage.operator.admission.workloads.states import NoFit, Pending, Proposal, QuotaShortfall, is_busy
from autostage.operator.admission.workloads.store import WorkloadStore
from autostage.operator.admission.workloads.workload import Workload
from autostage.operator.core.verdicts import Grant, Obstacle
from autostage.operator.nodes.slots import slot_providers_of
from autostage.operator.scheduler.snapshot import Gang, Nomination

_NO_FIT_SECONDS = 30
"""A job for which no plan fitted is planned again after this long, even if no device was freed.

The scheduler tracks only some of what a plan needs, so it can miss the change that lets one fit.
"""
_SLOT_WAIT_SECONDS = 10
"""How long a plan that uses aggregation slots waits for the plans of other jobs that are about to start.

The slots then go to the job that gains most from them.
"""
_MOST_REPLANS = 2
"""How often a job is planned again because other jobs took its plan's aggregation slots."""


class Admitter:
    """Plans each nominated workload on its devices, and grants the plan if they are still free by then."""

    def __init__(
        self,
        store: WorkloadStore,
        cluster: ClusterState,
        slots: SlotUsage,
        planner: WorkloadPlanner,
        preflight: Preflight,
    ) -> None:
        self._store, self._cluster, self._slots = store, cluster, slots
        self._planner, self._preflight = planner, preflight

    def apply(self, cycle: Cycle, nominations: Mapping[Gang, Nomination]) -> None:
        """Workloads that gain most from each of their aggregation slots go first."""
        nominated = {cycle.workloads[gang]: nomination for gang, nomination in nominations.items()}
        all_planned = cycle.is_complete and all(
            nomination.keeps_plan for workload, nomination in nominated.items() if workload.request.ready
        )
        for workload in sorted(nominated, key=lambda workload: -_gain_per_slot(workload)):
            try:
                self._advance(workload, nominated[workload], cycle.queues[workload], all_planned)
            except Exception as error:
                self._store.record_error(workload, error)

    def _advance(self, workload: Workload, nomination: Nomination, queue: Queue, all_planned: bool) -> None:
        node_table, state, now = self._cluster.node_table, workload.state, self._store.clock()
        workload.preferred = nominated = node_table.by_node_name(nomination.allocation.devices_by_node)
        if not isinstance(state, Pending):  # It is still stopping, and only keeps its place.
            return
        state.nominated_since = state.nominated_since or now
        estimate = workload.estimate
        outdated = estimate.is_stale or estimate.node_requirements != workload.node_requirements
        if outdated or is_busy(state.planning) or not workload.request.ready:
            return

        def no_fit(obstacle: Obstacle) -> None:
            state.record_no_fit(NoFit(obstacle, node_table, nomination.free, now + _NO_FIT_SECONDS))

        proposal, state.proposal = state.proposal, None
        if proposal and nomination.keeps_plan:
            if (
                slot_providers_of(proposal.plan)
                and not all_planned
                and now < proposal.planned_at + _SLOT_WAIT_SECONDS
            ):
                state.proposal = proposal
            elif obstacle := self._grant(workload, state, proposal, queue):
                no_fit(obstacle)
            return
        state.lost_devices |= proposal is not None
        offer = nominated
        if not state.lost_devices or state.strict_packing:
            nodes = nomination.offer.nonzero()[0].tolist()
            offer = {node_table.names[node]: int(nomination.offer[node]) for node in nodes}

        async def plan() -> None:
            response = await self._planner.plan_to_start(workload, nominated, offer)
            if response.plan:
                state.proposal = await self._preflight.propose(workload, response, queue)
            elif response.final:
                self._store.reject(workload, Obstacle(response.reason, response.message, final=True))
            else:
                no_fit(Obstacle(response.reason, response.message))

        state.planning = self._store.spawn(workload, plan())

    def _grant(self, workload: Workload, state: Pending, proposal: Proposal, queue: Queue) -> Obstacle | None:
        """Assumes the workload if it can. Returns an obstacle if the plan no longer fits its nodes."""
        self._store.changed.set()
        wanted, workers = proposal.plan, {pod.node for pod in proposal.plan.pods}
        free = self._slots.free_for(workload, workers)
        kept = workload.slot_reservation.providers if workload.slot_reservation else ()
        plan = self._slots.moved_to(wanted, sorted(free, key=lambda provider: provider not in kept))
        if plan is None and state.lost_slots < _MOST_REPLANS:
            state.lost_slots += 1  # The slots that are left may call for quite another plan.
            return None
        has_slots = plan is not None and slot_providers_of(plan)
        cause = None if has_slots else self._why_no_slots(workload, wanted, bool(free))
        result = self._preflight.grant(workload, proposal, plan or wanted.without_slots(), queue)
        if plan and plan.exchange.aggregators and not isinstance(result, Grant):
            cause = "their nodes or the namespace's ResourceQuota have no room for aggregators"
            result = self._preflight.grant(workload, proposal, plan.without_slots(), queue)
        if isinstance(result, Obstacle):
            return result
        if isinstance(result, QuotaShortfall):
            state.shortfall = result
        else:
            self._store.assume(workload, _explained(result, cause) if cause else result)
        return None

    def _why_no_slots(self, workload: Workload, plan: Plan, any_free: bool) -> str | None:
        """Why a job that starts without slots has none, unless it would not have used any."""
        job, workers = workload.job, {pod.node for pod in plan.pods}
        pin = job.spec.parallelism.gradient_exchange
        spans = pin == "auto" and len(workers) > 1 and not plan.sharded
        if plan.replicas == 1 or not (pin == "aggregator" or spans or slot_providers_of(plan)):
            return None
        if job.status.scheduling.has_no_aggregators(self._store.clock()):
            return "an aggregator was lost"
        if not self._slots.open_to(workload, workers):
            return "the cluster has no slot for aggregation that it can use" if pin == "aggregator" else None
        return "no slot for aggregation was free" if slot_providers_of(plan) or not any_free else None


def _explained(granted: Grant, cause: str) -> Grant:
    note = f"{ALL_REDUCE_BECAUSE} {cause}."
    others = (one for one in granted.plan.notes if not one.startswith(ALL_REDUCE_BECAUSE))
    plan = granted.plan.model_copy(update={"notes": [note, *others]})
    return replace(granted, plan=plan, without_slots=note)


def _gain_per_slot(workload: Workload) -> float:
    proposal = workload.state.proposal if isinstance(workload.state, Pending) else None
    providers = slot_providers_of(proposal.plan) if proposal else []
    return gain_of(proposal.plan) / len(providers) if proposal and providers else 0
