"""The suite's baselines and perturbation, on graphs small enough to enumerate."""

from itertools import pairwise

import pytest

from autostage.api.hardware.topology import Topology
from autostage.placement.candidates.problem import Problem
from autostage.placement.hardware.node_devices import device_of
from benchmarks.suite import clusters
from benchmarks.suite.baselines import Tuner
from benchmarks.suite.layers import equal_cuts, layer_starts
from benchmarks.suite.mappings import grid_mappings, node_lists
from benchmarks.suite.perturbation import perturbed_graph, perturbed_topology
from tests.placement.builders import transformer

MIXED = Topology(
    device_type="gpu",
    nodes=[
        clusters.RTX_3090_4.node("slow", None, free=2),
        clusters.A6000_4.node("fast", clusters.ROCE_100, free=3),
    ],
)


@pytest.mark.parametrize("width", [512, 8192])
def test_pruning_keeps_the_best_baseline(width):
    problem = Problem(transformer(layers=6, width=width, tokens=4096), MIXED, "bf16")
    pruned, everything = (Tuner(problem, 8).best(prune) for prune in (True, False))
    assert min(t.step_seconds for t in pruned.values()) == min(t.step_seconds for t in everything.values())


@pytest.mark.parametrize(("chunks", "expected"), [(2, [4, 4]), (3, [3, 3, 2]), (5, [1, 2, 2, 2, 1])])
def test_cuts_give_equal_layers_and_spare_the_head(chunks, expected):
    graph = transformer(layers=8)
    cuts = equal_cuts(Problem(graph, MIXED, "bf16").chains.undivided, layer_starts(graph), chunks)
    held = [graph.ops[start:stop] for start, stop in pairwise([0, *cuts, len(graph.ops)])]
    assert [sum(op.module.endswith(".up") for op in ops) for ops in held] == expected


def test_mappings_try_each_kind_alone_and_both_orders():
    lists = node_lists(MIXED.nodes, {node.name: device_of(node, MIXED, "bf16") for node in MIXED.nodes})
    fast, slow = (("fast", 2),), (("slow", 2),)
    assert set(grid_mappings(lists, 1, 1, 2)) == {(fast,), (slow,)}
    assert set(grid_mappings(lists, 2, 1, 2)) == {(fast, slow), (slow, fast)}


def test_every_cost_is_off_by_a_fifth_in_a_direction_of_its_own():
    graph, draws = transformer(), set()
    up = next(index for index, op in enumerate(graph.ops) if op.module.endswith(".up"))
    for seed in range(60):
        wrong = perturbed_topology(MIXED, seed)
        speeds = [
            device_of(node, wrong, "bf16").flops_per_second / device_of(node, MIXED, "bf16").flops_per_second
            for node in MIXED.nodes
        ]
        network = wrong.nodes[1].network.gigabits_per_second / 100
        work = perturbed_graph(graph, seed).ops[up].flops[1] / graph.ops[up].flops[1]
        draws.add(tuple(round(factor, 3) for factor in (*speeds, network, work)))
    assert {factor for draw in draws for factor in draw} == {0.8, 1.2}
    assert len(draws) > 2**3
