"""Hierarchical exchange: within each node, then each rack and wider domain, then across."""

from collections.abc import Hashable, Iterator
from itertools import pairwise

from autostage.api.documents.gradient_exchange import Routes
from autostage.api.hardware.topology import AggregationPoint, Node
from autostage.placement.hardware.network import CostedMachine, Flows, StageRanks

Place = tuple[str, ...]


def place_of(node: Node | AggregationPoint) -> Place:
    return node.zone or "", *node.switches


def replica_machines(stage_ranks: StageRanks, group_size: int) -> list[CostedMachine]:
    return [on_node.machine for on_node in stage_ranks for _ in range(on_node.ranks // group_size)]


def node_tier(machines: list[CostedMachine]) -> list[list[int]]:
    """Returns the tier that groups replicas by node, or no tier where that would change nothing."""
    return [_numbered(machines)] if 1 < len(set(machines)) < len(machines) else []


def network_tiers(machines: list[CostedMachine]) -> list[list[int]]:
    """Returns the tiers that join some of the nodes but not all, from the racks up."""
    places = [place_of(machine.node) for machine in machines]
    tiers, domains = [], len(set(machines))
    for depth in range(max(map(len, places)), 0, -1):
        numbers = _numbered([place[:depth] for place in places])
        if 1 < max(numbers) + 1 < domains:
            tiers.append(numbers)
            domains = max(numbers) + 1
    return tiers


def phases(nodes: list[CostedMachine]) -> Iterator[tuple[Flows, int]]:
    """Yields each phase between nodes: the bytes sent for each byte of gradient, and the number of rounds.

    Within a domain all routes are about as long, so a node's traffic is counted as going to the next node.
    """
    levels, teams = Routes(tiers=network_tiers(nodes)).levels(len(nodes))
    part = 1.0
    for level in levels:
        flows = {}
        for domain in level.domains:
            # An owner sends the others their terms, and then each of them its total.
            owner = (len(domain) + level.width - 2) / level.width
            for position, (one, other) in enumerate(pairwise([*domain, domain[0]] if domain[1:] else ())):
                flows[nodes[one], nodes[other]] = part * (owner if position < level.width else 1)
        yield flows, 2
        part /= level.width
    hops = (hop for team in teams for hop in pairwise([*team, team[0]]))
    size = len(teams[0])
    yield {(nodes[one], nodes[other]): part * 2 * (size - 1) / size for one, other in hops}, 2 * (size - 1)


def _numbered(keys: list[CostedMachine] | list[Place]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]
