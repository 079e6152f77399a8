"""The routes between ranks: inside a pod, between the pods of a node, and over the network."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, permutations, zip_longest
from typing import Any, Literal, NamedTuple

from autostage.api.hardware.topology import BYTES_PER_GIGABIT, Network, Node, Topology
from autostage.placement.hardware.device import Device
from autostage.placement.hardware.link import LOOPBACK, Link, link_of
from autostage.placement.hardware.peers import peer_link

_LATENCY_PER_TIER = 0.5
"""Each wider tier of switches adds this much of the latency within a rack."""


@dataclass(eq=False, frozen=True)
class CostedMachine:
    """A node together with the `Device` that its GPUs or cores are costed as."""

    node: Node
    device: Device

    @property
    def profile(self) -> str | None:
        return self.node.network.profile if self.node.network and not self.device.is_cpu else None


class NodeRanks(NamedTuple):
    """The ranks of one stage on one node."""

    machine: CostedMachine
    ranks: int
    pod_ranks: int
    """More than `ranks` if the pod holds other stages too."""


StageRanks = tuple[NodeRanks, ...]
Pattern = Literal["collective", "neighbours", "all-to-all"]
"""How a group's ranks send: in NCCL's rings, each to the next one, or each to all."""


Flows = Mapping[tuple[CostedMachine, CostedMachine], float]
"""How many copies of something go from one node to another."""
Port = tuple[Hashable, str]
"""Something that traffic shares, such as a node's interfaces or a rack's uplink, and a direction."""


class Traffic(NamedTuple):
    """The load that some flows put on the network."""

    seconds_per_byte: Mapping[Port, float]
    """How long each port is busy."""
    latency_seconds: float


class Route(NamedTuple):
    """The link that a stage's traffic gets, and the ports that it loads."""

    link: Link
    """What the slowest rank gets while all ranks of the stage send at once."""
    ports: Mapping[Port, float]
    """The part of each interface's capacity that this takes."""


def fastest_rate(network: Network) -> float:
    """Bytes per second through all of a node's interfaces."""
    return network.gigabits_per_second * network.interfaces * BYTES_PER_GIGABIT


