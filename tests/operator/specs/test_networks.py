"""Network profiles: reading them, counting their resources, and giving them to pods."""

import json
from pathlib import Path

import pytest

from autostage.api.bundled import bundled
from autostage.api.errors import UserError
from autostage.api.hardware.cluster_settings import PROFILE_ANNOTATION, ClusterSettings
from autostage.api.hardware.topology import Fabric, Network, Topology
from autostage.api.manifests.helm_values import read_settings
from autostage.operator.core.settings import Settings
from autostage.operator.core.template import check_template
from autostage.operator.nodes.inventory import topology_for
from autostage.operator.specs.pods import stage_pods
from autostage.placement import plan
from tests.operator.fixtures import GPU, Object, graph, job_of, node, spec_of, template

SPEED = {"gigabitsPerSecond": 200, "interfaces": 4, "latencyMicroseconds": 10}
FAST = {
    "name": "fast",
    "nodeSelector": {"net": "fast"},
    "speed": SPEED,
    "resources": {"perPod": {"rdma/hca": 1}, "perGpu": {"example.com/vf": 2}},
    "annotations": {"example.com/networks": "rail", "example.com/mtu": "9000"},
    "capabilities": ["IPC_LOCK"],
    "env": {"NCCL_IB_HCA": "mlx5", "NCCL_IB_GID_INDEX": 3, "NCCL_SOCKET_IFNAME": "net1"},
}
SETTINGS = ClusterSettings.model_validate({"networkProfiles": [FAST]})
DECLINED = {"metadata": {"annotations": {PROFILE_ANNOTATION: "none"}}}


def offer(hcas: int = 8, vfs: int = 8, net: str = "fast", busy_vfs: int = 0, **spec: object) -> Topology:
    found = node("a", 4, labels={"net": net})
    found["status"]["allocatable"] |= {"rdma/hca": hcas, "example.com/vf": vfs}
    other = {
        "spec": {"nodeName": "a", "containers": [{"resources": {"limits": {"example.com/vf": busy_vfs}}}]}
    }
    return topology_for(spec_of(**{"devices": {"min": 4}} | spec), [found], [other], settings=SETTINGS)


@pytest.mark.parametrize(
    ("case", "applies", "free_pods"),
    [
        ({}, True, None),
        ({"hcas": 2}, True, 2),
        ({"hcas": 0}, False, None),
        ({"busy_vfs": 1}, False, None),
        ({"busy_vfs": 4, "devices": {"min": 2}}, True, None),
        ({"net": "slow"}, False, None),
        ({"hcas": 2, "template": DECLINED}, False, None),
        ({"devices": {"type": "cpu"}}, False, None),
    ],
)
def test_a_node_has_a_profile_while_its_resources_are_free(
    case: Object, applies: bool, free_pods: int | None
) -> None:
    (found,) = offer(**case).nodes
    assert found.network == (Network(profile="fast", **SPEED) if applies else None)
    assert found.free_pods == free_pods
    assert found.free_devices >= 4


def pod_with_profile(own: Object) -> tuple[Object, Object]:
    spec = {"devices": {"min": 4}, "parallelism": {"replicas": 4}, "template": own}
    job = job_of(**spec)
    (pod,) = stage_pods(job, "runtime", 1, plan(graph(), offer(**spec), job.spec), SETTINGS.profile("fast"))
    return pod, pod["spec"]["containers"][0]


def variables(container: Object) -> list[tuple[str, str]]:
    return [(entry["name"], entry.get("value")) for entry in container["env"]]


def test_a_pod_gets_its_profile() -> None:
    pod, trainer = pod_with_profile({})
    assert trainer["resources"]["limits"] == {GPU: "4", "rdma/hca": "1", "example.com/vf": "8"}
    assert trainer["resources"]["limits"].items() <= trainer["resources"]["requests"].items()
    assert trainer["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert (FAST["annotations"] | {PROFILE_ANNOTATION: "fast"}).items() <= pod["metadata"][
        "annotations"
    ].items()
    assert {("NCCL_IB_GID_INDEX", "3"), ("NCCL_SOCKET_IFNAME", "net1")} <= set(variables(trainer))
    assert ("NCCL_SOCKET_IFNAME", "eth0") not in variables(trainer)


