import subprocess
import sys

import pytest

from autostage.api.hardware.topology import Node
from autostage.operator.core.objects import REQUIRED
from autostage.operator.nodes.claims import Claim, modes_in_use, trace_nodes
from autostage.operator.nodes.inventory import topology_for
from tests.operator.fixtures import GIB, GPU, Object, node, spec_of, template

CPU = {"type": "cpu"}


def asking(part: str = "requests", **amounts: str) -> Object:
    return {"name": "c", "resources": {part: amounts}}


def pod_on(name: str, phase: str = "Running", **spec: object) -> Object:
    metadata = {"namespace": "team", "name": "other"}
    return {"metadata": metadata, "spec": {"nodeName": name, **spec}, "status": {"phase": phase}}


def only_node(nodes: list[Object], pods: list[Object], **spec: object) -> Node:
    (found,) = topology_for(spec_of(**spec), nodes, pods).nodes
    return found


SIDECAR = asking(cpu="2") | {"restartPolicy": "Always"}


@pytest.mark.parametrize(
    ("pod", "free"),
    [
        (pod_on("a", containers=[asking(cpu="1500m"), asking(cpu="0.5")]), 14),
        (pod_on("a", containers=[asking("limits", cpu="3")]), 13),
        (pod_on("a", containers=[{"resources": {"requests": {"cpu": 1}, "limits": {"cpu": 9}}}]), 15),
        (pod_on("a", containers=[asking(cpu="1")], initContainers=[asking(cpu="5"), asking(cpu="4")]), 11),
        (pod_on("a", containers=[asking(cpu="1")], initContainers=[SIDECAR]), 13),
        (pod_on("a", containers=[asking(cpu="1")], initContainers=[SIDECAR, asking(cpu="5")]), 9),
        (pod_on("a", containers=[asking(cpu="1")], initContainers=[asking(cpu="5"), SIDECAR]), 11),
        (pod_on("a", containers=[asking(cpu="1")], overhead={"cpu": "250m"}), 14),
        (pod_on("a", containers=[asking(cpu="1")], resources={"requests": {"cpu": "6"}}), 10),
        (pod_on("a", "Succeeded", containers=[asking(cpu="8")]), 16),
        (pod_on("", "Pending", containers=[asking(cpu="8")]), 16),
        (pod_on("b", containers=[asking(cpu="8")]), 16),
    ],
)
def test_other_pods_take_what_the_scheduler_counts(pod: Object, free: int) -> None:
    assert only_node([node("a")], [pod], devices=CPU).free_devices == free


def test_gpus_are_read_from_their_labels_and_limited_by_the_trainers_requests() -> None:
    labels = {f"{GPU}.product": "NVIDIA-L4", f"{GPU}.memory": "23034"}
    nodes = [node("a", gpus=8, labels=labels)]
    busy = [pod_on("a", containers=[asking("limits", **{GPU: "3"})])]
    found = only_node(nodes, busy)
    assert (found.free_devices, found.product, found.device_memory_bytes) == (5, "NVIDIA-L4", 23034 * 2**20)
    assert (
        only_node(nodes, busy, template=template({"resources": {"requests": {"cpu": 4}}})).free_devices == 4
    )
    assert (
        only_node(nodes, [], template=template({"resources": {"limits": {"memory": "30Gi"}}})).free_devices
        == 2
    )
    assert only_node([node("a", gpus=2)], busy).free_devices == 0
    assert only_node([node("a", gpus=2, labels={f"{GPU}.memory": "lots"})], []).device_memory_bytes is None


def test_a_cpu_device_is_the_trainers_request_and_sidecars_come_with_each_pod() -> None:
    shape = template(
        {"resources": {"requests": {"cpu": "4", "memory": "2Gi"}}}, asking(cpu="2", memory="1Gi")
    )
    found = only_node([node("a")], [], devices=CPU | {"min": 3}, template=shape)
    assert (found.free_devices, found.free_pods, found.cores_per_device) == (3, 2, 4)
    assert (found.device_memory_bytes, found.pod_memory_bytes) == (2 * GIB, GIB)


def requiring(*terms: list[tuple[str, str, list[str]]]) -> Object:
    rules = [[{"key": k, "operator": o, "values": v} for k, o, v in term] for term in terms]
    return {
        "affinity": {
            "nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": r} for r in rules]}}
        }
    }


