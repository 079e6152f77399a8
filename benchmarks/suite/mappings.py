"""The ways in which a careful person would lay a uniform grid over some of a cluster's free GPUs."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import combinations, groupby

from autostage.api.hardware.topology import Node
from autostage.placement.hardware.device import Device

StageNodeNames = tuple[tuple[tuple[str, int], ...], ...]
"""For each stage, its nodes and their numbers of ranks."""


def node_lists(nodes: list[Node], devices: Mapping[str, Device]) -> list[list[Node]]:
    """Every union of GPU kinds, in one rack or all, with or without the partly used nodes, best first."""
    kinds = sorted({node.product or "" for node in nodes})
    unions = [set(union) for size in range(len(kinds)) for union in combinations(kinds, size + 1)]
    racks = [None, *sorted({tuple(node.switches) for node in nodes})]
    orders = (
        lambda node: (-devices[node.name].flops_per_second, node.switches, -node.free_devices),
        lambda node: (-devices[node.name].flops_per_second, -node.free_devices, node.switches),
        lambda node: (-(devices[node.name].memory_bytes or 0), node.switches, -node.free_devices),
    )
    lists = {}
    for union in unions:
        for rack in racks:
            chosen = [n for n in nodes if (n.product or "") in union and rack in (None, tuple(n.switches))]
            whole = [node for node in chosen if node.gpus and node.free_devices == len(node.gpus.gpus)]
            for subset in filter(None, (chosen, whole)):
                for order in orders:
                    ordered = sorted(subset, key=order)
                    lists[tuple(node.name for node in ordered)] = ordered
    return list(lists.values())


def grid_mappings(lists: list[list[Node]], stages: int, replicas: int, tensor: int) -> list[StageNodeNames]:
    """Returns the mappings, in which a tensor group never leaves its node. Equivalent ones count once."""
    distinct: dict[object, StageNodeNames] = {}
    for nodes in lists:
        kind = {node.name: (node.product, tuple(node.switches)) for node in nodes}
        for hosts in _hosts(nodes, stages, replicas, tensor):
            by_stage = [hosts[stage * replicas : (stage + 1) * replicas] for stage in range(stages)]
            by_replica = [hosts[stage::stages] for stage in range(stages)]
            for grid in (by_stage, by_stage[::-1], by_replica, by_replica[::-1]):
                stage_nodes = tuple(
                    tuple((name, tensor * len(list(run))) for name, run in groupby(stage)) for stage in grid
                )
                number = {
                    name: i for i, name in enumerate(Counter(n for stage in stage_nodes for n, _ in stage))
                }
                key = tuple(tuple((number[n], kind[n], ranks) for n, ranks in stage) for stage in stage_nodes)
                distinct.setdefault(key, stage_nodes)
    return list(distinct.values())


def _hosts(nodes: list[Node], stages: int, replicas: int, tensor: int) -> Iterator[list[str]]:
    """The node of each tensor group. Nodes are filled, or hold whole stages or pipelines, or equal shares."""
    wanted = stages * replicas
    room = [node.free_devices // tensor for node in nodes]
    shares = [[groups // unit * unit for groups in room] for unit in (1, replicas, stages)]
    even = next(
        (each for each in range(1, max(room) + 1) if each * sum(r >= each for r in room) >= wanted), 0
    )
    shares.append([even * (groups >= even) for groups in room])
    for share in shares:
        if sum(share) >= wanted:
            yield [node.name for node, groups in zip(nodes, share, strict=True) for _ in range(groups)][
                :wanted
            ]
