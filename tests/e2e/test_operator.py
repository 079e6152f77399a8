"""A job's life on a real control plane, with GPU nodes whose pods run nothing."""

import json
import time
from collections.abc import Iterator

import pytest

from autostage.api.documents.assignment import Assignment
from autostage.api.resources.job import JOB_LABEL, STAGE_LABEL
from tests.cluster import Cluster
from tests.operator.driving import Pool, await_phase, await_reason, condition, gpu_pool, holding, stage_pods
from tests.operator.fixtures import GPU, exited, trainer_status

CRASH = {"reason": "UserCodeFailed", "message": "ZeroDivisionError in train.py:7"}
PEER_LOST = {"reason": "PeerLost", "message": "rank 1 closed its connection"}


@pytest.fixture
def pool(namespace: Cluster) -> Iterator[Pool]:
    with gpu_pool(namespace) as found:
        yield found


def test_the_scheduler_binds_gpu_pods_where_the_plan_put_them(namespace: Cluster) -> None:
    with gpu_pool(namespace, nodes=2, gpus=2) as pool:
        namespace.claim("runs")
        trainer = {
            "name": "trainer",
            "env": [{"name": "NCCL_DEBUG", "value": "INFO"}],
            "resources": {"requests": {"cpu": "1500m"}, "limits": {"memory": "4Gi"}},
        }
        pins = {"devices": {"min": 4}, "parallelism": {"stages": 2, "replicas": 2}}
        names = pool.run(pool.job(pod={"containers": [trainer]}, output={"claimName": "runs"}, **pins))

        plan = namespace.get("apj", "job")["status"]["plan"]
        pods = [namespace.get("pod", name) for name in names]
        assert sorted(pod["spec"]["nodeName"] for pod in pods) == pool.nodes
        for stage, (pod, planned) in enumerate(zip(pods, plan["pods"], strict=True)):
            assert pod["spec"]["nodeName"] == planned["node"]
            assert condition(pod, "PodScheduled")["status"] == "True"
            assert pod["metadata"]["labels"].items() >= {JOB_LABEL: "job", STAGE_LABEL: str(stage)}.items()
            (container,) = pod["spec"]["containers"]
            assert container["resources"] == {
                "requests": {GPU: "2", "cpu": "3", "memory": "8Gi"},
                "limits": {GPU: "2", "memory": "8Gi"},
            }
            nccl = [(v["name"], v["value"]) for v in container["env"] if "NCCL" in v["name"]]
            assert sorted(nccl) == [
                ("NCCL_DEBUG", "INFO"),
                ("NCCL_SOCKET_IFNAME", "eth0"),
                ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
            ]
            assert {"name": "autostage-shm", "emptyDir": {"medium": "Memory"}} in pod["spec"]["volumes"]
        config_map = namespace.get("configmap", plan["configMap"])
        assignment = Assignment.from_json(config_map["data"]["assignment.json"])
        assert (assignment.output_dir, assignment.cores_per_device) == ("/output/job", 1.5)
        assert assignment.rendezvous_host.startswith(f"{names[0]}.{pods[0]['spec']['subdomain']}.")

        report = {"version": 1, "attempt": 1, "step": 10, "loss": 0.25, "stepSeconds": 0.1}
        pool.report("job", progress=json.dumps(report))
        for name in names:
            pool.set_status(name, exited(0))
        job = await_phase(namespace, "job", "Succeeded")
        assert "job/model on claim runs" in condition(job, "Complete")["message"]
        assert namespace.kubectl("get", "apj").split()[7:13] == ["job", "Succeeded", "4", "2", "10", "0.25"]
        assert "warnings" not in job["status"]


def test_a_failure_frees_the_gang_and_names_the_first_cause(pool: Pool) -> None:
    cluster = pool.cluster
    first = pool.run(pool.job(backoffLimit=1))
    pool.set_status(first[0], exited(1, PEER_LOST))
    pool.set_status(first[1], exited(1, CRASH))
    second = pool.running("job", attempt=2, restarts=1, failures=1)
    assert cluster.get("apj", "job")["status"]["lastFailure"]["pod"] == first[1]
    assert {pod["metadata"]["name"] for pod in stage_pods(cluster, "job")} == {first[1], *second}

    pool.set_status(second[0], exited(1, CRASH))
    assert CRASH["message"] in await_reason(cluster, "job", "Failed", "BackoffLimitExceeded")
    cluster.wait(lambda: not holding(cluster, "job"), "the survivor to be stopped")
    described = cluster.kubectl("describe", "apj", "job")
    assert CRASH["message"] in described.partition("Events:")[2]


