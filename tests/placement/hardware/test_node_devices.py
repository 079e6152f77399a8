"""What a node's GPUs are taken to be, and what the user is told about guesses."""

import pytest

from autostage.api.hardware.gpus import Gpu, NodeGpus
from autostage.api.hardware.topology import DataSheet, Node, Topology
from autostage.placement.hardware.node_devices import (
    EFFICIENCY,
    GIB,
    device_of,
    guesses_note,
    unused_gpu_notes,
)
from tests.runtime.topology.boards import matrix

A100, H100 = "NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3"


def recorded(*gpus):
    return NodeGpus(gpus=list(gpus), links=matrix(len(gpus), lambda i, j: "PIX"))


def judge(product=None, catalogue=None, free_devices=1, **fields):
    """Nominal bf16 TFLOP/s, GiB and the note."""
    node = Node(name="a", free_devices=free_devices, free_memory_bytes=0, product=product, **fields)
    topology = Topology(device_type="gpu", nodes=[node], catalogue=catalogue or {})
    device = device_of(node, topology, "bf16")
    teraflops = round(device.flops_per_second / EFFICIENCY / 1e12, 1)
    return teraflops, round(device.memory_bytes / GIB, 1), guesses_note(node, topology)


@pytest.mark.parametrize(
    ("product", "teraflops", "gib"),
    [
        ("NVIDIA-A100-80GB-PCIe", 312, 80),
        ("NVIDIA-H100-PCIe", 756, 79),
        (H100, 989, 79),
        ("NVIDIA-H20", 148, 95),
        ("NVIDIA-H20-3e", 148, 139),
        ("NVIDIA-B300-SXM6-AC", 2250, 268),
        ("NVIDIA-GB300", 2500, 277),
        ("NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition", 480, 95),
        ("NVIDIA-RTX-PRO-6000-Blackwell-Max-Q-Workstation-Edition", 439, 95),
        ("NVIDIA-GH200-480GB", 989, 95),
        ("NVIDIA-L4", 121, 22),
        ("NVIDIA-L40S", 362, 45),
        ("NVIDIA-RTX-6000-Ada-Generation", 364, 45),
        ("NVIDIA GeForce RTX 2080 Ti", 14.2, 11),
        ("Tesla-V100-SXM2-32GB", 15.7, 32),
        ("Tesla-V100-PCIE-32GB", 14, 32),
    ],
)
def test_names_find_their_sheet(product, teraflops, gib):
    assert judge(product) == (teraflops, gib, None)


@pytest.mark.parametrize(
    ("fields", "teraflops", "gib", "note"),
    [
        ({"product": "Quadro-RTX-6000"}, 8.1, 15, "not in the catalogue"),
        ({"product": "NVIDIA GeForce RTX 4090 Laptop GPU"}, 8.1, 15, "not in the catalogue"),
        ({"gpus": recorded(Gpu(product="Z9", memory_bytes=9 * GIB))}, 8.1, 9, "as the T4."),
        ({"product": f"{A100}-MIG-3g.40gb"}, 133.7, 38, "3/7"),
        ({"product": f"{A100} MIG 1c.3g.40gb"}, 44.6, 38, "1/7"),
        ({"product": "Z9-MIG-0g.0gb"}, 1.2, 1.8, "T4, and is a MIG slice"),
        ({"gpus": recorded(Gpu(product=A100, memory_bytes=80 * GIB, mig=True))}, 44.6, 9.5, "1/7"),
        ({"product": A100, "shared_by": 4}, 78, 20, "costed as 1/4"),
        ({"product": A100, "shared_by": 4, "device_memory_bytes": 20 * GIB}, 78, 20, "is shared"),
        ({"product": f"{A100}-SHARED"}, 156, 40, "is shared"),
        ({"product": H100, "gpus": recorded(Gpu(product=H100), Gpu(product=A100))}, 312, 79, "the worst"),
        ({"product": "NVIDIA-L4", "free_devices": 2}, 121, 22, "No topology agent"),
    ],
)
def test_a_guess_is_cautious_and_noted(fields, teraflops, gib, note):
    *figures, caveat = judge(**fields)
    assert figures == [teraflops, gib]
    assert note in caveat


@pytest.mark.parametrize(
    ("labels", "gib", "teraflops", "kin"),
    [
        ({"family": "blackwell", "compute_capability": "10"}, 280, 2250, "the B300"),
        ({"compute_capability": "14.0"}, 500, 2250, "the B300"),
        ({"family": "blackwell"}, 96, 480, "the RTX PRO 6000"),
        ({"family": "ada-lovelace", "compute_capability": "8"}, 11, 60.5, "50% of the L4"),
        ({"gpus": recorded(Gpu(product="Z9", compute_capability="9.0"))}, 80, 756, "the H100 PCIE"),
        ({}, 80, 312, "the A100 PCIE 80GB"),
        ({"compute_capability": "6.1"}, 24, 8.1, "the T4"),
    ],
)
def test_an_unknown_gpu_is_estimated_from_its_labels(labels, gib, teraflops, kin):
    *figures, caveat = judge("Z9", device_memory_bytes=gib * GIB, **labels)
    assert figures == [teraflops, gib]
    assert f"not in the catalogue, so it is costed as {kin}." in caveat


def test_an_unknown_gpu_is_named_when_it_is_passed_over():
    nodes = [
        Node(name=name, product=product, free_devices=1, free_memory_bytes=0)
        for name, product in {"a": H100, "b": A100, "c": "Z9", "d": "Z9"}.items()
    ]
    topology = Topology(device_type="gpu", nodes=nodes)
    (note,) = unused_gpu_notes(topology, {"a"})
    assert "GPU Z9 was passed over" in note
    assert unused_gpu_notes(topology, {"c"}) == []


def test_the_record_stands_in_for_labels():
    card = Gpu(product=A100, memory_bytes=70 * GIB)
    assert judge(gpus=recorded(card, card), free_devices=2) == (312, 70, None)
    assert judge("in-house-name", gpus=recorded(card, Gpu(product=H100, mig=True))) == (312, 70, None)
    assert judge(A100, gpus=recorded(card), device_memory_bytes=60 * GIB) == (312, 60, None)


def test_links_need_no_note_on_a_switched_board():
    assert judge(H100, free_devices=8)[2] is None


def test_the_most_specific_override_goes_before_the_catalogue():
    catalogue = {
        name: DataSheet(memory_gib=10, fp32_teraflops=1, bf16_teraflops=rate, memory_gigabytes_per_second=1)
        for name, rate in {"": 1, "a100": 2, "A100-80GB": 3, "z9": 4}.items()
    }
    assert judge(A100, catalogue) == (3, 10, None)
    assert judge("Acme-Z9", catalogue) == (4, 10, None)
    assert judge(H100, catalogue) == (989, 79, None)
