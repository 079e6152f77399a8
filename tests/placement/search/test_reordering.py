"""Contiguous splits of branched graphs, against trying every assignment."""

import math
import random
from itertools import product

import numpy as np
import pytest

from autostage.api.documents.graph import Graph, Op, TensorBlock
from autostage.placement.config.parallel_config import OpSharing
from autostage.placement.costs.chain import Chain, reordered
from autostage.placement.hardware.device import Device
from autostage.placement.search.reordering.dag import Dag, sum_transfers
from autostage.placement.search.reordering.op_order import better_order
from autostage.placement.search.reordering.partition import PartitionLimits, best_split

EXACT = PartitionLimits(compiles=False)
LOCAL = PartitionLimits(ideals=0, visits=1_200, compiles=False)
THINNED = PartitionLimits(vertices=3, compiles=False)


class Case:
    """Has idle vertices, cycles, values that flow against the edges, and devices of any speed and memory."""

    def __init__(self, seed):
        draw = random.Random(seed)
        count, self.devices = draw.choice([(2, 4), (6, 4), (7, 3), (8, 3), (9, 2)])
        speeds = [draw.choice([1, 1, 2, 3]) for _ in range(self.devices)]
        works = [draw.choice([0, 0.1, 1, 1]) * draw.uniform(1, 9) for _ in range(count)]
        self.seconds = [[work / speed * draw.choice([1, 1, 1.5]) for speed in speeds] for work in works]
        self.sizes = [draw.choice([0, draw.randrange(10)]) for _ in range(count)]
        tight = draw.random() < 0.6
        self.memory = [
            sum(self.sizes) * (draw.uniform(0.7, 1.9) / self.devices if tight else 1) for _ in speeds
        ]
        name = draw.sample(range(count), count)
        pairs = [(name[a], name[b]) for b in range(count) for a in range(b) if draw.random() < 0.3]
        pairs += [tuple(draw.sample(range(count), 2)) for _ in range(draw.randrange(2))]
        self.edges = [pair for pair in pairs if draw.random() < 0.85]
        self.values = [(v, [b for a, b in pairs if a == v], draw.expovariate(1)) for v in range(count)]
        self.relays = seed % 3 == 2

    def dag(self):
        return Dag(
            np.array(self.seconds, dtype=float),
            np.array(self.sizes, dtype=float),
            np.array(self.memory, dtype=float),
            np.array(self.edges, dtype=np.intp).reshape(-1, 2),
            sum_transfers(([maker, *readers], cost) for maker, readers, cost in self.values),
            self.relays,
        )

    def top_load(self, at):
        if any(at[earlier] > at[later] for earlier, later in self.edges):
            return math.inf
        loads, room = [0.0] * self.devices, list(self.memory)
        for vertex, device in enumerate(at):
            loads[device] += self.seconds[vertex][device]
            room[device] -= self.sizes[vertex]
        for maker, readers, cost in self.values:
            receivers = {at[reader] for reader in readers} - {at[maker]}
            payers = [*receivers, at[maker]] if receivers else []
            if payers and self.relays:
                payers = [*range(min(payers), max(payers)), *range(min(payers) + 1, max(payers) + 1)]
            for device in payers:
                loads[device] += cost
        return max(loads) if min(room) >= 0 else math.inf

    def best(self):
        return min(map(self.top_load, product(range(self.devices), repeat=len(self.sizes))))


@pytest.fixture(scope="module")
def cases():
    return [(case, case.best()) for case in map(Case, range(80))]


def load_of(case, split):
    load = math.inf if split.assignment is None else case.top_load(split.assignment.tolist())
    assert split.load_seconds == pytest.approx(load)
    return load


def test_the_exact_search_matches_brute_force_and_proves_it(cases):
    assert 5 < sum(math.isinf(best) for _, best in cases) < 40
    for case, best in cases:
        split = best_split(case.dag(), EXACT)
        assert (load_of(case, split), split.lower_bound_seconds) == pytest.approx((best, best))


def test_the_local_search_matches_brute_force(cases):
    for case, best in cases[:30]:
        split = best_split(case.dag(), LOCAL)
        assert load_of(case, split) == pytest.approx(best)
        assert split.lower_bound_seconds <= best * (1 + 1e-9)


@pytest.mark.parametrize(
    "limits",
    [(THINNED,), (EXACT, 0.0), (PartitionLimits(steps=300, compiles=False),)],
    ids=["thinned", "late", "spent"],
)
def test_a_search_cut_short_gives_a_legal_split_and_a_true_bound(cases, limits):
    for case, best in cases:
        split = best_split(case.dag(), *limits)
        assert split.lower_bound_seconds * (1 - 1e-9) <= best <= load_of(case, split)
        assert split.assignment is not None or sum(case.sizes) > min(case.memory)


def device(flops_per_second):
    return Device(flops_per_second, 1e12, 0.0, 0.0, None, False, "test")


def towers(first, second, **fields):
    """Two chains of ops with these FLOPs, traced one after the other, and an op that joins them."""
    ops, tops = [Op(name="batch", kind="input"), Op(name="stem", kind="view", inputs=[0], cut_after=True)], []
    for tower in (first, second):
        for layer, flops in enumerate(tower):
            inputs = [len(ops) - 1 if layer else 1]
            ops.append(
                Op(name=f"op{len(ops)}", kind="linear", inputs=inputs, flops=(flops, 0), cut_after=True)
            )
        tops.append(len(ops) - 1)
    ops.append(Op(name="loss", kind="add", inputs=tops))
    return Graph(**{"fingerprint": "towers", "ops": ops, "parameters": [], **fields})


def heaviest_half(graph, speeds=(1, 1)):
    flops = [op.flops[0] for op in graph.ops]
    return min(max(sum(flops[:cut]) / speeds[0], sum(flops[cut:]) / speeds[1]) for cut in range(len(flops)))


@pytest.mark.parametrize(("speeds", "best"), [((1, 1), 8), ((1, 3), 4)])
def test_towers_are_laid_side_by_side_where_that_balances_them(speeds, best):
    graph = towers([6, 6], [2, 2])
    traced = heaviest_half(graph, speeds)
    order = better_order(
        graph, 1, Chain(graph, OpSharing()).op_index, [device(speed) for speed in speeds], 1, 1e9
    )
    moved = Graph.model_validate(reordered(graph, order).model_dump())
    assert heaviest_half(moved, speeds) == best < traced
    assert (moved.ops[0].kind, moved.ops[-1].name) == ("input", "loss")
    assert {op.name: {moved.ops[i].name for i in op.inputs} for op in moved.ops} == {
        op.name: {graph.ops[i].name for i in op.inputs} for op in graph.ops
    }


def test_the_traced_order_stays_if_it_is_as_good_or_nothing_may_move():
    def order(graph, tensor=1):
        return better_order(graph, tensor, Chain(graph, OpSharing(tensor)).op_index, [device(1)] * 2, 1, 1e9)

    assert order(towers([4, 4], [4, 4])) is None
    assert order(towers([6, 6], [2, 2], whole_reason="it branches on values")) is None
    bound = towers([6, 6], [2, 2])
    bound.ops[4].after = [3]
    assert order(bound) is None
    block = towers([6, 6], [1, 1], tensor_blocks=[TensorBlock(reduced_bytes=(0, 0))])
    block.ops[2].tensor_block = block.ops[4].tensor_block = 0
    assert order(block) is not None
    assert order(block, tensor=2) is None