def test_deleted_and_evicted_pods_do_not_spend_the_backoff_limit(pool: Pool) -> None:
    cluster = pool.cluster
    cluster.kubectl("delete", "pod", pool.run(pool.job(backoffLimit=0))[1], "--wait=false")
    victim = pool.running("job", attempt=2)[0]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": victim}}
    path = f"/api/v1/namespaces/{cluster.namespace}/pods/{victim}/eviction"
    cluster.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))
    pool.running("job", attempt=3, restarts=2, failures=0)
    assert cluster.get("apj", "job")["status"]["lastFailure"]["reason"] == "PodEvicted"


def test_a_sidecar_keeps_neither_the_job_running_nor_its_devices(pool: Pool) -> None:
    sidecar = {"name": "shipper", "image": "shipper", "command": ["sleep", "600"]}
    for name in pool.run(pool.job(pod={"containers": [{"name": "trainer"}, sidecar]})):
        shipping = trainer_status({"running": {}}) | {"name": "shipper"}
        pool.set_status(name, {"containerStatuses": [*exited(0)["containerStatuses"], shipping]})
    await_phase(pool.cluster, "job", "Succeeded")
    pool.cluster.wait(lambda: not holding(pool.cluster, "job"), "the devices")


def test_suspend_deadline_and_time_to_live(pool: Pool) -> None:
    cluster = pool.cluster
    pool.run(pool.job())
    cluster.patch("apj", "job", {"spec": {"suspend": True}})
    job = await_phase(cluster, "job", "Suspended", observedGeneration=2)
    assert "startTime" not in job["status"]
    cluster.wait(lambda: not stage_pods(cluster, "job"), "the pods to go")

    cluster.patch("apj", "job", {"spec": {"suspend": False}})
    pool.running("job", attempt=2, restarts=0)
    cluster.patch("apj", "job", {"spec": {"activeDeadlineSeconds": 2}})
    await_reason(cluster, "job", "Failed", "DeadlineExceeded")
    cluster.wait(lambda: not holding(cluster, "job"), "the devices")

    cluster.patch("apj", "job", {"spec": {"ttlSecondsAfterFinished": 1}})
    cluster.wait(lambda: not cluster.get("apj", "job"), "the job to expire")
    kinds = "pods,services,configmaps,serviceaccounts,roles,rolebindings"
    cluster.wait(lambda: not cluster.items(kinds, JOB_LABEL), "its children to be collected")


def test_awkward_names_and_applying_a_name_again(namespace: Cluster) -> None:
    names = ["a" * 62 + "1", "a" * 62 + "2", "7b.llama." + "x" * 16 + ".v2"]
    with gpu_pool(namespace, nodes=1, gpus=6) as pool:
        pool.submit(*map(pool.job, names))
        earlier, *_ = map(pool.running, names)
        namespace.kubectl("delete", "apj", names[0])
        assert not set(earlier) & set(pool.run(pool.job(names[0])))
        assert len(stage_pods(namespace, names[0])) == 2


def test_jobs_that_share_a_read_write_once_claim_share_its_node(namespace: Cluster) -> None:
    namespace.claim("disk", "ReadWriteOnce")
    with gpu_pool(namespace, nodes=2, gpus=3) as pool:
        first, second = (pool.job(name, output={"claimName": "disk"}) for name in ("first", "second"))
        pool.run(first)
        assert len({pod["spec"]["nodeName"] for pod in stage_pods(namespace, "first")}) == 1
        pool.submit(second)
        assert "claim disk" in await_reason(namespace, "second", "Admitted", "InsufficientDevices")
        namespace.kubectl("delete", "apj", "first")
        pool.running("second")


def test_a_waiting_job_starts_when_a_node_is_uncordoned_and_idle_jobs_are_not_written(pool: Pool) -> None:
    cluster = pool.cluster
    cluster.kubectl("cordon", pool.nodes[0])
    pool.submit(pool.job())
    assert "1 cordoned" in await_reason(cluster, "job", "Admitted", "InsufficientDevices")
    cluster.kubectl("uncordon", pool.nodes[0])
    pod = pool.running("job")[0]
    before = cluster.get("apj", "job")["metadata"]["resourceVersion"]
    cluster.kubectl("annotate", "pod", pod, "touched=yes")
    pool.report("job", progress="{not json")
    time.sleep(1.5)
    assert cluster.get("apj", "job")["metadata"]["resourceVersion"] == before
