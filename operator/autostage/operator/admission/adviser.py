"""Puts admission's questions to the planner, each with the nodes that it needs."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from weakref import WeakValueDictionary

from autostage.api.hardware.cuda_build import CudaBuild
from autostage.api.hardware.topology import Topology
from autostage.operator.accounting.cluster_state import Books
from autostage.operator.admission.slots import Slots
from autostage.operator.admission.ticket import Ticket
from autostage.operator.core.objects import Key
from autostage.operator.core.requests import gpu_resource, node_of
from autostage.operator.nodes.slots import Place, offering, places_of
from autostage.operator.planning.eligible_nodes import Reach
from autostage.operator.planning.fair_semaphore import Turns
from autostage.operator.planning.pool import Pool, StoredGraph
from autostage.operator.planning.process import Answer, Evidence, Question
from autostage.operator.planning.scaling_curve import Outlook, Speed, for_a_start, for_planner, survey
from autostage.operator.planning.shortlist import anonymous, renamed, shortlist

ReadGraph = Callable[[Key, str], Awaitable[str]]
"""Takes the report that holds it, and its digest."""

_TRACE = Speed(devices=1, step_seconds=1, product=None, host_bytes=2**29, grain=1)


class Adviser:
    def __init__(self, books: Books, slots: Slots, pool: Pool, read_graph: ReadGraph) -> None:
        self._books, self._slots, self._pool, self._read_graph = books, slots, pool, read_graph
        self._reaches = WeakValueDictionary[object, Reach]()
        self._reading_nodes = Turns(1)

    def basis(self, ticket: Ticket) -> object:
        """What the job's reach depends on."""
        users = self._books.claim_users(ticket.job, ticket.request.claims or ())
        return self._books.floor, ticket.needs, frozenset(map(node_of, users))

    async def outlook(self, ticket: Ticket) -> Outlook:
        request, job, old = ticket.request, ticket.job, None if ticket.outlook_is_stale else ticket.outlook
        ticket.build = build = await self._build(ticket)
        idle = partial(self._idle_nodes, ticket)
        if (reach := self._reaches.get((self.basis(ticket), repr(build)))) is None:
            await self._reading_nodes.take(job.namespace)
            try:
                basis = self.basis(ticket), repr(build)
                reach = self._reaches[basis] = self._reaches.get(basis) or Reach(idle(), job.spec.max_devices)
                await asyncio.sleep(0)
            finally:
                self._reading_nodes.give_back(job.namespace)
        if not request.graph_digest:
            return Outlook(reach, request.corrections, (_TRACE,))
        if old and old.sampled and (old.reach.sample, old.reach.samples) == (reach.sample, reach.samples):
            return Outlook(reach, old.corrections, old.speeds, old.obstacle)
        return await survey(partial(self._ask, ticket), ticket.spec, request.corrections, reach, idle)

    async def plan_to_start(
        self, ticket: Ticket, seats: Mapping[str, int], offer: Mapping[str, int]
    ) -> Answer:
        """On as many devices as the `seats` have, out of the `offer`."""
        assert ticket.outlook
        devices, sites = sum(seats.values()), ticket.outlook.reach.sites
        offer = {name: count for name, count in offer.items() if name in sites}
        few = self._topology(ticket, {name: offer[name] for name in shortlist(offer, devices, sites, seats)})
        answer = await self._ask_anonymously(ticket, few, devices)
        if answer.plan or answer.final:
            return answer
        return await self._ask(ticket, self._question(ticket, self._topology(ticket, offer), devices))

    async def plan_to_grow(
        self, ticket: Ticket, seats: Mapping[str, int], places: Sequence[Place] | None = None
    ) -> Answer:
        """With a slot at each of the `places`, or else with those that are free or its own."""
        topology = self._topology(ticket, seats, idle=True, places=places)
        return await self._ask_anonymously(ticket, topology, sum(seats.values()))

    async def plan_to_rebalance(self, ticket: Ticket, seats: Mapping[str, int], evidence: Evidence) -> Answer:
        """With the slots that it has, by which the running plan is costed too."""
        own = places_of(ticket.job.status.plan) if ticket.job.status.plan else []
        topology = self._topology(ticket, seats, idle=True, places=own)
        question = self._question(ticket, topology, sum(seats.values()))
        return await self._ask(ticket, question.model_copy(update={"evidence": evidence}))

    async def _build(self, ticket: Ticket) -> CudaBuild | None:
        """Only a planner's process may unpack a tenant's graph. If it cannot, the survey says why."""
        job, graph = ticket.job, ticket.request.graph_digest
        if (
            job.spec.devices.type != "gpu"
            or not graph
            or not gpu_resource(job.spec).startswith("nvidia.com/")
        ):
            return None
        if not ticket.outlook_is_stale and ticket.outlook and ticket.outlook.speeds:
            return ticket.build
        nowhere, spec = Topology(device_type="gpu", nodes=[]), for_planner(job.spec, job.spec.max_devices)
        question = Question(topology=nowhere, spec=spec, hurried=True, build_only=True)
        return (await self._ask(ticket, question)).build

    async def _ask(self, ticket: Ticket, question: Question) -> Answer:
        job, digest = ticket.job, ticket.request.graph_digest
        graph = StoredGraph(digest, partial(self._read_graph, (job.namespace, job.report_name), digest))
        return await self._pool.ask(job.namespace, graph, question)

    def _idle_nodes(self, ticket: Ticket) -> Topology:
        """Where large pods are refused, the job takes no more of a node than one pod may hold, if it can."""
        spec, claims = ticket.spec, ticket.request.claims or ()
        topology = self._books.topology(ticket.job, spec, claims, idle=True, build=ticket.build)
        if most := ticket.mutations and ticket.mutations.pod_devices:
            sizes = [min(node.free_devices, most) for node in topology.nodes]
            if (max(sizes, default=0) if topology.single_node else sum(sizes)) >= spec.min_devices:
                for node, size in zip(topology.nodes, sizes, strict=True):
                    node.free_devices = size
        return topology

    async def _ask_anonymously(self, ticket: Ticket, topology: Topology, devices: int) -> Answer:
        topology, names = anonymous(topology, devices)
        answer = await self._ask(ticket, self._question(ticket, topology, devices))
        return answer.model_copy(update={"plan": answer.plan and renamed(answer.plan, names)})

    def _topology(
        self,
        ticket: Ticket,
        offer: Mapping[str, int],
        idle: bool = False,
        places: Sequence[Place] | None = None,
    ) -> Topology:
        """Its nodes are in the offer's order, which decides between equals."""
        claims = ticket.request.claims or ()
        topology = self._books.topology(ticket.job, ticket.spec, claims, offer, idle, ticket.build)
        nodes = {node.name: node for node in topology.nodes}
        topology.nodes = [nodes[name] for name in offer if name in nodes]
        for node in topology.nodes:
            node.free_devices = min(node.free_devices, offer[node.name])
        declared = self._books.slots
        places = self._slots.free_for(ticket, nodes) if places is None else places
        slots = {place: declared[place] for place in places if place in declared}
        return offering(topology, slots, self._books.floor.by_name)

    def _question(self, ticket: Ticket, topology: Topology, devices: int) -> Question:
        request = ticket.request
        return Question(
            topology=topology,
            spec=for_a_start(ticket.spec, devices),
            corrections=ticket.outlook.corrections if ticket.outlook else request.corrections,
        )