class Routing:
    """Computes and caches routes, either over the nodes' network profile or over plain TCP."""

    def __init__(self, topology: Topology, with_profile: bool) -> None:
        self._topology, self._with_profile = topology, with_profile
        self._hops: dict[tuple[StageRanks, StageRanks], Route] = {}
        self._rings: dict[tuple[StageRanks, int], Route] = {}
        self._subgroups: dict[tuple[StageRanks, int, int, int, Pattern], Link] = {}
        self._peers: dict[tuple[CostedMachine, int, int], Link] = {}

    def group_link(self, stage_ranks: StageRanks, group_size: int) -> Link:
        return (
            _worst([self.peer(on_node, group_size) for on_node in stage_ranks])
            if group_size > 1
            else LOOPBACK
        )

    def hop(self, senders: StageRanks, receivers: StageRanks) -> Route:
        """Returns the route on which each rank of one stage sends to the rank at its position in another."""
        if (senders, receivers) not in self._hops:
            ends = (
                [on_node for on_node in stage_ranks for _ in range(on_node.ranks)]
                for stage_ranks in (senders, receivers)
            )
            flows, inside = Counter[tuple[CostedMachine, CostedMachine]](), []
            for (sender, receiver), count in Counter(zip(*ends, strict=True)).items():
                same_node = sender.machine is receiver.machine
                if same_node and (sender.pod_ranks > sender.ranks or sender.machine.device.is_cpu):
                    inside.append(self.peer(sender, sender.pod_ranks))
                else:
                    flows[sender.machine, receiver.machine] += count
            self._hops[senders, receivers] = self._route(flows, {}, inside)
        return self._hops[senders, receivers]

    def ring(self, stage_ranks: StageRanks, group_size: int) -> Route:
        """Returns the route of a ring through a stage's replicas.

        Each replica has `group_size` ranks, and there is one ring for each of them.
        """
        if (stage_ranks, group_size) not in self._rings:
            inside = [
                self.peer(on_node, on_node.ranks) for on_node in stage_ranks if on_node.ranks > group_size
            ]
            machines = [on_node.machine for on_node in stage_ranks]
            flows = (
                dict.fromkeys(pairwise([*machines, machines[0]]), group_size) if len(stage_ranks) > 1 else {}
            )
            # NCCL runs parallel rings, each leaving the node by another rank's interface.
            route = self._route(
                flows, {on_node.machine: on_node.ranks // group_size for on_node in stage_ranks}, inside
            )
            if flows and inside:
                crossing = (len(stage_ranks) - 1) / (
                    sum(on_node.ranks for on_node in stage_ranks) // group_size - 1
                )
                latency = crossing * route.link.latency_seconds + (1 - crossing) * inside[0].latency_seconds
                route = route._replace(link=route.link._replace(latency_seconds=latency))
            self._rings[stage_ranks, group_size] = route
        return self._rings[stage_ranks, group_size]

    def subgroup_link(
        self, stage_ranks: StageRanks, group_size: int, size: int, stride: int, pattern: Pattern
    ) -> Link:
        """Returns what a rank gets while all the groups of `ParallelDims.gradient_groups` send at once."""
        key = stage_ranks, group_size, size, stride, pattern
        if size == 1:
            return LOOPBACK
        if key not in self._subgroups:
            places = [on_node for on_node in stage_ranks for _ in range(on_node.ranks // group_size)]
            groups = Counter(
                tuple(Counter(places[start + offset : start + size * stride : stride]).items())
                for start in range(0, len(places), size * stride)
                for offset in range(stride)
            )
            flows, lanes, inside = defaultdict[Any, float](float), dict[Hashable, float](), set[Link]()
            for members, count in groups.items():
                for on_node, ranks in members:
                    inside.update([self.peer(on_node, ranks * group_size)] * (ranks > 1))
                    # A rank's own interface carries only the part of its bytes that leaves the node.
                    leaving = max(size - ranks, 1) / (size - 1) if pattern == "all-to-all" else 1
                    lane = ranks if pattern == "collective" else 1 / leaving
                    lanes[on_node.machine] = min(lanes.get(on_node.machine, lane), lane)
                pairs = (
                    permutations(members, 2) if pattern == "all-to-all" else pairwise([*members, members[0]])
                )
                for (sender, senders), (receiver, receivers) in pairs if members[1:] else ():
                    each = senders * receivers / (size - 1) if pattern == "all-to-all" else 1
                    flows[sender.machine, receiver.machine] += count * group_size * each
            self._subgroups[key] = self._route(flows, lanes, list(inside)).link
        return self._subgroups[key]

    def peer(self, on_node: NodeRanks, group: int) -> Link:
        key = (on_node.machine, on_node.pod_ranks, group)
        if key not in self._peers:
            self._peers[key] = peer_link(on_node.machine.node, self._topology, on_node.pod_ranks, group)
        return self._peers[key]

    def traffic(self, flows: Flows, senders: int) -> Traffic:
        """Returns the load of `flows`, if `senders` ranks of each node share them, one interface each."""
        costs, latency = Counter[Port](), 0.0
        for (sender, receiver), count in flows.items():
            for port, link, network in self._ports(sender, receiver):
                unused = max(network.interfaces / senders, 1) if network else 1
                costs.update({port: count * unused / link.bytes_per_second})
                latency = max(latency, link.latency_seconds)
        return Traffic(costs, latency)

    def _ports(
        self, sender: CostedMachine, receiver: CostedMachine
    ) -> Iterator[tuple[Port, Link, Network | None]]:
        """Yields the ports between two nodes, each with its capacity, and its network if it is a node's."""
        if sender is receiver and not self._with_profile:
            measured = self._topology.inner_links_of(sender.node).between_pods
            yield (sender, "loopback"), link_of(measured, LOOPBACK), None
            return
        uplink = self._topology.fabric.uplink_gigabits_per_second
        for machine, side in ((sender, "out"), (receiver, "in")):
            network = self.network(machine)
            yield (machine, side), self._towards(network, sender.node, receiver.node), network
            if uplink and sender.node.switches != receiver.node.switches:
                rack = machine.node.zone, *machine.node.switches
                yield (rack, side), Link(uplink * BYTES_PER_GIGABIT, 0), None

    def _route(self, flows: Flows, lanes: Mapping[Hashable, float], inside: list[Link]) -> Route:
        """`lanes` is how many interfaces one flow may spread over, where that is more than one."""
        links = inside.copy()
        seconds_per_byte: dict[Port, float] = {}
        for (sender, receiver), count in flows.items():
            for port, link, network in self._ports(sender, receiver):
                seconds_per_byte[port] = seconds_per_byte.get(port, 0) + count / link.bytes_per_second
                if network:
                    lane = network.gigabits_per_second * BYTES_PER_GIGABIT
                    link = Link(lane * lanes.get(port[0], 1), link.latency_seconds)
                links.append(link)
        links += [Link(1 / busiest, 0) for busiest in [max(seconds_per_byte.values(), default=0)] if busiest]
        link = _worst(links or [LOOPBACK])
        return Route(link, {port: cost * link.bytes_per_second for port, cost in seconds_per_byte.items()})

    def network(self, machine: CostedMachine) -> Network:
        return (self._with_profile and machine.node.network) or self._topology.fabric.tcp

    def _towards(self, network: Network, one: Node, other: Node) -> Link:
        """Returns the link that `one` would have if all of its traffic went as far as `other`."""
        fabric, rate, latency = self._topology.fabric, fastest_rate(network), network.latency_microseconds
        if one.zone != other.zone and one.zone and other.zone:
            rate = min(rate / fabric.oversubscription, fabric.zone_gigabits_per_second * BYTES_PER_GIGABIT)
            return Link(rate, max(fabric.zone_latency_microseconds, latency) * 1e-6)
        if one.switches == other.switches:
            return Link(rate, latency * 1e-6)
        same = [a == b for a, b in zip_longest(one.switches, other.switches)]
        tiers = len(same) - same.index(False)
        slower = 1 if fabric.uplink_gigabits_per_second else fabric.oversubscription
        return Link(rate / slower, latency * (1 + _LATENCY_PER_TIER * tiers) * 1e-6)


def _worst(links: Sequence[Link]) -> Link:
    return Link(min(link.bytes_per_second for link in links), max(link.latency_seconds for link in links))
