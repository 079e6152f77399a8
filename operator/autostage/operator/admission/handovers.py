"""Passes slots to running jobs that gain from them: free ones, and those of jobs that gain far less.

The job that is to have them trains on until they are really free. If the operator restarts in between,
whoever asks next gets them, and no step is lost.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from autostage.api.documents.plan import Plan
from autostage.api.encoding.units import format_seconds
from autostage.operator.accounting.cluster_state import Books
from autostage.operator.admission.adviser import Adviser
from autostage.operator.admission.clearance import Clearance
from autostage.operator.admission.desk import Desk
from autostage.operator.admission.scene import Scene
from autostage.operator.admission.slots import Slots, Takers, gain_of
from autostage.operator.admission.ticket import Earmark, Ticket
from autostage.operator.core.settings import Sharing
from autostage.operator.core.verdicts import Interruption
from autostage.operator.nodes.slots import Place, places_of
from autostage.operator.scheduler.sizing import repays, steps_in_sight
from autostage.operator.scheduler.snapshot import Gang
from autostage.operator.specs.aggregators import aggregator_pods

_MARGIN = 2
"""A job takes slots from others if it gains this many times as much. So they never pass back."""
_RETRY_SECONDS = 3600
"""A job that was restarted for slots may still not get them, as when their nodes fill up meanwhile."""
_PLANNING_SECONDS = 120
_PATIENCE_SECONDS = 60
"""Those whose gain is known wait this long for the others', so that the greatest goes first."""
_LONGEST_RESTART_SECONDS = 180
_KEPT_WISHES = 8


@dataclass
class _Bid:
    gang: Gang
    plan: Plan
    gain: float
    losers: Collection[Gang]


