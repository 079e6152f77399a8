"""Gives aggregation slots to running jobs that gain from them: free ones, and those of jobs that gain less.

The job that is to get them trains on until they are really free. If the operator restarts in between,
whoever asks next gets them, and no step is lost.
"""

import asyncio
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from autostage.api.documents.plan import Plan
from autostage.api.encoding.units import format_seconds
from autostage.operator.accounting.cluster_state import ClusterState
from autostage.operator.admission.checks.preflight import Preflight
from autostage.operator.admission.slot_usage import JobsBySlot, SlotUsage, gain_of
from autostage.operator.admission.snapshot_builder import Cycle
from autostage.operator.admission.workload_planner import WorkloadPlanner
from autostage.operator.admission.workloads.states import Running, is_busy
from autostage.operator.admission.workloads.store import WorkloadStore
from autostage.operator.admission.workloads.workload import SlotReservation, Workload
from autostage.operator.core.settings import SchedulingSettings
from autostage.operator.core.verdicts import Interruption
from autostage.operator.nodes.slots import SlotProvider, slot_providers_of
from autostage.operator.scheduler.sizing import repays, steps_in_sight
from autostage.operator.scheduler.snapshot import Gang
from autostage.operator.specs.aggregators import aggregator_pods

_MARGIN = 2
"""A job takes slots from others only if it gains this many times as much, so they never pass back."""
_RETRY_SECONDS = 3600
"""The pause after a bid. A restarted job may still get no slots, if their nodes fill up meanwhile."""
_PLANNING_SECONDS = 120
_PATIENCE_SECONDS = 60
"""Known bids wait this long for those that are still being planned, so that the best one wins."""
_LONGEST_RESTART_SECONDS = 180
_KEPT_PLANS = 8


@dataclass
class _Bid:
    """A plan with slots for a running gang, and the gangs that would lose theirs."""

    gang: Gang
    plan: Plan
    gain: float
    losers: Collection[Gang]


