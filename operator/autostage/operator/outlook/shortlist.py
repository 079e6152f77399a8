"""Narrows the nodes down to those that a plan might take, and words them so that answers can be reused."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from autostage.api.plan import Plan
from autostage.api.topology import Node, Topology

_KIND = {"product", "device_memory_bytes", "gpus", "shared_by", "network", "zone"}
_MEMORY_BITS = 4


class Site(NamedTuple):
    devices: int
    product: str
    kind: int
    """The same for nodes whose GPUs, links and zone are."""
    switches: tuple[str, ...]


def site_of(node: Node) -> Site:
    kind = hash(node.model_dump_json(include=_KIND))
    return Site(node.free_devices, node.product or "", kind, tuple(node.switches))


def shortlist(
    offer: Mapping[str, int], devices: int, sites: Mapping[str, Site], first: Collection[str] = ()
) -> list[str]:
    """The `first`, and of each kind the fullest node that takes all, else a rack and the roomiest nodes."""
    kinds, chosen = defaultdict[int, list[str]](list), dict.fromkeys(first)
    for name in sorted(offer, key=lambda name: (-offer[name], name not in first)):
        kinds[sites[name].kind].append(name)
    for names in kinds.values():
        if whole := [name for name in names if offer[name] >= devices]:
            chosen[min(whole, key=lambda name: (name not in first, offer[name]))] = None
        else:
            nearest = _nearest(names, offer, devices, sites, first)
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
    sites: Mapping[str, Site],
    first: Collection[str],
) -> list[str]:
    """The nodes of the narrowest domain that has room."""
    for depth in range(max(len(sites[name].switches) for name in names), 0, -1):
        domains = defaultdict[tuple[str, ...], list[str]](list)
        for name in names:
            domains[sites[name].switches[:depth]].append(name)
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
    """The same nodes without what a job of this size cannot tell apart, and their real names."""
    aliases: defaultdict[object, str] = defaultdict(lambda: str(len(aliases)))
    nodes, names = [], {}
    for index, node in enumerate(topology.nodes):
        names[alias := f"{index:04}"] = node.name
        spare_bits = max(node.free_memory_bytes.bit_length() - _MEMORY_BITS, 0)
        changes = {
            "name": alias,
            "free_devices": min(node.free_devices, devices),
            "free_memory_bytes": node.free_memory_bytes >> spare_bits << spare_bits,
            "zone": node.zone and aliases["zone", node.zone],
            "switches": [aliases[switch] for switch in node.switches],
        }
        nodes.append(node.model_copy(update=changes))
    return topology.model_copy(update={"nodes": nodes, "excluded": {}}), names


def renamed(plan: Plan, names: Mapping[str, str]) -> Plan:
    pods = [pod.model_copy(update={"node": names[pod.node]}) for pod in plan.pods]
    stages = [stage.model_copy(update={"nodes": [names[n] for n in stage.nodes]}) for stage in plan.stages]
    return plan.model_copy(update={"pods": pods, "stages": stages})
