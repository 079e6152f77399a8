"""Nodes that users add, nodes that pretend, and the folders behind claims."""

import json
import uuid
from pathlib import Path

import psutil

from autostage.sandbox.node.modes import Mode
from tests.cluster import Cluster
from tests.sandbox.pods import await_end, await_log, await_ready, container, output, pod, python, status


def test_a_node_created_with_kubectl_takes_gpu_pods_up_to_its_capacity(space: Cluster) -> None:
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "by-hand"}}
    space.kubectl("create", "-f", "-", stdin=json.dumps(node))
    try:
        gpus = {"nvidia.com/gpu": "2"}
        space.patch("node", "by-hand", {"status": {"allocatable": gpus}}, "--subresource=status")
        trainer = container("exit 1", resources={"limits": gpus})
        space.apply(pod("first", trainer))
        await_ready(space, "first")
        assert "nothing runs" in space.logs("first")
        space.apply(pod("second", trainer))
        space.wait(lambda: "Insufficient nvidia.com/gpu" in str(status(space, "second")), "a full node")
        space.kubectl("delete", "pod", "first")
        await_ready(space, "second")
        assert output(
            space, pod("plain", container("echo ran"), nodeSelector={"kubernetes.io/hostname": "by-hand"})
        ) == ["ran"]
    finally:
        space.kubectl("delete", "node", "by-hand")


def test_a_node_with_a_gpu_driver_shows_each_container_the_gpus_that_it_requests(space: Cluster) -> None:
    driver, script = {"PYTHONPATH": "/driver"}, 'echo "${CUDA_VISIBLE_DEVICES-unset}|$PYTHONPATH"'
    own_path = [{"name": "PYTHONPATH", "value": "/own"}]
    with space.node("driven", {"pool": "driven"}, {"nvidia.com/gpu": "4"}, gpu_driver=driver):
        for name, limits, seen in [("two", {"nvidia.com/gpu": "2"}, "0,1"), ("none", {}, "")]:
            main = container(script, resources={"limits": limits}, env=own_path)
            assert output(space, pod(name, main, nodeSelector={"pool": "driven"})) == [f"{seen}|/driver:/own"]


def test_a_malformed_gpu_driver_is_named(space: Cluster) -> None:
    with space.node("garbled", {"pool": "garbled"}, gpu_driver={"COUNT": 8}):
        space.apply(pod("waiting", container("true"), nodeSelector={"pool": "garbled"}))
        space.wait(
            lambda: "of node garbled must be a JSON object" in str(status(space, "waiting")), "the cause"
        )


def test_a_held_pod_keeps_the_status_that_a_user_gives_it(space: Cluster) -> None:
    with space.node("holder", {"pool": "held"}, mode=Mode.HOLD):
        space.apply(pod("held", container("exit 1"), nodeSelector={"pool": "held"}))
        await_ready(space, "held")
        space.patch(
            "pod", "held", {"status": {"phase": "Failed", "reason": "Evicted"}}, "--subresource=status"
        )
        space.kubectl("logs", "--follow", "held")
        assert status(space, "held")["reason"] == "Evicted"
        space.kubectl("delete", "pod", "held", "--timeout=20s")


def test_a_dead_node_ends_its_processes_and_reports_nothing_until_it_returns(space: Cluster) -> None:
    mark = uuid.uuid4().hex

    def alive() -> bool:
        return any(mark in (p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"]))

    with space.node("mortal", {"pool": "mortal"}):
        sleeper = python("import time; print('up'); time.sleep(600)", args=[mark])
        space.apply(pod("victim", sleeper, nodeSelector={"pool": "mortal"}))
        await_log(space, "victim", "up")
        assert alive()
        space.set_node_mode("mortal", Mode.DEAD)
        space.wait(lambda: not alive(), "the process to end")
        assert status(space, "victim")["phase"] == "Running"
        space.set_node_mode("mortal", Mode.RUN)
        ended = await_end(space, "victim")
        assert (ended["reason"], ended["containerStatuses"][0]["ready"]) == ("NodeShutdown", False)
        space.kubectl("delete", "pod", "victim", "--timeout=20s")


def test_a_claim_takes_only_its_own_files_with_it(space: Cluster) -> None:
    earlier = space.volumes / space.namespace / "earlier"
    earlier.mkdir(parents=True)
    (earlier / "model").touch()
    space.claim("earlier")
    (space.claim("fresh", "ReadWriteOnce") / "model").touch()
    space.kubectl("delete", "pvc", "earlier", "fresh")
    space.wait(lambda: space.namespace not in space.kubectl("get", "pv"), "the volumes to go")
    assert [path.name for path in earlier.parent.iterdir()] == ["earlier"]
    assert (earlier / "model").exists()


def test_a_claim_prefers_the_volume_that_the_user_made(space: Cluster, tmp_path: Path) -> None:
    modes, size = {"accessModes": ["ReadWriteOncePod"]}, {"storage": "1Gi"}
    volume = {**modes, "capacity": size, "hostPath": {"path": str(tmp_path)}}
    claim = {**modes, "resources": {"requests": size}}
    space.apply(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "by-hand"}, "spec": volume},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "mine"}, "spec": claim},
    )
    main = container("echo here > /data/file", volumeMounts=[{"name": "data", "mountPath": "/data"}])
    output(
        space, pod("writer", main, volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "mine"}}])
    )
    assert (tmp_path / "file").read_text() == "here\n"
    space.kubectl("delete", "pv", "by-hand", "--wait=false")
