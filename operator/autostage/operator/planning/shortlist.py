"""Narrows nodes down to those that a plan might take, and anonymizes them so that responses can be reused."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from autostage.api.documents.plan import Plan
from autostage.api.hardware.topology import AggregationPoint, Node, Topology

_KIND = {
    "product",
    "family",
    "compute_capability",
    "device_memory_bytes",
    "gpus",
    "shared_by",
    "network",
    "zone",
}
_MEMORY_BITS = 4


class NodeSummary(NamedTuple):
    """What `shortlist` needs to know of a node."""

    devices: int
    product: str
    kind: int
    """Equal for nodes with the same GPUs, links and zone."""
    switches: tuple[str, ...]


def summary_of(node: Node) -> NodeSummary:
    kind = hash(node.model_dump_json(include=_KIND, exclude={"gpus": {"driver_version", "cuda_version"}}))
    return NodeSummary(node.free_devices, node.product or "", kind, tuple(node.switches))


def shortlist(
    offer: Mapping[str, int], devices: int, summaries: Mapping[str, NodeSummary], first: Collection[str] = ()
) -> list[str]:
    """Returns the nodes worth planning on: `first`, and a few of each kind.

    Those are the fullest node that takes all the devices, or else the best rack and the emptiest nodes.
    """
    kinds, chosen = defaultdict[int, list[str]](list), dict.fromkeys(first)
    for name in sorted(offer, key=lambda name: (-offer[name], name not in first)):
        kinds[summaries[name].kind].append(name)
    for names in kinds.values():
        if whole := [name for name in names if offer[name] >= devices]:
            chosen[min(whole, key=lambda name: (name not in first, offer[name]))] = None
        else:
            nearest = _nearest(names, offer, devices, summaries, first)
            chosen |= dict.fromkeys(_enough(nearest, offer, devices) + _enough(names, offer, devices))
    return list(chosen)


def _enough(names: list[str], offer: Mapping[str, int], devices: int) -> list[str]:
    for count, name in enumerate(names, 1):
        if (devices := devices - offer[name]) <= 0:
            return names[:count]
    return names


def _nearest(
    names: list[str],
    offer: Mapping[str, int],
    devices: int,
    summaries: Mapping[str, NodeSummary],
    first: Collection[str],
) -> list[str]:
    """Returns the nodes under the lowest switch that has enough devices."""
    for depth in range(max(len(summaries[name].switches) for name in names), 0, -1):
        domains = defaultdict[tuple[str, ...], list[str]](list)
        for name in names:
            domains[summaries[name].switches[:depth]].append(name)
        rooms = [(sum(offer[name] for name in inside), inside) for inside in domains.values()]
        ranks = [
            (len(_enough(inside, offer, devices)), not any(name in first for name in inside), room, inside)
            for room, inside in rooms
            if room >= devices
        ]
        if ranks:
            return min(ranks)[-1]
    return names


def anonymous(topology: Topology, devices: int) -> tuple[Topology, dict[str, str]]:
    """Returns the nodes without what a job of this size cannot tell apart, and each alias's real name."""
    domains: defaultdict[tuple[str, str], str] = defaultdict(lambda: f"d{len(domains)}")
    aliases: defaultdict[str, str] = defaultdict(lambda: f"{len(aliases):04}")

    def site(one: Node | AggregationPoint) -> dict[str, object]:
        return {
            "name": aliases[one.name],
            "zone": one.zone and domains["zone", one.zone],
            "switches": [domains["switch", switch] for switch in one.switches],
        }

    nodes = []
    for node in topology.nodes:
        spare_bits = max(node.free_memory_bytes.bit_length() - _MEMORY_BITS, 0)
        room = {
            "free_devices": min(node.free_devices, devices),
            "free_memory_bytes": node.free_memory_bytes >> spare_bits << spare_bits,
        }
        nodes.append(node.model_copy(update=site(node) | room))
    points = [point.model_copy(update=site(point)) for point in topology.aggregation_points]
    names = {alias: name for name, alias in aliases.items()}
    names |= {alias: name for (_, name), alias in domains.items()}
    return topology.model_copy(update={"nodes": nodes, "aggregation_points": points, "excluded": {}}), names


def renamed(plan: Plan, names: Mapping[str, str]) -> Plan:
    """Returns a plan that was made on anonymous nodes, with their real names."""

    def real(aliases: list[str]) -> list[str]:
        return [names[alias] for alias in aliases]

    pods = [pod.model_copy(update={"node": names[pod.node]}) for pod in plan.pods]
    stages = [stage.model_copy(update={"nodes": real(stage.nodes)}) for stage in plan.stages]
    nodes = [
        node.model_copy(
            update={
                "name": names[node.name],
                "zone": names.get(node.zone or ""),
                "switches": real(node.switches),
            }
        )
        for node in plan.nodes
    ]
    exchange = plan.exchange.model_copy(update={"aggregators": real(plan.exchange.aggregators)})
    return plan.model_copy(update={"pods": pods, "stages": stages, "nodes": nodes, "exchange": exchange})
