"""The cost of each method of gradient exchange, expressed as the link on which a ring would take as long."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autostage.api.documents.gradient_exchange import Method, Routes
from autostage.api.hardware.topology import AggregationPoint, Node
from autostage.placement.gradients.tiers import network_tiers, node_tier, phases, place_of, replica_machines
from autostage.placement.gradients.trees import trees_for
from autostage.placement.hardware.link import LOOPBACK, Link
from autostage.placement.hardware.network import (
    CostedMachine,
    Port,
    Route,
    Routing,
    StageRanks,
    Traffic,
    fastest_rate,
)

_PHASE_SECONDS = 200e-6
"""Our own Python, for each phase of a bucket."""
_AGGREGATOR_BYTES_PER_SECOND = 1e9
"""The rate at which one process receives, adds and sends on over gloo."""
_HOST_BYTES_PER_SECOND = 10e9
"""Between a GPU and pinned memory."""


class StageExchange(NamedTuple):
    """One stage's gradient exchange: the equivalent ring that is costed, and the routes for the plan."""

    route: Route
    routes: Routes = Routes()


@dataclass(frozen=True)
class StageReplicas:
    """Where one stage's replicas are, and the networks and aggregation points that they can use."""

    stage_ranks: StageRanks
    group_size: int
    """The ranks of one replica."""
    routing: Routing
    tcp: Routing
    points: Sequence[AggregationPoint]
    alone: bool
    """No stage of the plan spans nodes."""

    @property
    def machines(self) -> list[CostedMachine]:
        return replica_machines(self.stage_ranks, self.group_size)

    @property
    def nodes(self) -> list[CostedMachine]:
        return [on_node.machine for on_node in self.stage_ranks]

    @property
    def owners(self) -> int:
        """How many ranks of a node send over the network, once the node's replicas have added up."""
        return min(on_node.ranks for on_node in self.stage_ranks)

    def within_nodes(self) -> list[Traffic]:
        if not node_tier(self.machines):
            return []
        width = self.owners // self.group_size
        links = [
            (on_node, self.routing.peer(on_node, on_node.ranks))
            for on_node in self.stage_ranks
            if on_node.ranks > self.group_size
        ]
        costs: dict[Port, float] = {
            (on_node.machine, "inside"): (on_node.ranks // self.group_size + width - 2)
            / width
            / link.bytes_per_second
            for on_node, link in links
        }
        return [Traffic(costs, 2 * max(link.latency_seconds for _, link in links))]

    def as_ring(self, traffic: list[Traffic]) -> Route:
        """Returns the ring that takes as long as these phases.

        On CPUs the phases of different buckets overlap. On GPUs they share one stream.
        """
        ports = Counter[Port]()
        for phase in traffic:
            ports.update(phase.seconds_per_byte)
        on_cpus = self.nodes[0].device.is_cpu
        seconds = max(ports.values()) if on_cpus else sum(max(p.seconds_per_byte.values()) for p in traffic)
        latency = sum(phase.latency_seconds + _PHASE_SECONDS for phase in traffic)
        replicas = len(self.machines)
        rounds = 2 * (replicas - 1)
        link = Link(rounds / replicas / seconds, latency / rounds)
        return Route(link, {port: cost / seconds for port, cost in ports.items()})


def _ring(stage: StageReplicas) -> StageExchange:
    return StageExchange(stage.routing.ring(stage.stage_ranks, stage.group_size))


def _hierarchical(stage: StageReplicas) -> StageExchange:
    tiers = node_tier(stage.machines) + network_tiers(stage.machines)
    if not tiers:
        return _ring(stage)
    traffic = stage.within_nodes()
    for flows, rounds in phases(stage.nodes):
        costs, latency = stage.routing.traffic(
            {way: stage.group_size * n for way, n in flows.items()}, stage.owners
        )
        traffic.append(Traffic(costs, rounds * latency))
    return StageExchange(stage.as_ring(traffic), Routes(tiers=tiers))


def _switch(stage: StageReplicas) -> StageExchange | None:
    """Each node sends its gradients to the switches once, and receives the sum once."""
    nodes = stage.nodes
    if not all(stage.routing.network(machine).reduces_in_switch for machine in nodes):
        return None
    if len(nodes) == 1:
        return None if stage.alone else _ring(stage)
    flows = dict.fromkeys(zip(nodes, nodes[1:] + nodes[:1], strict=True), float(stage.group_size))
    costs, latency = stage.routing.traffic(flows, stage.owners)
    for inside in stage.within_nodes():  # NCCL overlaps the two.
        costs = {**costs, **inside.seconds_per_byte}
    return StageExchange(stage.as_ring([Traffic(costs, 2 * latency - _PHASE_SECONDS)]))


def _aggregator(stage: StageReplicas) -> StageExchange | None:
    if not stage.points:
        return None
    if len(stage.stage_ranks) == 1 and not stage.alone:
        return _ring(stage)
    machines, tiers = stage.machines, node_tier(stage.machines)
    senders = stage.nodes if tiers else machines
    hosts = [_host(point, stage.nodes) for point in stage.points]
    trees = trees_for([place_of(machine.node) for machine in senders], list(map(place_of, stage.points)))
    flows, added = Counter[tuple[CostedMachine, CostedMachine]](), Counter[int]()
    part = stage.group_size / len(trees)
    for tree in trees:
        inner = ((hosts[child], parent) for child, parent in tree.parents.items())
        for child, parent in (*zip(senders, tree.entries, strict=True), *inner):
            flows.update({(child, hosts[parent]): part, (hosts[parent], child): part})
            added.update({parent: part})
        added.update(dict.fromkeys(tree.parents, part))
    costs, latency = stage.tcp.traffic(flows, 1)
    costs = dict(costs)
    for index, load in added.items():
        point = stage.points[index]
        rate = min(fastest_rate(stage.tcp.network(hosts[index])) / point.slots, _AGGREGATOR_BYTES_PER_SECOND)
        costs[point.name, "slot"] = load / rate
    depth = 1 + any(tree.parents for tree in trees)
    traffic = [
        *stage.within_nodes(),
        Traffic(costs, (2 * depth + 1) * max(latency, LOOPBACK.latency_seconds)),
    ]
    if not machines[0].device.is_cpu:
        traffic.append(
            Traffic({(machines[0], "host"): 2 * stage.group_size / stage.owners / _HOST_BYTES_PER_SECOND}, 0)
        )
    if tiers:
        trees = [t.model_copy(update={"entries": [t.entries[node] for node in tiers[0]]}) for t in trees]
    return StageExchange(stage.as_ring(traffic), Routes(tiers=tiers, trees=trees))


def _host(point: AggregationPoint, workers: list[CostedMachine]) -> CostedMachine:
    """Returns the machine of an aggregation point. A point on a worker's node shares that node's network."""
    own = next((machine for machine in workers if machine.node.name == point.name), None)
    node = Node(
        name=point.name, zone=point.zone, switches=point.switches, free_devices=0, free_memory_bytes=0
    )
    return own or CostedMachine(node, workers[0].device)


METHODS: dict[Method, Callable[[StageReplicas], StageExchange | None]] = {
    "ring": _ring,
    "hierarchical": _hierarchical,
    "switch": _switch,
    "aggregator": _aggregator,
}
"""Each returns None if the stage's nodes do not offer that method."""
