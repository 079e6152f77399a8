"""Which exchange the planner takes, and whether its routes and costs are right."""

import random
from collections import Counter

import pytest

from autostage.api.documents.gradient_exchange import Routes
from autostage.api.documents.plan import Plan
from autostage.api.hardware.topology import AggregationPoint, Network
from autostage.placement import plan
from autostage.placement.candidates.problem import Problem
from autostage.placement.gradients.trees import trees_for
from tests.placement.builders import gpus, job, node, transformer

MODEL = transformer(layers=4, width=2048, tokens=8)
GRADIENT_BYTES = sum(parameter.size_bytes for parameter in MODEL.parameters)
GIGABIT = 0.9e9 / 8


def cluster(racks, points=(), uplink=None, slots=1, **fields):
    """`racks` has the rack of each node of one GPU, and `points` that of each aggregation point."""
    return gpus(
        *(node(f"node-{i}", 1, switches=[rack], **fields) for i, rack in enumerate(racks)),
        aggregation_points=[
            AggregationPoint(name=f"point-{i}", switches=[rack], slots=slots) for i, rack in enumerate(points)
        ],
        fabric={"tcp": {"gigabitsPerSecond": 1}, "uplinkGigabitsPerSecond": uplink},
    )


def replicated(topology, graph=MODEL, compression="none", **pins):
    spec = job(sum(one.free_devices for one in topology.nodes), **{"stages": 1, "sharded": False} | pins)
    spec.training.gradient_compression = compression
    return plan(graph, topology, spec)


@pytest.mark.parametrize(
    ("topology", "pin", "method", "copies_a_gigabit"),
    [
        (cluster("aaaa"), "auto", "ring", 1.5),
        (cluster("aaaa", "aaaa"), "auto", "aggregator", 1),
        (cluster("aaaa", "aaaa"), "ring", "ring", 1.5),
        (cluster("aaaa", "aa"), "auto", "ring", 1.5),
        (cluster("aaaa", "aa"), "aggregator", "aggregator", 2),
        (cluster("aaaa", "aaaa", slots=2), "aggregator", "aggregator", 2),
        (cluster("aaaa"), "aggregator", "ring", 1.5),
        (cluster("abab", uplink=0.1), "ring", "ring", 15),
        (cluster("abab", uplink=0.1), "auto", "hierarchical", 10 + 1),
        (cluster("aabb", "ab", uplink=0.1), "aggregator", "aggregator", 10),
    ],
)
def test_the_exchange_takes_as_long_as_its_busiest_link(topology, pin, method, copies_a_gigabit):
    chosen = replicated(topology, gradientExchange=pin)
    assert chosen.exchange.method == method
    by_hand = copies_a_gigabit * GRADIENT_BYTES / GIGABIT
    assert chosen.stages[0].exchange_seconds == pytest.approx(by_hand, rel=0.04)
    assert Plan.from_json(chosen.model_dump_json()) == chosen
    assert Problem(MODEL, topology, "fp32").split_of(chosen).step_seconds == pytest.approx(
        chosen.step_seconds
    )


def test_a_ring_crosses_between_racks_only_twice():
    topology = gpus(*(node(f"node-{i}", free, switches=["abba"[i]]) for i, free in enumerate([6, 5, 3, 2])))
    racks = {one.name: one.switches for one in topology.nodes}
    ring = [racks[pod.node] for pod in replicated(topology, gradientExchange="ring").pods]
    assert sum(one != other for one, other in zip(ring, ring[1:] + ring[:1], strict=True)) == 2


def test_slots_are_left_alone_where_they_gain_nothing():
    busy = transformer(layers=4, width=64, tokens=2**22)
    roomy = cluster("aaaa", "aaaa", device_memory_bytes=2**42)
    assert replicated(roomy, busy).exchange.method == "ring"
    assert (
        len(
            replicated(
                cluster("aabb", "aaabbb", uplink=0.1), gradientExchange="aggregator"
            ).exchange.aggregators
        )
        == 2
    )


