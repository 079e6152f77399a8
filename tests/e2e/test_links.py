"""A job takes the better-linked nodes when it has the choice. The worse ones always come first by name."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from autostage.api.bundled import bundled
from autostage.api.hardware.cluster_settings import PROFILE_ANNOTATION
from autostage.api.hardware.gpus import GPUS_ANNOTATION
from autostage.api.manifests.helm_values import read_settings
from autostage.api.resources.job import JOB_LABEL
from autostage.operator.core.settings import Settings
from autostage.sandbox.node.modes import MODE_ANNOTATION, Mode
from tests.cluster import Cluster, Object
from tests.operator.driving import POOL_LABEL, Pool, await_reason, stage_pods, upgrade
from tests.operator.fixtures import GPU, graph, record

CHART = bundled("charts/autostage")
EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))
INFINIBAND = CHART / "examples" / "infiniband.yaml"
HCA = "rdma/rdma_shared_device_a"
MODEL = graph(layer_bytes=2**28)
REPLICAS = {"replicas": 2}
TAINTED = {"taints": [{"key": GPU, "value": "present", "effect": "NoSchedule"}]}
"""Or an upgraded operator could land on a node that holds its pods."""


def gpu_node(gpus: int = 1, labels: Object | None = None, link: str = "", **more: str) -> Object:
    return {
        "labels": {f"{GPU}.product": "NVIDIA-A100-PCIE-40GB", f"{GPU}.memory": "40960", **(labels or {})},
        "annotations": {
            MODE_ANNOTATION: Mode.HOLD,
            **({GPUS_ANNOTATION: record(gpus, link)} if link else {}),
        },
        "capacity": {GPU: str(gpus), "cpu": "16", "memory": "64Gi", **more},
    }


@contextmanager
def pool_of(cluster: Cluster, *nodes: Object) -> Iterator[Pool]:
    cluster.need_sandbox()
    name = f"links-{uuid.uuid4().hex[:6]}"
    objects = [
        {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {
                "name": f"{name}-{index}",
                "labels": node["labels"] | {POOL_LABEL: name},
                "annotations": node["annotations"],
            },
            "spec": TAINTED,
            "status": {"capacity": node["capacity"]},
        }
        for index, node in enumerate(nodes)
    ]
    selector = f"{POOL_LABEL}={name}"
    try:
        cluster.apply(*objects)
        cluster.wait(lambda: all(n["spec"] == TAINTED for n in cluster.items("nodes", selector)), "nodes")
        yield Pool(cluster, name, [item["metadata"]["name"] for item in objects])
    finally:
        cluster.kubectl("delete", "nodes", "--selector", selector, "--wait=false")


def nodes_taken(pool: Pool, name: str = "job") -> list[int]:
    pool.running(name)
    return sorted(pool.nodes.index(pod["spec"]["nodeName"]) for pod in stage_pods(pool.cluster, name))


def test_nvlink_is_taken_over_pcie(namespace: Cluster) -> None:
    with pool_of(namespace, *(gpu_node(2, link=link) for link in ("SYS", "NV12", "PIX"))) as pool:
        pool.submit(pool.job(parallelism=REPLICAS), model=MODEL)
        assert nodes_taken(pool) == [1]


def test_one_rack_is_taken_over_two(namespace: Cluster) -> None:
    racks = ({"network.topology.nvidia.com/leaf": rack} for rack in "abcbd")
    with pool_of(namespace, *(gpu_node(labels=rack) for rack in racks)) as pool:
        pool.submit(pool.job(parallelism=REPLICAS), model=MODEL)
        assert nodes_taken(pool) == [1, 3]


def test_a_network_profile_from_helm_to_the_pods_and_away_again(namespace: Cluster) -> None:
    (profile,) = read_settings([INFINIBAND]).network_profiles
    fast = gpu_node(labels=profile.node_selector, **{HCA: "1"})
    without_plugin = gpu_node(labels=profile.node_selector)
    with (
        namespace.fresh_namespace("privileged") as allowed,
        pool_of(allowed, gpu_node(), without_plugin, fast, fast, gpu_node()) as pool,
    ):
        try:
            upgrade(namespace, "--values", INFINIBAND)
            restricted = Pool(namespace, pool.name, pool.nodes)
            restricted.submit(pool.job(parallelism=REPLICAS), model=MODEL)
            refusal = await_reason(namespace, "job", "Admitted", "Refused")
            assert all(words in refusal for words in ("IPC_LOCK", "profile infiniband", PROFILE_ANNOTATION))
            namespace.kubectl("delete", "apj", "job")

            allowed.apply(pool.job(parallelism=REPLICAS))
            (tracing,) = allowed.wait(lambda: allowed.items("pods", JOB_LABEL), "the trace pod")
            assert not any(words in json.dumps(tracing) for words in (HCA, "IPC_LOCK", "NCCL_NET", "ipoib"))
            pool.report("job", graph=MODEL.pack())
            assert nodes_taken(pool) == [2, 3]
            assert allowed.get("apj", "job")["status"]["plan"]["networkProfile"] == "infiniband"
            pods = stage_pods(allowed, "job")
            for pod in pods:
                (trainer,) = pod["spec"]["containers"]
                assert trainer["resources"]["limits"] == {GPU: "1", HCA: "1"}
                assert trainer["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
                assert {"name": "NCCL_NET", "value": "IB"} in trainer["env"]
                assert profile.annotations.items() <= pod["metadata"]["annotations"].items()
        finally:
            upgrade(namespace, "--reset-values")

        pool.running("job", attempt=1)
        allowed.kubectl("delete", "pod", pods[0]["metadata"]["name"], "--wait=false")
        pool.running("job", attempt=2)
        assert "networkProfile" not in allowed.get("apj", "job")["status"]["plan"]


def operator_settings(cluster: Cluster, *flags: object) -> Settings:
    deployment = yaml.safe_load(cluster.helm("template", CHART, "-s", "templates/deployment.yaml", *flags))
    variables = deployment["spec"]["template"]["spec"]["containers"][0]["env"]
    # The kubelet reads $$ as $.
    return Settings.from_environment(
        {v["name"]: v["value"].replace("$$", "$") for v in variables if "value" in v}
    )


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_operator_and_the_cli_read_an_example_alike(
    cluster: Cluster, example: Path, tmp_path: Path
) -> None:
    sheet = {"memoryGib": 48, "fp32Teraflops": 90.5, "bf16Teraflops": 360, "memoryGigabytesPerSecond": 960}
    more = tmp_path / "more.yaml"
    more.write_text(
        json.dumps({"fabric": {"tcp": {"interfaces": 2}}, "gpuCatalogue": [{"product": "Z $$9", **sheet}]})
    )
    settings = operator_settings(cluster, "--values", example, "--values", more).cluster
    assert settings.network_profiles and settings == read_settings([example, more])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("networkProfiles[0].speed.gigabitsPerSecond=0", "gigabitsPerSecond"),
        ("networkProfiles[0].resources.perPod.cpu=1", "cpu"),
        ("networkProfiles[0].capabilities={CAP_IPC_LOCK}", "capabilities"),
        (
            "networkProfiles[1].name=infiniband,networkProfiles[1].speed.gigabitsPerSecond=1,"
            "networkProfiles[1].speed.latencyMicroseconds=1",
            "two profiles are named infiniband",
        ),
    ],
)
def test_helm_refuses_a_bad_profile(cluster: Cluster, change: str, words: str) -> None:
    result = cluster.run("helm", "template", CHART, "--values", INFINIBAND, "--set", change, check=False)
    assert result.returncode and words in result.stderr
