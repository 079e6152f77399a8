"""What the inventory reads from a node's labels and its topology record."""

import json

import pytest

from autostage.api.hardware.gpus import GPUS_ANNOTATION
from autostage.api.hardware.topology import Node
from autostage.operator.nodes.inventory import topology_for
from autostage.placement import DoesNotFit, plan
from tests.operator.fixtures import GIB, GPU, Object, graph, node, record, spec_of

A100 = {f"{GPU}.product": "NVIDIA-A100-SXM4-40GB", f"{GPU}.memory": "40960", f"{GPU}.count": "2"}
RECORD = record(2, product="NVIDIA A100-SXM4-40GB", memory_bytes=40 * GIB)
MIG = {f"{GPU}.product": "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", f"{GPU}.memory": "4864", f"{GPU}.count": "14"}


def annotated(labels: Object, text: str | None, devices: int = 2) -> Object:
    found = node("a", devices, labels=labels)
    found["metadata"]["annotations"] = {} if text is None else {GPUS_ANNOTATION: text}
    return found


def offered(labels: Object, text: str | None = None) -> Node:
    (found,) = topology_for(spec_of(), [annotated(labels, text)], []).nodes
    return found


def test_a_record_gives_the_links_and_stands_in_for_missing_labels() -> None:
    found = offered({}, RECORD)
    assert (found.product, found.device_memory_bytes) == ("NVIDIA A100-SXM4-40GB", 40 * GIB)
    assert found.gpus.links == [["X", "NV12"], ["NV12", "X"]]
    assert offered(A100, record(2, "SYS")).gpus.links[0][1] == "SYS"


def test_a_node_of_mixed_gpus_counts_as_its_smallest() -> None:
    mixed = json.loads(RECORD)
    mixed["gpus"][1] |= {"product": "Tesla T4", "memoryBytes": 15 * GIB}
    found = offered(A100, json.dumps(mixed))
    assert (found.product, found.device_memory_bytes) == ("Tesla T4", 15 * GIB)


def test_slices_that_no_label_describes_are_not_taken_for_whole_gpus() -> None:
    sliced = record(2, product="NVIDIA A100-SXM4-40GB", memory_bytes=40 * GIB, mig=True)
    topology = topology_for(spec_of(), [annotated({}, sliced, 14)], [])
    assert any("MIG" in note for note in plan(graph(), topology, spec_of()).notes)
    with pytest.raises(DoesNotFit):
        plan(graph(layer_bytes=GIB // 2), topology, spec_of())


def test_sliced_gpus_beside_whole_ones_are_left_out_of_the_links() -> None:
    mixed = json.loads(record(3))
    mixed["gpus"][0]["mig"] = True
    assert offered(A100, json.dumps(mixed)).gpus.links == [["X", "NV12"], ["NV12", "X"]]


UNUSABLE = {
    "not JSON": RECORD[:-20],
    "version None": "[]",
    "version 2": RECORD.replace('"version":1', '"version":2'),
    "links.0.1": RECORD.replace("NV12", "fast"),
    "a row and a column": RECORD.replace(',["NV12","X"]', ""),
    "longer than": RECORD + " " * 2**16,
    "is not JSON": "[" * 50_000,
}


@pytest.mark.parametrize("cause", UNUSABLE)
def test_an_unusable_record_is_logged_once_and_the_labels_stand(
    cause: str, caplog: pytest.LogCaptureFixture
) -> None:
    assert offered(A100, UNUSABLE[cause]) == offered(A100, UNUSABLE[cause]) == offered(A100)
    (line,) = caplog.messages
    assert "Node a" in line and cause in line


@pytest.mark.parametrize(
    ("labels", "text", "devices", "shared_by", "mebibytes", "has_links"),
    [
        (A100 | {f"{GPU}.replicas": "4"}, RECORD, 8, 4, 10240, True),
        (A100 | {f"{GPU}.replicas": "4"}, None, 8, 4, 10240, False),
        (A100 | {f"{GPU}.replicas": "0"}, None, 2, 1, 40960, False),
        (A100 | {f"{GPU}.replicas": "9" * 63}, None, 2, 1, 40960, False),
        ({}, RECORD, 8, 4, 10240, True),
        (MIG, RECORD, 14, 1, 4864, False),
        (A100, record(1), 2, 1, 40960, False),
    ],
    ids=["sliced", "sliced-no-agent", "zero", "absurd", "sliced-no-labels", "mig", "outdated"],
)
def test_divided_gpus_are_sized_and_planned_on(
    labels: Object, text: str | None, devices: int, shared_by: int, mebibytes: int, has_links: bool
) -> None:
    topology = topology_for(spec_of(), [annotated(labels, text, devices)], [])
    (found,) = topology.nodes
    assert (found.shared_by, found.device_memory_bytes) == (shared_by, mebibytes * 2**20)
    assert (found.gpus is not None) == has_links
    assert plan(graph(), topology, spec_of()).devices == 1


def family(prefix: str, **values: str) -> Object:
    return {prefix + name.removeprefix("_"): value for name, value in values.items()}


AWS = family("topology.k8s.aws/network-node-layer-", _3="rack", _1="wide", _2="middle")


@pytest.mark.parametrize(
    ("labels", "switches"),
    [
        (family("cloud.google.com/gce-topology-", host="h", subblock="rack", block="wide"), ["wide", "rack"]),
        (AWS, ["wide", "middle", "rack"]),
        (family("fabric.topograph.run/tier-", _0="rack", _1="wide") | AWS, ["wide", "rack"]),
        (
            family(
                "network.topology.nvidia.com/", accelerator="nvl", leaf="rack", spine="middle", core="wide"
            ),
            ["wide", "middle", "rack"],
        ),
        (family("network.topology.nvidia.com/", accelerator="nvl"), ["nvl"]),
        ({}, []),
    ],
)
def test_switches_run_from_the_widest_to_the_rack(labels: Object, switches: list[str]) -> None:
    found = offered(labels | {"topology.kubernetes.io/zone": "east"})
    assert (found.zone, found.switches) == ("east", switches)
