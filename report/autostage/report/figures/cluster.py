"""The stages on the cluster: zones, racks, nodes and their devices, and the links between stages."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from autostage.api.documents.plan import Plan, PlannedNode
from autostage.api.schedule.transfer_order import sources_of

_MOST_SINGLE_NODES = 24
_REACHES = ("same pod", "same node", "same rack", "other node", "other rack", "other zone")


@dataclass
class NodeCard:
    """The picture of one node, or of several identical ones in a rack."""

    names: list[str]
    node: PlannedNode
    pods: list[list[int]]
    """For each pod, the stage of each of its ranks."""

    @property
    def spare_devices(self) -> int:
        return max(self.node.free_devices - sum(map(len, self.pods)), 0)


@dataclass
class Rack:
    """The nodes that share a zone and all their switches."""

    zone: str | None
    switches: list[str]
    cards: list[NodeCard] = field(default_factory=list)


class Hop(NamedTuple):
    """The link from one stage to another that reads its values."""

    sender: int
    receiver: int
    reach: str
    """The farthest that any of its ranks sends, such as "same rack"."""
    bytes_per_second: float | None


class ClusterFigure(NamedTuple):
    """The page's section on where the stages run."""

    racks: list[Rack]
    hops: list[Hop]


def cluster_figure(plan: Plan) -> ClusterFigure:
    """A stored plan may lack `nodes`, and then only the nodes' names are shown."""
    nodes = {pod.node: PlannedNode(name=pod.node) for pod in plan.pods} | {n.name: n for n in plan.nodes}
    return ClusterFigure(_racks(plan, nodes), _hops(plan, nodes))


def _racks(plan: Plan, nodes: dict[str, PlannedNode]) -> list[Rack]:
    pods: dict[str, list[list[int]]] = defaultdict(list)
    for pod in plan.pods:
        pods[pod.node].append([plan.dims.position(rank).stage for rank in pod.ranks])
    racks: dict[tuple[str | None, ...], Rack] = {}
    for name, own in pods.items():
        node = nodes[name]
        cards = racks.setdefault((node.zone, *node.switches), Rack(node.zone, node.switches)).cards
        like = cards and (cards[-1].pods, cards[-1].node) == (
            own,
            node.model_copy(update={"name": cards[-1].node.name}),
        )
        if like and len(pods) > _MOST_SINGLE_NODES:
            cards[-1].names.append(name)
        else:
            cards.append(NodeCard([name], node, own))
    zones = [rack.zone for rack in racks.values()]
    return sorted(racks.values(), key=lambda rack: zones.index(rack.zone))


def _hops(plan: Plan, nodes: dict[str, PlannedNode]) -> list[Hop]:
    pod_of = {rank: index for index, pod in enumerate(plan.pods) for rank in pod.ranks}

    def distance(one: int, other: int) -> int:
        a, b = (nodes[plan.pods[pod_of[rank]].node] for rank in (one, other))
        if a.name == b.name:
            return _REACHES.index("same pod" if pod_of[one] == pod_of[other] else "same node")
        if a.zone and b.zone and a.zone != b.zone:
            return _REACHES.index("other zone")
        if a.switches != b.switches:
            return _REACHES.index("other rack")
        return _REACHES.index("same rack" if a.switches else "other node")

    rates = {(link.sender, link.receiver): link.bytes_per_second for link in plan.links}
    pairs = {
        (plan.chunks[source.chunk].stage, reader.stage)
        for reader, sources in zip(plan.chunks, sources_of(plan), strict=True)
        for source in sources
    }
    dims, hops = plan.dims, []
    for sender, receiver in sorted(pair for pair in pairs if pair[0] != pair[1]):
        farthest = max(
            distance(rank, dims.peer(rank, stage=receiver)) for rank in dims.ranks_of_stage(sender)
        )
        hops.append(Hop(sender, receiver, _REACHES[farthest], rates.get((sender, receiver))))
    return hops