def test_the_template_wins_over_the_profile() -> None:
    own = {
        "env": [{"name": "NCCL_IB_HCA", "value": "mine"}],
        "resources": {"limits": {"example.com/vf": 1}},
        "securityContext": {"capabilities": {"add": ["SYS_NICE", "IPC_LOCK"]}},
    }
    pod, trainer = pod_with_profile(
        template(own) | {"metadata": {"annotations": {"example.com/mtu": "1500"}}}
    )
    assert [value for name, value in variables(trainer) if name == "NCCL_IB_HCA"] == ["mine"]
    assert trainer["resources"]["limits"]["example.com/vf"] == "4"
    assert trainer["securityContext"]["capabilities"]["add"] == ["SYS_NICE", "IPC_LOCK"]
    assert pod["metadata"]["annotations"]["example.com/mtu"] == "1500"


def test_a_template_can_decline_a_profile_but_not_choose_one() -> None:
    check_template(spec_of(template=DECLINED), field_names=False)
    with pytest.raises(UserError, match="nodeSelector"):
        check_template(spec_of(template={"metadata": {"annotations": {PROFILE_ANNOTATION: "fast"}}}), False)


def test_the_charts_defaults_are_the_planners() -> None:
    settings = read_settings([bundled("charts/autostage/values.yaml")])
    assert settings.fabric_for_planner() == ClusterSettings().fabric_for_planner() == Fabric()


def test_values_files_merge_as_in_helm_and_reach_the_topology(tmp_path: Path) -> None:
    sheet = "memoryGib: 48, fp32Teraflops: 90, bf16Teraflops: 360, memoryGigabytesPerSecond: 960"
    first, second = tmp_path / "first.yaml", tmp_path / "second.yaml"
    first.write_text("image: {tag: x}\nfabric: {oversubscription: 4, tcp: {gigabitsPerSecond: 25}}\n")
    second.write_text(f"fabric: {{tcp: {{interfaces: 2}}}}\ngpuCatalogue: [{{product: Z 9, {sheet}}}]\n")
    topology = topology_for(spec_of(), [], [], settings=read_settings([first, second]))
    assert topology.fabric == Fabric(oversubscription=4, tcp=Network(gigabits_per_second=25, interfaces=2))
    assert topology.catalogue["Z 9"].bf16_teraflops == 360


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"networkProfile": []}, "did you mean networkProfiles"),
        ({"fabric": {"tcp": {"gigabitPerSecond": 1}}}, "did you mean gigabitsPerSecond"),
        ({"fabric": {"oversubscription": 0.5}}, "fabric.oversubscription"),
        ({"networkProfiles": [FAST, FAST]}, "2 profiles are named fast"),
        ({"networkProfiles": [{"name": "fast"}]}, "networkProfiles[0].speed: is required"),
        ({"networkProfiles": [FAST | {"nodeSelector": {"ib": True}}]}, "put it in quotes"),
        ({"networkProfiles": [FAST | {"capabilities": ["CAP_IPC_LOCK"]}]}, "without CAP_"),
        ({"networkProfiles": [FAST | {"resources": {"perPod": {"cpu": 1}}}]}, "cpu cannot come from"),
        ({"networkProfiles": [FAST | {"resources": {"perGpu": {"a/b": "500m"}}}]}, "whole number"),
    ],
)
def test_bad_values_are_explained_by_the_cli_and_at_start_up(
    values: Object, words: str, tmp_path: Path
) -> None:
    path = tmp_path / "values.yaml"
    path.write_text(json.dumps(values))
    with pytest.raises(UserError) as from_file:
        read_settings([path])
    with pytest.raises(UserError) as at_start_up:
        Settings.from_environment({"AUTOSTAGE_RUNTIME_IMAGE": "x", "AUTOSTAGE_CLUSTER": path.read_text()})
    assert str(path) in from_file.value.message
    assert words in from_file.value.message and words in at_start_up.value.message
