"""Links decide which nodes a job takes, how its pods are laid out, and what it is told."""

import pytest

from autostage.api.dims import ParallelDims
from autostage.api.hardware.gpus import Gpu, NodeGpus
from autostage.api.hardware.topology import Fabric, Network
from autostage.placement import plan
from autostage.placement.candidates.problem import Problem
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.explain.bottleneck import StepParts, bottleneck
from tests.placement.builders import A100, GIB, gpus, job, node, transformer

MODEL = transformer(layers=12, width=2048, tokens=1024)
WIDE = transformer(layers=12, width=128, tokens=65536)
"""Its activations are far larger than its weights."""
FAST = Network(profile="ib", gigabits_per_second=200, interfaces=4, latency_microseconds=5)


def record(link, count=2):
    links = [["X" if i == j else link for j in range(count)] for i in range(count)]
    return NodeGpus(gpus=[Gpu()] * count, links=links)


def nodes_of(found):
    return sorted({pod.node for pod in found.pods})


def test_nvlink_is_preferred_to_pcie():
    topology = gpus(node("a", 2, gpus=record("SYS")), node("b", 2, gpus=record("NV12")))
    assert nodes_of(plan(MODEL, topology, job(2))) == ["b"]


@pytest.mark.parametrize("places", [{"switches": ["spine", "{}"]}, {"zone": "{}"}])
def test_neighbours_are_preferred(places):
    ((field, pattern),) = places.items()

    def place(name):
        return {field: pattern.format(name) if field == "zone" else [part.format(name) for part in pattern]}

    topology = gpus(*(node(name, 2, **place(where)) for name, where in zip("abcd", "xyzy", strict=True)))
    assert nodes_of(plan(MODEL, topology, job(4))) == ["b", "d"]


def test_a_profile_is_preferred_and_applies_only_if_every_node_has_it():
    topology = gpus(node("a", 2), node("b", 2, network=FAST), node("c", 2, network=FAST))
    plain = {
        "stages": 1,
        "tensor": 1,
        "sharded": False,
    }  # The same traffic, so that only the network differs.
    four, six, two = (plan(MODEL, topology, job(count, 48, **plain)) for count in (4, 6, 2))
    assert (nodes_of(four), four.network_profile) == (["b", "c"], "ib")
    assert six.network_profile is None and "over TCP" in six.notes[-1]
    assert six.step_seconds > four.step_seconds
    assert two.network_profile is None


def test_a_ring_over_tcp_takes_what_its_bytes_need():
    def step(gigabits):
        topology = gpus(1, 1, 1, 1, fabric=Fabric(tcp=Network(gigabits_per_second=gigabits)))
        return plan(MODEL, topology, job(4, 4, stages=1, sharded=False)).step_seconds

    sent_bits = 8 * sum(parameter.size_bytes for parameter in MODEL.parameters) * 2 * 3 / 4
    assert step(1) - step(2) == pytest.approx(sent_bits / 2e9 / 0.9, rel=0.001)


def test_stages_on_one_node_share_its_interface():
    problem, config = (
        Problem(MODEL, gpus(2, 2, 2, 2), "fp32"),
        ParallelConfig(ParallelDims(2, 2), 1, 1, "1f1b", False, False),
    )

    def step(*names):
        stage_nodes = [[(f"node-{name}", 1) for name in stage] for stage in names]
        return problem.split(config, stage_nodes, [32], [False] * 2).step_seconds

    assert step("01", "01") > 1.7 * step("01", "23")


def test_stages_share_a_pod_only_where_that_is_worth_it():
    def pods(graph, **pins):
        return [pod.ranks for pod in plan(graph, gpus(4), job(4, stages=4, **pins)).pods]

    narrow = transformer(layers=12, width=8192, tokens=2048)
    assert pods(WIDE) == pods(narrow, podLayout="PerNode") == [[0, 1, 2, 3]]
    assert pods(narrow) == pods(WIDE, podLayout="PerStage") == [[0], [1], [2], [3]]


def test_a_node_that_takes_one_pod_can_still_run_a_pipeline():
    assert len(plan(MODEL, gpus(node("a", 2, free_pods=1)), job(2, stages=2)).pods) == 1


def test_replicas_go_apart_where_activations_outweigh_gradients():
    found = plan(WIDE, gpus(2, 2), job(4, stages=2, replicas=2))
    assert [stage.nodes for stage in found.stages] == [["node-0", "node-1"]] * 2


