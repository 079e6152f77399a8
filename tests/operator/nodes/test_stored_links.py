"""Measured figures reach the routes that the planner costs, from a result or from the nodes."""

import json

import pytest

from autostage.api.hardware.cluster_settings import ClusterSettings
from autostage.api.hardware.links import links_annotation
from autostage.api.hardware.topology import Node, Topology
from autostage.api.probe import ProbePod
from autostage.operator.nodes.inventory import topology_for
from autostage.placement.hardware.link import GLOO_RING
from autostage.placement.hardware.measured import links_of, with_probe
from autostage.placement.hardware.network import CostedMachine, NodeRanks, Routing
from autostage.placement.hardware.node_devices import device_of
from autostage.placement.hardware.peers import peer_link
from tests.operator.fixtures import node, spec_of
from tests.probing import probed, racks

A100 = "NVIDIA-A100-SXM4-40GB"
CPU_JOB = spec_of(devices={"type": "cpu"})


def topology_of(pods, device_type="cpu"):
    fields = {"free_devices": 8, "free_memory_bytes": 0}
    nodes = [Node(name=p.node, zone=p.zone, switches=p.switches, product=p.product, **fields) for p in pods]
    return Topology(device_type=device_type, nodes=nodes)


def hop_rate(topology, senders, receivers):
    machines = [CostedMachine(one, device_of(one, topology, "fp32")) for one in topology.nodes]
    ends = (tuple(NodeRanks(machines[index], 1, 1) for index in side) for side in (senders, receivers))
    return Routing(topology, with_profile=False).hop(*ends).link.bytes_per_second


@pytest.mark.parametrize("uplink", [2e7, 1e8, 1.5e8, 1e12])
def test_routes_get_the_rates_of_the_network_that_was_probed(uplink):
    pods = [*racks(2, 2, zone="a"), *racks(1, zone="b")]
    topology = with_probe(topology_of(pods), probed(pods, node=1e8, uplink=uplink))
    assert hop_rate(topology, [0], [1]) == pytest.approx(1e8)
    assert hop_rate(topology, [0], [2]) == pytest.approx(min(1e8, uplink))
    assert hop_rate(topology, [0, 1], [2, 3]) == pytest.approx(min(1e8, uplink / 2))
    assert hop_rate(topology, [0], [4]) == pytest.approx(1e6)
    assert topology.fabric.tcp.latency_microseconds == pytest.approx(50)


def test_racks_of_one_node_give_the_nodes_rate():
    pods = racks(1, 1)
    assert hop_rate(with_probe(topology_of(pods), probed(pods, node=1e8)), [0], [1]) == pytest.approx(1e8)


def test_zones_may_be_as_near_as_a_racks_nodes():
    pods = [*racks(2, zone="a"), *racks(1, zone="b")]
    assert hop_rate(with_probe(topology_of(pods), probed(pods, node=1e6)), [0], [2]) == pytest.approx(1e6)


def test_cpus_take_gloos_rate_but_not_its_latency_on_idle_cores():
    pods = [ProbePod(node="a", ranks=2)]
    topology = with_probe(topology_of(pods), probed(pods, inside=3e8))
    device = device_of(topology.nodes[0], topology, "fp32")
    assert device.gloo_ring == (3e8, GLOO_RING.latency_seconds)
    assert device.gloo_message.bytes_per_second == 3e8
    assert with_probe(topology_of(pods, "gpu"), probed(pods)) == topology_of(pods, "gpu")


def test_a_few_gpus_can_lower_the_rate_of_more_but_not_raise_it():
    pods = [ProbePod(node="a", ranks=2, product=A100), ProbePod(node="a", product=A100)]
    bare = topology_of(pods[:1], "gpu")
    slow, fast = (with_probe(bare, probed(pods, inside=rate, device_type="gpu")) for rate in (5e9, 1e12))

    def rate(topology, ranks):
        return peer_link(topology.nodes[0], topology, ranks, ranks).bytes_per_second

    assert [rate(slow, 2), rate(slow, 8), rate(fast, 2)] == pytest.approx([5e9, 5e9, 1e12])
    assert rate(fast, 8) == rate(bare, 8)
    assert hop_rate(slow, [0], [0]) == pytest.approx(2.5e9)


def marked(name, result, gpus=0, text=None):
    item = node(name, gpus)
    key = links_annotation(result.device_type, result.network_profile is not None)
    item["metadata"]["annotations"] = {key: text or links_of(result).model_dump_json()}
    return item


def test_the_slowest_of_the_nodes_figures_holds():
    nodes = [marked(name, probed(racks(2), node=rate)) for name, rate in (("a", 1e9), ("b", 1e8))]
    topology = topology_for(CPU_JOB, [*nodes, node("new")], [])
    assert hop_rate(topology, [0], [2]) == pytest.approx(1e8)
    assert topology.notes == ["Links are costed as `autostage probe` measured them on 2030-01-02."]


def test_a_profiles_figures_are_for_that_profile_alone():
    item = marked("a", probed(racks(2), node=9e9, device_type="gpu", network_profile="ib"), gpus=1)

    def offered(name):
        speed = {"gigabitsPerSecond": 400, "interfaces": 4, "latencyMicroseconds": 5}
        settings = ClusterSettings.model_validate({"networkProfiles": [{"name": name, "speed": speed}]})
        return topology_for(spec_of(), [item], [], settings=settings)

    network = offered("ib").nodes[0].network
    assert (network.gigabits_per_second, network.interfaces) == (pytest.approx(80), 4)
    assert offered("ib").fabric.tcp.gigabits_per_second == 10
    assert offered("other").nodes[0].network.gigabits_per_second == 400 and not offered("other").notes


@pytest.mark.parametrize(
    "change",
    [
        "[" * 5000,
        " " * 10_000,
        "null",
        {"version": 2},
        {"deviceType": "gpu"},
        {"network": {"bytesPerSecond": 0, "latencySeconds": 1}},
        {"network": {"bytesPerSecond": float("nan"), "latencySeconds": 1}},
        {"inner": {"": {"ringRanks": 10**9}}},
    ],
    ids=lambda change: str(change)[:30],
)
def test_figures_that_cannot_be_used_change_nothing(change):
    result = probed(racks(2))
    text = (
        change if isinstance(change, str) else json.dumps(links_of(result).model_dump(mode="json") | change)
    )
    assert topology_for(CPU_JOB, [marked("a", result, text=text)], []) == topology_for(
        CPU_JOB, [node("a")], []
    )