class Handovers:
    def __init__(
        self, desk: Desk, books: Books, slots: Slots, adviser: Adviser, clearance: Clearance, sharing: Sharing
    ) -> None:
        self._desk, self._books, self._slots, self._adviser = desk, books, slots, adviser
        self._clearance, self._sharing = clearance, sharing
        self._asking: Ticket | None = None
        self._all_known = desk.clock()

    def carry_out(self, scene: Scene, changing: Collection[Gang]) -> None:
        if not self._books.slots:
            return
        now = self._desk.clock()
        takers, holders, bidders = self._slots.takers(), dict[Gang, float](), list[Gang]()
        for gang, ticket in scene.tickets.items():
            plan = ticket.job.status.plan
            if not (plan and ticket.request.admitted and ticket.holds and gang.lot) or gang in changing:
                continue
            if not (gang.options and gang.resumable and now >= gang.settled):
                continue
            if places_of(plan):
                if not gang.is_nearly_done(gang.lot.step_seconds):
                    holders[gang] = gain_of(plan)
            elif ticket.earmark and now < ticket.earmark.until:
                self._collect(scene, ticket, takers)
            elif plan.devices > 1 and now >= ticket.next_bid and not ticket.outlook_is_stale:
                bidders.append(gang)
        bids = [bid for gang in bidders for bid in self._bids(gang, scene.tickets[gang], takers, holders)]
        if self._asking is None:
            self._all_known = now
        if bids and (self._asking is None or now >= self._all_known + _PATIENCE_SECONDS):
            self._award(
                scene, max(bids, key=lambda bid: bid.gain - sum(map(holders.__getitem__, bid.losers)))
            )

    def turn_ends(self, ticket: Ticket) -> None:
        """A job that is resized keeps its slots, since the new size was costed with them."""
        verdict, plan = ticket.turn.verdict, ticket.job.status.plan
        if not (isinstance(verdict, Interruption) and plan):
            return
        if verdict.cause == "evict":
            ticket.earmark = None
        elif verdict.cause in ("grow", "shrink", "rebalance") and places_of(plan):
            ticket.earmark = Earmark(places_of(plan), self._kept_until(ticket))

    def _kept_until(self, stopping: Ticket) -> float:
        return self._desk.clock() + self._sharing.stop_wait_seconds(stopping.job.raw) + _PLANNING_SECONDS

    def _bids(self, gang: Gang, ticket: Ticket, takers: Takers, holders: dict[Gang, float]) -> Iterator[_Bid]:
        """On the free slots, and on those together with the ones that it might take."""
        assert ticket.job.status.plan
        seats = ticket.job.status.plan.devices_by_node
        places = self._slots.open_to(ticket, seats)
        if (best := self._wish(gang, ticket, places)) is None:
            return
        free, ceiling = self._slots.free_for(ticket, seats, takers), _gain(gang, best) / _MARGIN
        cheapest: dict[Place, Gang] = {}
        for holder in sorted((one for one in holders if holders[one] <= ceiling), key=holders.__getitem__):
            for place in places:
                taken = takers.get(place, set())
                if holder.name in taken and len(taken) == self._books.slots[place]:
                    cheapest.setdefault(place, holder)
        for offer in (free, [*free, *cheapest]) if cheapest else (free,):
            wish = self._slots.moved_to(best, offer) or self._wish(gang, ticket, offer)
            if plan := wish and self._slots.moved_to(wish, offer):
                losers = {cheapest[place] for place in places_of(plan) if place in cheapest}
                losses = {loser: holders[loser] for loser in losers}
                if _outweighs(gang, plan, losses) and self._is_within_quota(ticket, plan):
                    yield _Bid(gang, plan, _gain(gang, plan), losers)

    def _is_within_quota(self, ticket: Ticket, plan: Plan) -> bool:
        pods = aggregator_pods(ticket.job, "", ticket.request.attempt, plan)
        return self._books.quotas.short_for(ticket.job.namespace, pods) is None

    def _wish(self, gang: Gang, ticket: Ticket, places: Sequence[Place]) -> Plan | None:
        """A plan on its own devices that repays a restart with these slots, once the planner has answered."""
        wishes, key = ticket.turn.wishes, frozenset(places)
        if places and key not in wishes and self._asking is None:  # Starts need the planners more.
            self._asking = ticket
            self._desk.spawn(ticket, self._ask(ticket, places))
        plan = wishes.get(key)
        assert gang.lot
        return plan if plan and repays(gang, gang.lot.step_seconds, plan.step_seconds) else None

    async def _ask(self, ticket: Ticket, places: Sequence[Place]) -> None:
        wishes, present, plan = ticket.turn.wishes, ticket.job.status.plan, None
        try:
            assert present
            plan = (await self._adviser.plan_to_grow(ticket, present.devices_by_node, sorted(places))).plan
        finally:
            self._asking = None
            # The first is for all places, and is looked up in each pass.
            for old in list(wishes)[1 : 1 - _KEPT_WISHES]:
                del wishes[old]
            wishes[frozenset(places)] = plan if plan and places_of(plan) else None

    def _award(self, scene: Scene, bid: _Bid) -> None:
        ticket, now = scene.tickets[bid.gang], self._desk.clock()
        if not self._may_restart(scene, *map(scene.tickets.__getitem__, (bid.gang, *bid.losers))):
            return
        until = max(self._kept_until(one) for one in (ticket, *(scene.tickets[g] for g in bid.losers)))
        ticket.earmark = Earmark(places_of(bid.plan), until, bid.plan.step_seconds)
        ticket.next_bid = now + _RETRY_SECONDS
        for loser in bid.losers:
            message = "it gives its slots for aggregation to a job that gains far more from them"
            self._restart(scene.tickets[loser], Interruption("yield_slots", message))
        self._desk.changed.set()

    def _collect(self, scene: Scene, ticket: Ticket, takers: Takers) -> None:
        earmark, plan = ticket.earmark, ticket.job.status.plan
        assert earmark and plan
        free = set(earmark.places) <= set(self._slots.free_for(ticket, plan.devices_by_node, takers))
        if earmark.step_seconds and free and self._may_restart(scene, ticket):
            ticket.earmark = earmark._replace(until=self._kept_until(ticket))
            message = f"it can have slots for aggregation, at {format_seconds(earmark.step_seconds)} a step"
            self._restart(ticket, Interruption("take_slots", message))

    def _may_restart(self, scene: Scene, *tickets: Ticket) -> bool:
        seats = ((one, dict(plan.devices_by_node)) for one in tickets if (plan := one.job.status.plan))
        cleared = [self._clearance.to_resize(one, where, scene.queues[one]) for one, where in seats]
        return all(cleared)

    def _restart(self, ticket: Ticket, order: Interruption) -> None:
        assert ticket.job.status.plan
        ticket.hint = dict(ticket.job.status.plan.devices_by_node)
        self._desk.decide(ticket, order)
        self._desk.changed.set()


def _gain(gang: Gang, plan: Plan) -> float:
    """As `gain_of`, against the plan that is running."""
    assert gang.lot
    return gang.lot.devices * (1 - plan.step_seconds / gang.lot.step_seconds)


def _outweighs(gang: Gang, plan: Plan, losses: dict[Gang, float]) -> bool:
    """In the time of devices, for which every restart is counted too."""
    assert gang.lot
    gain, loss = _gain(gang, plan), sum(max(one, 0) for one in losses.values())
    seconds = steps_in_sight(gang, gang.lot.step_seconds) * gang.lot.step_seconds
    # A holder must not keep its slots by having been slow to start.
    longest = max(gang.restart_seconds, _LONGEST_RESTART_SECONDS)
    restarts = sum(one.lot.devices * min(one.restart_seconds, longest) for one in (gang, *losses) if one.lot)
    return gain >= _MARGIN * loss and (gain - loss) * seconds > restarts
