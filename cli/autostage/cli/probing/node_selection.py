"""Chooses a few nodes that cover every kind of link in a cluster, and the probe's pods on them."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, zip_longest

from autostage.api.hardware.topology import Node
from autostage.api.probe import ProbePod
from autostage.runtime.probing.sampling import grouped

_OTHER_DOMAINS = 3
"""Further racks, and further zones, that get one pod each."""


def most_common_profile(nodes: Sequence[Node]) -> str | None:
    names = Counter(node.network.profile for node in nodes if node.network)
    return names.most_common(1)[0][0] if names else None


def sample_nodes(nodes: Sequence[Node], max_nodes: int) -> list[Node]:
    """Takes most of the nodes from two racks, since it needs many of a rack's nodes to fill its uplink."""
    nodes = sorted(nodes, key=lambda node: -node.free_devices)
    zones = grouped(nodes, lambda node: node.zone)
    racks = grouped(zones[0], lambda node: tuple(node.switches))
    wanted = [
        *(node for rack in racks[:2] for node in rack[:2]),
        *(zone[0] for zone in zones[1:][:_OTHER_DOMAINS]),
        *(kind[0] for kind in grouped(nodes, lambda node: node.product)),
        *(rack[0] for rack in racks[2:][:_OTHER_DOMAINS]),
        *filter(None, chain.from_iterable(zip_longest(*racks[:2]))),
        *nodes,
    ]
    chosen = list({node.name: node for node in wanted}.values())[:max_nodes]
    return sorted(chosen, key=lambda node: (node.zone or "", node.switches, node.name))


def assign_pods(nodes: Sequence[Node], max_ranks: int, with_profile: bool) -> list[ProbePod]:
    """Gives each node one rank. For each GPU product, one node gets a full pod and one gets two pods."""
    sizes = {node.name: [1] for node in nodes}
    for kind in grouped(nodes, lambda node: node.product):
        kind.sort(key=lambda node: -node.free_devices)
        sizes[kind[0].name] = [min(kind[0].free_devices, max_ranks)]
        # With a profile, a node's pods are costed through its network interfaces.
        for node in [] if with_profile else reversed(kind):
            if node.free_devices > sizes[node.name][0] and node.free_pods != 1:
                sizes[node.name].append(1)
                break
    return [
        ProbePod(node=node.name, ranks=ranks, product=node.product, zone=node.zone, switches=node.switches)
        for node in nodes
        for ranks in sizes[node.name]
    ]
