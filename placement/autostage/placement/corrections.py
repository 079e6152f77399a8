"""Applies the memory and times that a job's attempts measured to the inputs of its next plan."""

from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np

from autostage.api.documents.graph import Graph
from autostage.api.documents.plan import Plan
from autostage.api.hardware.topology import Node, Topology
from autostage.api.resources.corrections import MAX_PACES, Corrections, Pace
from autostage.api.resources.job import Precision
from autostage.placement.candidates.problem import Problem
from autostage.placement.costs.memory import nominal_bytes, usable_bytes
from autostage.placement.hardware.node_devices import device_of

_WORK = ("flops", "bytes_moved", "backward_flops", "backward_bytes_moved")
_LEAST_FACTOR, _MOST_FACTOR, _MOST_WORK = 0.01, 1e6, 2**62


def with_headroom(topology: Topology, corrections: Corrections, precision: Precision) -> Topology:
    """Returns the topology with each device's memory reduced, for a job that needed more than predicted."""

    def smaller(node: Node) -> Node:
        device = device_of(node, topology, precision)
        room = usable_bytes(device) / corrections.memory_factor
        room = room if device.memory_bytes else corrections.peak_memory_bytes or room
        if room == usable_bytes(device):
            return node
        return node.model_copy(update={"device_memory_bytes": int(nominal_bytes(device, room))})

    return topology.model_copy(update={"nodes": list(map(smaller, topology.nodes))})


def memory_share(plan: Plan, topology: Topology, precision: Precision) -> float | None:
    """Returns the fraction that the plan uses of its fullest device. None if no device's size is known."""
    nodes = {node.name: node for node in topology.nodes}
    shares = (
        (stage.required_memory_bytes or stage.peak_memory_bytes)
        / usable_bytes(device_of(nodes[name], topology, precision))
        for stage in plan.stages
        for name in stage.nodes
    )
    return max(shares) or None


def paced(graph: Graph, paces: Sequence[Pace]) -> Graph:
    """Returns the graph with each op's work multiplied by the factor that `paces` give it."""
    if not paces:
        return graph
    ops = []
    for op, factor in zip(graph.ops, _factors(graph, paces).tolist(), strict=True):
        work = {name: tuple(min(round(n * factor), _MOST_WORK) for n in getattr(op, name)) for name in _WORK}
        ops.append(op.model_copy(update=work))
    return graph.model_copy(update={"ops": ops})


def paces_from(
    problem: Problem, plan: Plan, stage_seconds: Sequence[float], precision: Precision
) -> list[Pace]:
    """Returns the factors on the ops' work that make the predicted stage times match the measured ones.

    It is empty if that takes more than `MAX_PACES`.
    """
    # Only a part of a stage's time grows with its ops' work, and twice the work shows which.
    doubled = Problem(paced(problem.graph, [Pace(start=0, factor=2)]), problem.topology, precision)
    once, twice = (np.array(one.split_of(plan).busy_seconds) for one in (problem, doubled))
    more = np.divide(stage_seconds - once, twice - once, out=np.zeros_like(once), where=twice > once)
    of_stages = np.clip(1 + more, _LEAST_FACTOR, _MOST_FACTOR)
    factors, order = np.ones(len(problem.graph.ops)), plan.op_order or range(len(problem.graph.ops))
    for chunk in plan.chunks:
        factors[list(order[chunk.start : chunk.stop])] = of_stages[chunk.stage]
    runs = groupby(range(len(factors)), factors.__getitem__)
    paces = [Pace(start=next(ops), factor=float(f"{factor:.3g}")) for factor, ops in runs]
    return paces if len(paces) <= MAX_PACES else []


def _factors(graph: Graph, paces: Sequence[Pace]) -> np.ndarray:
    factors = np.ones(len(graph.ops))
    for pace, following in pairwise([*paces, Pace(start=len(factors), factor=1)]):
        factors[pace.start : following.start] = pace.factor
    return factors