def test_stages_before_a_slow_link_run_further_ahead():
    found = plan(MODEL, gpus(1, 1), job(2, 64, size=1, stages=2, schedule="1f1b"))
    assert found.stages[0].actions[:4] == ["0F0", "0F1", "0F2", "0B0"]
    found = plan(MODEL, gpus(2), job(2, 64, size=1, stages=2, schedule="1f1b", podLayout="PerNode"))
    assert found.stages[0].actions[:3] == ["0F0", "0F1", "0B0"]


@pytest.mark.parametrize(
    ("topology", "pins", "words"),
    [
        (gpus(1, 1, fabric=Fabric(tcp=Network(gigabits_per_second=1))), {"replicas": 2}, "gradient exchange"),
        (gpus(2), {"replicas": 2}, "compute ("),
        (gpus(node("a", 1), node("b", 1)), {"stages": 2, "microbatches": 16}, "compute on stage"),
        (gpus(4), {"stages": 4, "microbatches": 1, "podLayout": "PerNode"}, "filling and draining"),
        (gpus(1, 1, fabric=Fabric(tcp=Network(gigabits_per_second=0.1))), {"stages": 2}, "transfers between"),
    ],
)
def test_the_bottleneck_is_named_first(topology, pins, words):
    devices = sum(one.free_devices for one in topology.nodes)
    assert plan(MODEL, topology, job(devices, 16, **pins)).bottleneck.startswith(words)


def test_one_stage_has_no_pipeline_to_fill():
    parts = StepParts(1.0, {"gradient exchange between replicas": 0.1}, [0.2])
    assert bottleneck(parts) == "gradient exchange between replicas (80% of the step); then compute (20%)"


def test_the_alternatives_are_what_their_pins_would_give():
    topology = gpus(node("a", 2, A100), node("b", 2, "NVIDIA-L40S"))
    found = plan(MODEL, topology, job(4))
    ddp, fsdp, pipeline = found.alternatives
    for usual, sharded in ((ddp, False), (fsdp, True)):
        pinned = plan(MODEL, topology, job(4, stages=1, tensor=1, sharded=sharded, gradient_exchange="ring"))
        assert usual.step_seconds == pytest.approx(pinned.step_seconds)
    assert found.lower_bound_seconds < found.step_seconds < pipeline.step_seconds < ddp.step_seconds


def test_an_alternative_that_cannot_run_says_why():
    small = gpus(node("a", 4, device_memory_bytes=6 * GIB))
    assert plan(MODEL, small, job(4)).alternatives[0].remark == "does not fit in memory"
    assert "does not divide" in plan(MODEL, gpus(3), job(3, 32)).alternatives[0].remark
    assert [one.remark for one in plan(MODEL, gpus(1), job(1)).alternatives[1:]] == ["needs two devices"] * 2


def test_more_kinds_of_gpu_and_more_zones_never_hide_the_best_nodes():
    graph = transformer(12, 2048, 32000, 1024, tensor_limit=1)
    singles = [
        "NVIDIA-B200",
        "NVIDIA-H200",
        "NVIDIA-H100-80GB-HBM3",
        "NVIDIA-L40S",
        "NVIDIA-L4",
        "NVIDIA-A10",
    ]
    zoo = gpus(node("a", 6), node("t4", 4, "Tesla-T4"), *(node(name, 1, name) for name in singles))
    assert plan(graph, zoo, job(4)).step_seconds <= plan(graph, gpus(6), job(4)).step_seconds

    even = [node("a", 4, zone="x"), node("b", 4, zone="x")]
    both = gpus(node("c", 7, zone="w"), node("d", 1, zone="w"), *even)
    assert plan(graph, both, job(8)).step_seconds <= plan(graph, gpus(*even), job(8)).step_seconds


def test_nodes_that_take_one_pod_each_are_paired_without_waste():
    topology = gpus(*(node(f"n{i}", count, free_pods=1) for i, count in enumerate([4, 3, 3, 2])))
    found = plan(MODEL, topology, job(12, 48, stages=2, podLayout="PerStage"))
    assert [stage.nodes for stage in found.stages] in (
        [["n0", "n3"], ["n1", "n2"]],
        [["n1", "n2"], ["n0", "n3"]],
    )
