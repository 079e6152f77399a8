"""Costs that are each 20% off what the planner was told. Memory is left alone, so every plan still fits."""

import random
import re

from autostage.api.documents.graph import Graph, Op
from autostage.api.hardware.topology import Network, Node, Topology
from autostage.placement.hardware.node_devices import gpu_kinds_of

ERROR = 0.2
_WORK = ("flops", "bytes_moved", "backward_flops", "backward_bytes_moved")


def _factor(seed: int, *name: object) -> float:
    """Too high or too low, independently for each name."""
    return 1 + random.Random(repr((seed, *name))).choice((-ERROR, ERROR))


def perturbed_graph(graph: Graph, seed: int) -> Graph:
    """An op errs alike in every layer, as errors that differed would average out."""
    roles = [(op.kind, re.sub(r"\d+", "", op.module)) for op in graph.ops]
    factors = {role: _factor(seed, *role) for role in set(roles)}

    def scaled(op: Op, factor: float) -> Op:
        return op.model_copy(
            update={name: tuple(round(x * factor) for x in getattr(op, name)) for name in _WORK}
        )

    return graph.model_copy(
        update={"ops": [scaled(op, factors[role]) for op, role in zip(graph.ops, roles, strict=True)]}
    )


def perturbed_topology(topology: Topology, seed: int) -> Topology:
    """Each kind of GPU; each node's NVLink, PCIe and RDMA network; TCP; and the uplinks of racks."""
    changed = topology.model_copy(deep=True)
    for node in changed.nodes:
        for card in gpu_kinds_of(node, topology):
            rates = ("fp32_teraflops", "bf16_teraflops", "memory_gigabytes_per_second")
            factor = _factor(seed, card.product)
            update = {name: getattr(card.sheet, name) * factor for name in rates}
            changed.catalogue[card.product] = card.sheet.model_copy(update=update)
        _perturb_links(node, seed)
    fabric = changed.fabric
    fabric.tcp = _network(fabric.tcp, _factor(seed, "tcp"))
    fabric.oversubscription = max(fabric.oversubscription / _factor(seed, "uplinks"), 1)
    return changed


def _perturb_links(node: Node, seed: int) -> None:
    if node.network:
        node.network = _network(node.network, _factor(seed, node.name, "network"))
    for name in ("nvlink_bytes_per_second", "pcie_bytes_per_second"):
        if rate := getattr(node.gpus, name, None):
            setattr(node.gpus, name, rate * _factor(seed, node.name, name))


def _network(network: Network, factor: float) -> Network:
    return network.model_copy(update={"gigabits_per_second": network.gigabits_per_second * factor})