def test_without_its_slots_a_plan_is_what_the_planner_makes_without_any():
    offered = replicated(cluster("aabb", "aabb", uplink=0.2), gradientExchange="aggregator")
    bare, stripped = replicated(cluster("aabb", uplink=0.2)), offered.without_slots()
    assert (offered.exchange.method, bare.exchange.method) == ("aggregator", "hierarchical")
    assert stripped.exchange == bare.exchange and stripped.pods == offered.pods
    assert stripped.step_seconds == pytest.approx(bare.step_seconds)


@pytest.mark.parametrize(("reduces", "method"), [(True, "switch"), (False, "ring")])
def test_a_fabric_that_reduces_is_used(reduces, method):
    network = Network(profile="ib", gigabits_per_second=10, reduces_in_switch=reduces)
    exchange = replicated(cluster("aaaa", network=network)).exchange
    assert (exchange.method, exchange.routes, bool(exchange.fallback)) == (method, [], reduces)


@pytest.mark.parametrize(
    ("topology", "pin", "words"),
    [
        (cluster("aaaa"), "aggregator", "no aggregation slot is free"),
        (gpus(1), "hierarchical", "one replica"),
    ],
)
def test_a_pin_that_cannot_apply_is_noted(topology, pin, words):
    assert words in " ".join(replicated(topology, gradientExchange=pin).notes)


def test_compression_is_costed_in_time_and_memory():
    exact, rounded, low_rank = (
        replicated(cluster("aaaa"), compression=c) for c in ("none", "bf16", "powersgd")
    )
    assert rounded.step_seconds == pytest.approx(exact.step_seconds / 2, rel=0.05)
    assert low_rank.step_seconds < exact.step_seconds / 10 and low_rank.exchange.compression_rank == 4
    assert low_rank.stages[0].peak_memory_bytes >= exact.stages[0].peak_memory_bytes + GRADIENT_BYTES


def test_buckets_grow_with_the_latency_unless_pinned():
    near, far = cluster("aaaa"), cluster("aaaa")
    far.fabric.tcp.latency_microseconds = 20_000
    assert replicated(far).exchange.bucket_bytes > 4 * replicated(near).exchange.bucket_bytes
    assert replicated(far, bucketMib=3).exchange.bucket_bytes == 3 * 2**20


@pytest.mark.parametrize("seed", range(30))
def test_tiers_count_each_replica_once_in_every_part(seed):
    rng = random.Random(seed)
    nodes = sorted(rng.randrange(6) for _ in range(rng.randrange(2, 20)))
    rng.shuffle(nodes)
    levels, teams = Routes(tiers=[nodes, [number // 2 for number in nodes]]).levels(len(nodes))
    assert all(domain == sorted(domain) for level in levels for domain in level.domains)
    holds = {replica: Counter([replica]) for replica in range(len(nodes))}
    for domains, width in levels:
        holds = {
            owner: sum(map(holds.get, domain), Counter()) for domain in domains for owner in domain[:width]
        }
    assert len(teams) == levels[0].width * levels[1].width
    assert all(sum(map(holds.get, team), Counter()) == Counter(range(len(nodes))) for team in teams)


def test_nodes_without_labels_make_no_cycle():
    racks = [("z", "s", "r1"), ("z", "s", "r2")]
    for tree in trees_for([("z",), ("z",), *racks, *racks], racks):
        assert len(tree.parents) == 1


@pytest.mark.parametrize("seed", range(50))
def test_trees_have_one_root_and_leave_an_equipped_rack_once(seed):
    rng = random.Random(seed)

    def places(count):
        return [
            (rng.choice("xy"), rng.choice("ab"), rng.choice("123"))[: rng.choice((1, 3, 3))]
            for _ in range(count)
        ]

    senders, aggregators = places(rng.randrange(2, 12)), places(rng.randrange(1, 6))
    for tree in trees_for(senders, aggregators):
        roots = set()
        for at in tree.entries:
            for _ in aggregators:
                at = tree.parents.get(at, at)
            roots.add(at)
        assert len(roots) == 1 and not roots & tree.parents.keys()
        for rack in {place for place in aggregators if len(place) == 3 and senders.count(place) > 1}:
            entries = {entry for entry, place in zip(tree.entries, senders, strict=True) if place == rack}
            assert [aggregators[entry] for entry in entries] == [rack]
