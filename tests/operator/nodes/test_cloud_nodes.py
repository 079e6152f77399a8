"""Nodes as GKE and EKS label them, and nodes whose GPUs are shared."""

import pytest

from autostage.api.hardware.gpus import GPUS_ANNOTATION
from autostage.operator.nodes.inventory import topology_for
from autostage.placement import plan
from autostage.placement.hardware.node_devices import EFFICIENCY, device_of
from tests.operator.fixtures import GIB, GPU, Object, graph, node, record, spec_of

GKE = "cloud.google.com/gke"
KARPENTER_A100 = {"karpenter.k8s.aws/instance-gpu-name": "a100"}
SHARED = {f"{GPU}.product": "NVIDIA-L4-SHARED", f"{GPU}.replicas": "4", f"{GPU}.count": "1"}


def figures(item: Object) -> tuple[int, float]:
    """Nominal bf16 TFLOP/s and GiB of one device."""
    topology = topology_for(spec_of(), [item], [])
    device = device_of(topology.nodes[0], topology, "bf16")
    return round(device.flops_per_second / EFFICIENCY / 1e12), device.memory_bytes / GIB


@pytest.mark.parametrize(
    ("labels", "teraflops", "gib"),
    [
        ({f"{GKE}-accelerator": "nvidia-h100-mega-80gb"}, 989, 79),
        ({f"{GKE}-accelerator": "nvidia-a100-80gb"}, 312, 80),
        ({f"{GKE}-accelerator": "nvidia-tesla-a100", f"{GKE}-gpu-partition-size": "3g.20gb"}, 134, 19),
        ({f"{GKE}-accelerator": "nvidia-l4", f"{GKE}-max-shared-clients-per-gpu": "4"}, 30, 5.5),
        ({"eks.amazonaws.com/instance-gpu-name": "l40s"}, 362, 45),
        (KARPENTER_A100, 312, 40),
        (KARPENTER_A100 | {f"{GPU}.product": "NVIDIA-A100-SXM4-80GB"}, 312, 80),
    ],
)
def test_a_clouds_labels_stand_in_for_feature_discovery(labels: Object, teraflops: int, gib: float) -> None:
    assert figures(node("a", 4, labels=labels)) == (teraflops, gib)


def test_a_record_goes_before_a_clouds_short_name() -> None:
    item = node("a", 2, labels=KARPENTER_A100)
    text = record(2, product="NVIDIA A100-SXM4-80GB", memory_bytes=80 * GIB)
    item["metadata"]["annotations"] = {GPUS_ANNOTATION: text}
    assert topology_for(spec_of(), [item], []).nodes[0].product == "NVIDIA A100-SXM4-80GB"


@pytest.mark.parametrize("labels", [SHARED, {f"{GPU}.product": "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb"}])
def test_no_two_ranks_get_parts_of_one_gpu(labels: Object) -> None:
    spec = spec_of(devices={"min": 2, "max": 8})
    topology = topology_for(spec, [node(name, 4, labels=labels) for name in "ab"], [])
    pods = plan(graph(), topology, spec).pods
    assert sorted(pod.node for pod in pods for _ in pod.ranks) == ["a", "b"]


def test_a_job_that_needs_several_shares_of_a_node_is_warned() -> None:
    spec = spec_of(devices={"min": 2})
    chosen = plan(graph(), topology_for(spec, [node("a", 4, labels=SHARED)], []), spec)
    assert chosen.devices == 2 and any("the same GPU" in note for note in chosen.notes)
