"""Builds the planner's requests for a workload, each with only the nodes that it needs."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from weakref import WeakValueDictionary

from autostage.api.hardware.cuda_build import CudaBuild
from autostage.api.hardware.topology import Topology
from autostage.operator.accounting.cluster_state import ClusterState
from autostage.operator.admission.slot_usage import SlotUsage
from autostage.operator.admission.workloads.workload import Workload
from autostage.operator.core.objects import Key
from autostage.operator.core.requests import gpu_resource, node_of
from autostage.operator.nodes.slots import SlotProvider, offering, slot_providers_of
from autostage.operator.planning.eligible_nodes import EligibleNodes
from autostage.operator.planning.fair_semaphore import FairSemaphore
from autostage.operator.planning.pool import PlannerPool, StoredGraph
from autostage.operator.planning.process import MeasuredStages, PlanRequest, PlanResponse
from autostage.operator.planning.request_spec import spec_for_attempt, spec_for_estimate
from autostage.operator.planning.scaling_curve import ScalingCurve, SizeEstimate, estimate_curve
from autostage.operator.planning.shortlist import anonymous, renamed, shortlist

ReadGraph = Callable[[Key, str], Awaitable[str]]
"""Reads a packed graph, given the key of the report that holds it and its digest."""

_TRACE = SizeEstimate(devices=1, step_seconds=1, product=None, host_bytes=2**29, node_multiple=1)


class WorkloadPlanner:
    """Plans workloads through the pool. Requests leave out node names, so that similar jobs share answers."""

    def __init__(
        self, cluster: ClusterState, slots: SlotUsage, pool: PlannerPool, read_graph: ReadGraph
    ) -> None:
        self._cluster, self._slots, self._pool, self._read_graph = cluster, slots, pool, read_graph
        self._eligible_nodes = WeakValueDictionary[object, EligibleNodes]()
        self._reading_nodes = FairSemaphore(1)

    def basis(self, workload: Workload) -> object:
        """Returns all that the workload's eligible nodes depend on, for comparing and as a cache key."""
        users = self._cluster.claim_users(workload.job, workload.request.claims or ())
        return self._cluster.node_table, workload.node_requirements, frozenset(map(node_of, users))

    async def curve(self, workload: Workload) -> ScalingCurve:
        """Estimates the scaling curve, or reuses the old one if the sampled nodes have not changed."""
        wanted, job, old = (
            workload.request,
            workload.job,
            None if workload.estimate.is_stale else workload.curve,
        )
        workload.estimate.build = build = await self._read_cuda_build(workload)
        idle = partial(self._idle_nodes, workload)
        if (eligible := self._eligible_nodes.get((self.basis(workload), repr(build)))) is None:
            await self._reading_nodes.acquire(job.namespace)
            try:
                basis = self.basis(workload), repr(build)
                eligible = self._eligible_nodes[basis] = self._eligible_nodes.get(basis) or EligibleNodes(
                    idle(), job.spec.max_devices
                )
                await asyncio.sleep(0)
            finally:
                self._reading_nodes.release(job.namespace)
        if not wanted.graph_digest:
            return ScalingCurve(eligible, wanted.corrections, (_TRACE,))
        if (
            old
            and old.sampled
            and (old.eligible.sample, old.eligible.samples) == (eligible.sample, eligible.samples)
        ):
            return ScalingCurve(eligible, old.corrections, old.points, old.obstacle)
        return await estimate_curve(
            partial(self._ask, workload), workload.spec, wanted.corrections, eligible, idle
        )

    async def plan_to_start(
        self, workload: Workload, devices_by_node: Mapping[str, int], offer: Mapping[str, int]
    ) -> PlanResponse:
        """Plans on as many devices as were nominated, choosing among those of the `offer`."""
        assert workload.curve
        devices, summaries = sum(devices_by_node.values()), workload.curve.eligible.summaries
        offer = {name: count for name, count in offer.items() if name in summaries}
        few = self._topology(
            workload, {name: offer[name] for name in shortlist(offer, devices, summaries, devices_by_node)}
        )
        response = await self._ask_anonymously(workload, few, devices)
        if response.plan or response.final:
            return response
        return await self._ask(workload, self._request(workload, self._topology(workload, offer), devices))

    async def plan_to_grow(
        self,
        workload: Workload,
        devices_by_node: Mapping[str, int],
        providers: Sequence[SlotProvider] | None = None,
    ) -> PlanResponse:
        """Plans as if those devices were idle, with slots at `providers`, or else free ones and its own."""
        topology = self._topology(workload, devices_by_node, idle=True, providers=providers)
        return await self._ask_anonymously(workload, topology, sum(devices_by_node.values()))

    async def plan_to_rebalance(
        self, workload: Workload, devices_by_node: Mapping[str, int], measured: MeasuredStages
    ) -> PlanResponse:
        """Plans with measured stage times, on the slots that the job has, as the running plan is costed."""
        own = slot_providers_of(workload.job.status.plan) if workload.job.status.plan else []
        topology = self._topology(workload, devices_by_node, idle=True, providers=own)
        request = self._request(workload, topology, sum(devices_by_node.values()))
        return await self._ask(workload, request.model_copy(update={"measured": measured}))

    async def _read_cuda_build(self, workload: Workload) -> CudaBuild | None:
        """Returns the CUDA build in the graph, which only a planner process may unpack.

        If that fails it returns None, and the curve's estimate reports why.
        """
        job, graph = workload.job, workload.request.graph_digest
        if (
            job.spec.devices.type != "gpu"
            or not graph
            or not gpu_resource(job.spec).startswith("nvidia.com/")
        ):
            return None
        if not workload.estimate.is_stale and workload.curve and workload.curve.points:
            return workload.estimate.build
        no_nodes = Topology(device_type="gpu", nodes=[])
        spec = spec_for_estimate(job.spec, job.spec.max_devices)
        request = PlanRequest(topology=no_nodes, spec=spec, hurried=True, build_only=True)
        return (await self._ask(workload, request)).build

    async def _ask(self, workload: Workload, request: PlanRequest) -> PlanResponse:
        job, digest = workload.job, workload.request.graph_digest
        graph = StoredGraph(digest, partial(self._read_graph, (job.namespace, job.report_name), digest))
        return await self._pool.ask(job.namespace, graph, request)

    def _idle_nodes(self, workload: Workload) -> Topology:
        """Returns the usable nodes as if idle. Where large pods are refused, each offers one pod's devices.

        That cap is dropped if it would leave the job too few.
        """
        spec, claims = workload.spec, workload.request.claims or ()
        topology = self._cluster.topology(
            workload.job, spec, claims, idle=True, build=workload.estimate.build
        )
        if most := workload.sample.mutations and workload.sample.mutations.pod_devices:
            sizes = [min(node.free_devices, most) for node in topology.nodes]
            if (max(sizes, default=0) if topology.single_node else sum(sizes)) >= spec.min_devices:
                for node, size in zip(topology.nodes, sizes, strict=True):
                    node.free_devices = size
        return topology

    async def _ask_anonymously(self, workload: Workload, topology: Topology, devices: int) -> PlanResponse:
        topology, names = anonymous(topology, devices)
        response = await self._ask(workload, self._request(workload, topology, devices))
        return response.model_copy(update={"plan": response.plan and renamed(response.plan, names)})

    def _topology(
        self,
        workload: Workload,
        offer: Mapping[str, int],
        idle: bool = False,
        providers: Sequence[SlotProvider] | None = None,
    ) -> Topology:
        """Returns the offered nodes in the offer's order, which breaks the planner's ties."""
        claims = workload.request.claims or ()
        topology = self._cluster.topology(
            workload.job, workload.spec, claims, offer, idle, workload.estimate.build
        )
        nodes = {node.name: node for node in topology.nodes}
        topology.nodes = [nodes[name] for name in offer if name in nodes]
        for node in topology.nodes:
            node.free_devices = min(node.free_devices, offer[node.name])
        declared = self._cluster.slots
        providers = self._slots.free_for(workload, nodes) if providers is None else providers
        slots = {provider: declared[provider] for provider in providers if provider in declared}
        return offering(topology, slots, self._cluster.node_table.by_name)

    def _request(self, workload: Workload, topology: Topology, devices: int) -> PlanRequest:
        wanted = workload.request
        return PlanRequest(
            topology=topology,
            spec=spec_for_attempt(workload.spec, devices),
            corrections=workload.curve.corrections if workload.curve else wanted.corrections,
        )
