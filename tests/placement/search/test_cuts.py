"""The chain's tables and the dynamic programme, against plain loops and brute force."""

import random
from itertools import combinations, pairwise, product

import numpy as np
import pytest

from autostage.api.dims import ParallelDims
from autostage.placement.candidates.candidate import Split
from autostage.placement.candidates.problem import Problem
from autostage.placement.config.parallel_config import OpSharing, ParallelConfig
from autostage.placement.costs.activations import BackwardMode
from autostage.placement.costs.chain import Chain
from autostage.placement.costs.closed_form import load_seconds
from autostage.placement.costs.ranges import Spans
from autostage.placement.hardware.node_devices import device_of
from autostage.placement.search.cuts import contiguous
from autostage.placement.search.cuts.min_max import balance
from tests.placement.builders import A100, GIB, gpus, node, random_graph, transformer


@pytest.mark.parametrize("seed", range(10))
def test_a_chunks_stats_are_what_its_ops_add_up_to(seed):
    graph = random_graph(random.Random(seed), 14)
    chain, device = Chain(graph, OpSharing()), device_of(node("a", 1), gpus(), "fp32")
    unread = set(range(len(graph.parameters))) - {p for op in graph.ops for p in op.parameters}

    def read(start, stop):
        return {p for op in graph.ops[start:stop] for p in op.parameters} | (
            unread if start == 0 < stop else set()
        )

    def size(indices, trainable=False):
        return sum(
            p.size_bytes for i, p in enumerate(graph.parameters) if i in indices and p.trainable >= trainable
        )

    for first, last in combinations(range(chain.atoms + 1), 2):
        start, stop = chain.op_index[first], chain.op_index[last]
        stats, inside = chain.stats(first, last, device, 3), graph.ops[start:stop]
        live = [graph.ops[i] for i in {i for op in graph.ops[stop:] for i in op.inputs if i < stop}]
        outputs = {op.name: op.output_bytes[0] + 3 * op.output_bytes[1] for op in graph.ops}
        assert stats.weight_bytes == size(read(start, stop))
        assert stats.trainable_bytes == size(read(start, stop), True)
        assert stats.tied_bytes == size(read(start, stop) & (read(0, start) | read(stop, None)), True)
        activations = chain.activations.at(3, BackwardMode.AUTOGRAD).of(first, last)
        assert activations.kept_bytes == sum(3 * op.saved_bytes[1] for op in inside)
        assert stats.exit.output_bytes == sum(outputs[op.name] for op in live)
        assert stats.exit.gradient_bytes == sum(outputs[op.name] for op in live if op.needs_grad)


def test_many_spans_are_never_overcounted():
    spans = Spans([(item, item + 1, 1) for item in range(4999)], 5000)
    assert spans.within(0, 5000) == 4999
    assert 980 < spans.within(1003, 2004) <= 1000


@pytest.mark.parametrize("seed", range(30))
def test_balance_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    sizes = [1, *rng.integers(1, 6, rng.integers(0, 4)), 1]
    loads = [np.where(rng.random(size) < 0.3, np.inf, rng.integers(1, 9, size)) for size in pairwise(sizes)]

    def cost(path):
        chosen = [load[ends] for load, ends in zip(loads, pairwise(path), strict=True)]
        return max(chosen), sum(load**2 for load in chosen)

    best = min(map(cost, product(*map(range, sizes))))
    path = balance(loads)
    assert (cost(path) if path else (np.inf, np.inf)) == best


def _candidate(graph, stages, nodes):
    config = ParallelConfig(ParallelDims(stages), 8, 4, "1f1b", False, None)
    topology = gpus(*nodes)
    stage_nodes = [[(one.name, 1)] for one in topology.nodes for _ in range(one.free_devices)]
    return Problem(graph, topology, "fp32").split(config, stage_nodes, [], []).candidate


def _heaviest(split):
    chain, config, stage_hardware = (
        split.candidate.chain,
        split.candidate.config,
        split.candidate.stage_hardware,
    )
    return max(
        load_seconds(
            chain, chain.stats(*ends, hardware.device, config.micro_batch_size), config, hardware, recompute
        )
        for ends, hardware, recompute in zip(
            pairwise(split.positions), stage_hardware, split.recompute, strict=True
        )
    )


@pytest.mark.parametrize("seed", range(20))
def test_cuts_on_mixed_devices_with_little_memory_match_brute_force(seed, monkeypatch):
    monkeypatch.setattr(contiguous, "cuts_factor", lambda *_: 1)
    rng = random.Random(seed)
    nodes = [
        node(name, 1, rng.choice([A100, "Tesla-T4"]), device_memory_bytes=int(rng.uniform(2.0, 3.1) * GIB))
        for name in "abc"
    ]
    candidate = _candidate(random_graph(rng, 12), 3, nodes)
    chain = candidate.chain
    splits = [
        Split(candidate, [0, *cuts, chain.atoms], list(recompute))
        for cuts in combinations(range(1, chain.atoms), 2)
        if np.diff(chain.working[[0, *cuts, chain.atoms]]).all()
        for recompute in product(chain.rungs(candidate.config), repeat=3)
    ]
    best = min((_heaviest(split) for split in splits if split.fits), default=None)
    found = contiguous.fastest(candidate)
    assert (found and _heaviest(found)) == pytest.approx(best)


@pytest.mark.parametrize("stages", [3, 7])
def test_coarse_cuts_refine_to_the_exact_ones(stages, monkeypatch):
    candidate = _candidate(transformer(layers=101, width=1024, vocabulary=30000), stages, [stages])
    refined = contiguous.refined(contiguous.fastest(candidate))
    monkeypatch.setattr(contiguous, "COARSE", 1000)
    assert _heaviest(refined) == pytest.approx(_heaviest(contiguous.fastest(candidate)), rel=0.005)