TAINT = {"key": "team", "value": "red", "effect": "NoSchedule"}


@pytest.mark.parametrize(
    ("node_spec", "pod", "cause"),
    [
        ({"unschedulable": True}, {}, "cordoned"),
        ({"taints": [TAINT]}, {}, "tainted team"),
        ({"taints": [TAINT]}, {"tolerations": [{"key": "team", "value": "blue"}]}, "tainted team"),
        ({"taints": [TAINT]}, {"tolerations": [TAINT | {"effect": "NoExecute"}]}, "tainted team"),
        ({"taints": [TAINT]}, {"tolerations": [{"key": "team", "value": "red"}]}, None),
        ({"taints": [TAINT]}, {"tolerations": [{"operator": "Exists"}]}, None),
        ({"taints": [TAINT | {"effect": "PreferNoSchedule"}, TAINT | {"key": GPU}]}, {}, None),
        ({}, {"nodeSelector": {"rack": "8"}}, "outside the template's nodeSelector"),
        ({}, {"nodeSelector": {"rack": "7"}}, None),
        ({}, requiring([("rack", "Gt", ["6"]), ("zone", "NotIn", ["x"])]), None),
        ({}, requiring([("zone", "Exists", [])], [("rack", "In", ["7"])]), None),
        (
            {},
            requiring([("rack", "Exists", []), ("rack", "Lt", ["7"])]),
            "outside the template's node affinity",
        ),
        ({}, {"initContainers": [asking(cpu="17")]}, "short of free cpu"),
    ],
)
def test_nodes_are_left_out_with_a_cause(node_spec: Object, pod: Object, cause: str | None) -> None:
    nodes = [node("a", gpus=1, labels={"rack": "7"}, **node_spec)]
    topology = topology_for(spec_of(template={"spec": pod}), nodes, [])
    assert (len(topology.nodes), topology.excluded) == ((0, {cause: 1}) if cause else (1, {}))


def test_dead_and_gpuless_nodes_are_left_out() -> None:
    dead = node("a", gpus=1)
    dead["status"]["conditions"][0]["status"] = "Unknown"
    assert topology_for(spec_of(), [dead, node("b")], []).excluded == {"not ready": 1, "without GPUs": 1}


def test_a_volume_confines_the_job_and_its_trace_pod() -> None:
    nodes = [node("a", 1, labels={"zone": "x"}), node("b", 1, labels={"zone": "y"}), node("c")]
    zone = requiring([("zone", "In", ["y"])])["affinity"]["nodeAffinity"][REQUIRED]
    topology = topology_for(spec_of(), nodes, [], [Claim("team", "disk", ("ReadWriteOnce",), True, zone)])
    assert ([found.name for found in topology.nodes], topology.single_node) == (["b"], True)
    assert not topology_for(spec_of(), nodes, [], [Claim("team", "nfs", ("ReadWriteMany",))]).single_node

    unbound = Claim("team", "disk", ("ReadWriteOnce",), bound=False)
    assert trace_nodes(spec_of(), [unbound], nodes, []) == ["a", "b"]
    user = pod_on("c", volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "disk"}}])
    assert trace_nodes(spec_of(), [unbound], nodes, [user]) == ["c"]


def mounting(**source: object) -> Object:
    return {
        "template": template(
            volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "disk", **source}}]
        )
    }


@pytest.mark.parametrize(
    ("spec", "offered", "single_node"),
    [
        ({"output": {"claimName": "disk"}}, ["ReadWriteOnce", "ReadOnlyMany"], True),
        (mounting(), ["ReadWriteOnce", "ReadOnlyMany"], True),
        (mounting(readOnly=True), ["ReadWriteOnce", "ReadOnlyMany"], False),
        (mounting(), ["ReadOnlyMany"], False),
    ],
)
def test_only_readers_share_a_disk_between_nodes(spec: Object, offered: list[str], single_node: bool) -> None:
    assert Claim("team", "disk", modes_in_use(spec_of(**spec), "disk", offered)).single_node == single_node


def test_the_cli_can_import_it_without_the_kubernetes_libraries() -> None:
    check = "import sys, autostage.operator.nodes.inventory; assert 'kubernetes' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
