"""Packs stages onto nodes of one kind, as near to each other as the network allows.

Room is counted in groups of ranks (see `group_size`), which keeps each of them inside one pod.
"""

from collections import Counter
from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from autostage.placement.hardware.network import CostedMachine

Counts = NDArray[np.int64]
Packed = list[Counter[int]]
"""For each stage, how many of its replicas are on each node, by index."""


class Packing(Enum):
    """A strategy for packing stages onto nodes."""

    NEAR = "in the smallest network domain with room, each stage on as few nodes as can be"
    ROOMY = "each stage on as few nodes as can be, wherever those are"
    ACROSS = "each replica's stages together, and the replicas apart"


def domains_of(machines: Sequence[CostedMachine]) -> Counts:
    """A row for each tier from the zone to the rack, which numbers the domain of each node."""
    places = [(machine.node.zone, *machine.node.switches) for machine in machines]
    tiers = []
    for depth in range(1, max(map(len, places)) + 1):
        numbers: dict[object, int] = {}
        tiers.append([numbers.setdefault(place[:depth], len(numbers)) for place in places])
    return np.array(tiers)


def pack(
    domains: Counts, room: Counts, pods: Counts, stages: int, replicas: int, packing: Packing
) -> Packed | None:
    """Returns the packing, or None if there is no room. It subtracts what it uses from `room` and `pods`."""
    need = stages * replicas
    packed = None
    if len(whole := np.flatnonzero((room >= need) & (pods >= stages))):
        # The tightest fit leaves the roomy nodes to jobs that need them.
        packed = [Counter({int(whole[room[whole].argmin()]): replicas})] * stages
    usable = np.minimum(room, pods * replicas)
    for near in (True, False) if packing is not Packing.ROOMY else (False,):
        if packed is None:
            nodes = _in_order(domains, usable, need, stages if packing is Packing.ACROSS else replicas, near)
            if packing is Packing.ACROSS:
                packed = _transposed(_fill(nodes, usable, usable, replicas, stages))
            else:
                packed = _fill(nodes, usable, pods, stages, replicas)
    for stage in packed or ():
        for node, count in stage.items():
            room[node] -= count
            pods[node] -= 1
    return packed


def _in_order(domains: Counts, room: Counts, need: int, group: int, near: bool) -> Counts:
    """The nodes to fill, those of one domain together and the roomiest first."""
    for tier in domains[::-1] if near else ():
        totals = np.bincount(tier, room)
        if len(holding := np.flatnonzero(totals >= need)):
            # Prefer the domain that splits the fewest groups, then few and even nodes, then the tightest fit.
            ranked = np.lexsort((-room, tier))
            before = np.cumsum(room[ranked]) - room[ranked] - (np.cumsum(totals) - totals)[tier[ranked]]
            nodes_needed = np.bincount(tier[ranked], before < need)
            parted = np.maximum(need // group - np.bincount(tier, room // group), 0)
            smallest = np.full(len(totals), need)
            np.minimum.at(smallest, tier[ranked[before < need]], room[ranked[before < need]])
            keys = (totals, -smallest, nodes_needed, parted)
            chosen = holding[np.lexsort([key[holding] for key in keys])[0]]
            room = room * (tier == chosen)
            break
    order = [-room]
    for tier in domains[::-1]:
        order += [tier, -np.bincount(tier, room)[tier]]
    nodes = np.lexsort(order)
    nodes = nodes[room[nodes] > 0]
    # With `near`, offering only the first nodes makes `_fill` use up a domain before it begins the next.
    return nodes[: np.searchsorted(np.cumsum(room[nodes]), 2 * need) + 1] if near else nodes


def _fill(nodes: Counts, all_room: Counts, all_pods: Counts, groups: int, size: int) -> Packed | None:
    room, pods, packed = all_room[nodes], all_pods[nodes], []
    if room.sum() < groups * size:
        return None
    for _ in range(groups):
        taken, missing = Counter[int](), size
        while missing:
            index = int(np.minimum(room, missing).argmax())
            if pods[index] == 1 and room[index] > missing:  # Its last pod would strand the other devices.
                index = int(np.where(room >= missing, room, room.max() + 1).argmin())
            if not (count := min(int(room[index]), missing)):
                return None
            taken[int(nodes[index])] = count
            missing -= count
            pods[index] -= 1
            room[index] = room[index] - count if pods[index] else 0
        packed.append(taken)
    return packed


def _transposed(replicas: Packed | None) -> Packed | None:
    if replicas is None:
        return None
    return [Counter(nodes) for nodes in zip(*(replica.elements() for replica in replicas), strict=True)]