class SlotReassigner:
    """Collects bids from running jobs without slots, and awards at most one in each cycle."""

    def __init__(
        self,
        store: WorkloadStore,
        cluster: ClusterState,
        slots: SlotUsage,
        planner: WorkloadPlanner,
        preflight: Preflight,
        settings: SchedulingSettings,
    ) -> None:
        self._store, self._cluster, self._slots, self._planner = store, cluster, slots, planner
        self._preflight, self._settings = preflight, settings
        self._planning: asyncio.Task[None] | None = None
        self._all_known = store.clock()

    def apply(self, cycle: Cycle, changing: Collection[Gang]) -> None:
        if not self._cluster.slots:
            return
        now = self._store.clock()
        claimants, holders, bidders = self._slots.claimants(), dict[Gang, float](), list[Gang]()
        for gang, workload in cycle.workloads.items():
            plan = workload.job.status.plan
            if not (plan and isinstance(workload.state, Running) and gang.allocation) or gang in changing:
                continue
            if not (gang.options and gang.resumable and now >= gang.interruptible_at):
                continue
            if slot_providers_of(plan):
                if not gang.is_nearly_done(gang.allocation.step_seconds):
                    holders[gang] = gain_of(plan)
            elif workload.slot_reservation and now < workload.slot_reservation.until:
                self._claim_reserved(cycle, workload, claimants)
            elif plan.devices > 1 and now >= workload.next_slot_bid and not workload.estimate.is_stale:
                bidders.append(gang)
        bids = [
            bid for gang in bidders for bid in self._bids(gang, cycle.workloads[gang], claimants, holders)
        ]
        if not is_busy(self._planning):
            self._all_known = now
        if bids and (not is_busy(self._planning) or now >= self._all_known + _PATIENCE_SECONDS):
            self._award(
                cycle, max(bids, key=lambda bid: bid.gain - sum(map(holders.__getitem__, bid.losers)))
            )

    def carry_over_slots(self, workload: Workload) -> None:
        """Reserves a resized job's slots for its next attempt, since the new size was costed with them."""
        verdict, plan = workload.state.verdict, workload.job.status.plan
        if not (isinstance(verdict, Interruption) and plan):
            return
        if verdict.cause == "evict":
            workload.slot_reservation = None
        elif verdict.cause in ("grow", "shrink", "rebalance") and slot_providers_of(plan):
            workload.slot_reservation = SlotReservation(slot_providers_of(plan), self._kept_until(workload))

    def _kept_until(self, stopping: Workload) -> float:
        return self._store.clock() + self._settings.stop_wait_seconds(stopping.job.raw) + _PLANNING_SECONDS

    def _bids(
        self, gang: Gang, workload: Workload, claimants: JobsBySlot, holders: dict[Gang, float]
    ) -> Iterator[_Bid]:
        """Yields a bid for the free slots, and one for those together with the slots that it might take."""
        assert workload.job.status.plan
        devices_by_node = workload.job.status.plan.devices_by_node
        providers = self._slots.open_to(workload, devices_by_node)
        if (best := self._plan_with_slots(gang, workload, providers)) is None:
            return
        free, most_loss = (
            self._slots.free_for(workload, devices_by_node, claimants),
            _gain(gang, best) / _MARGIN,
        )
        cheapest: dict[SlotProvider, Gang] = {}
        for holder in sorted((one for one in holders if holders[one] <= most_loss), key=holders.__getitem__):
            for provider in providers:
                taken = claimants.get(provider, set())
                if holder.name in taken and len(taken) == self._cluster.slots[provider]:
                    cheapest.setdefault(provider, holder)
        for offer in (free, [*free, *cheapest]) if cheapest else (free,):
            candidate = self._slots.moved_to(best, offer) or self._plan_with_slots(gang, workload, offer)
            if plan := candidate and self._slots.moved_to(candidate, offer):
                losers = {cheapest[provider] for provider in slot_providers_of(plan) if provider in cheapest}
                losses = {loser: holders[loser] for loser in losers}
                if _outweighs(gang, plan, losses) and self._is_within_quota(workload, plan):
                    yield _Bid(gang, plan, _gain(gang, plan), losers)

    def _is_within_quota(self, workload: Workload, plan: Plan) -> bool:
        pods = aggregator_pods(workload.job, "", workload.request.attempt, plan)
        return self._cluster.quotas.short_for(workload.job.namespace, pods) is None

    def _plan_with_slots(
        self, gang: Gang, workload: Workload, providers: Sequence[SlotProvider]
    ) -> Plan | None:
        """Returns a plan with these slots, if one repays a restart. It is None until the planner answers."""
        slot_plans, key = workload.state_as(Running).slot_plans, frozenset(providers)
        # One request at a time, since jobs that wait to start need the planners more.
        if providers and key not in slot_plans and not is_busy(self._planning):
            self._planning = self._store.spawn(workload, self._ask(workload, slot_plans, providers))
        plan = slot_plans.get(key)
        assert gang.allocation
        return plan if plan and repays(gang, gang.allocation.step_seconds, plan.step_seconds) else None

    async def _ask(
        self,
        workload: Workload,
        slot_plans: dict[frozenset[SlotProvider], Plan | None],
        providers: Sequence[SlotProvider],
    ) -> None:
        present, plan = workload.job.status.plan, None
        try:
            assert present
            plan = (
                await self._planner.plan_to_grow(workload, present.devices_by_node, sorted(providers))
            ).plan
        finally:
            # The oldest entry is for all providers and is read in every cycle, so it stays.
            for old in list(slot_plans)[1 : 1 - _KEPT_PLANS]:
                del slot_plans[old]
            slot_plans[frozenset(providers)] = plan if plan and slot_providers_of(plan) else None

    def _award(self, cycle: Cycle, bid: _Bid) -> None:
        workload, now = cycle.workloads[bid.gang], self._store.clock()
        if not self._may_restart(cycle, *map(cycle.workloads.__getitem__, (bid.gang, *bid.losers))):
            return
        until = max(self._kept_until(one) for one in (workload, *(cycle.workloads[g] for g in bid.losers)))
        workload.slot_reservation = SlotReservation(slot_providers_of(bid.plan), until, bid.plan.step_seconds)
        workload.next_slot_bid = now + _RETRY_SECONDS
        for loser in bid.losers:
            message = "it gives its slots for aggregation to a job that gains far more from them"
            self._restart(cycle.workloads[loser], Interruption("yield_slots", message))
        self._store.changed.set()

    def _claim_reserved(self, cycle: Cycle, workload: Workload, claimants: JobsBySlot) -> None:
        """Restarts a job that was awarded slots, once they are all free."""
        reservation, plan = workload.slot_reservation, workload.job.status.plan
        assert reservation and plan
        free = set(reservation.providers) <= set(
            self._slots.free_for(workload, plan.devices_by_node, claimants)
        )
        if reservation.step_seconds and free and self._may_restart(cycle, workload):
            workload.slot_reservation = reservation._replace(until=self._kept_until(workload))
            step = format_seconds(reservation.step_seconds)
            message = f"it can have slots for aggregation, at {step} a step"
            self._restart(workload, Interruption("take_slots", message))

    def _may_restart(self, cycle: Cycle, *workloads: Workload) -> bool:
        targets = ((one, dict(plan.devices_by_node)) for one in workloads if (plan := one.job.status.plan))
        checks = [self._preflight.may_resize(one, where, cycle.queues[one]) for one, where in targets]
        return all(checks)

    def _restart(self, workload: Workload, order: Interruption) -> None:
        assert workload.job.status.plan
        self._store.interrupt(workload, order, workload.job.status.plan.devices_by_node)


def _gain(gang: Gang, plan: Plan) -> float:
    """Returns how many devices' worth of time the plan saves over the running one, as `gain_of` does."""
    assert gang.allocation
    return gang.allocation.devices * (1 - plan.step_seconds / gang.allocation.step_seconds)


def _outweighs(gang: Gang, plan: Plan, losses: dict[Gang, float]) -> bool:
    """Whether the gain exceeds the others' losses and all the restarts, in device-seconds."""
    assert gang.allocation
    gain, loss = _gain(gang, plan), sum(max(one, 0) for one in losses.values())
    seconds = steps_in_sight(gang, gang.allocation.step_seconds) * gang.allocation.step_seconds
    # A holder must not keep its slots by having been slow to start.
    longest = max(gang.restart_seconds, _LONGEST_RESTART_SECONDS)
    restarts = sum(
        one.allocation.devices * min(one.restart_seconds, longest)
        for one in (gang, *losses)
        if one.allocation
    )
    return gain >= _MARGIN * loss and (gain - loss) * seconds > restarts
