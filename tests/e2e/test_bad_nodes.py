"""Nodes whose hardware fails jobs, and nodes that fall silent."""

import json
import time

import pytest

from autostage.api.hardware.node_faults import FAULTS_ANNOTATION
from autostage.sandbox.node.modes import Mode
from tests.operator.driving import Pool, await_phase, await_reason, gpu_pool, holding, operator_metrics
from tests.operator.fixtures import exited

SMALL = {"devices": {}, "parallelism": {}, "backoffLimit": 0}
NO_GPU = exited(1, {"reason": "NoGPU", "message": "torch sees no GPU", "final": False})


def node_of(pool, name):
    return pool.cluster.get("apj", name)["status"]["plan"]["pods"][0]["node"]


def test_a_retry_moves_off_a_bad_node_for_free_and_two_tenants_close_it(cluster):
    with cluster.fresh_namespace() as a, cluster.fresh_namespace() as b, gpu_pool(a, 2, 4) as ours:
        theirs, (bad, good) = Pool(b, ours.name, ours.nodes), ours.nodes
        only_there = {"pod": {"nodeSelector": {"kubernetes.io/hostname": bad}}, **SMALL}

        def meet_the_fault(pool, name):
            cluster.kubectl("cordon", good)
            (pod,) = pool.run(pool.job(name, **SMALL))
            cluster.kubectl("uncordon", good)
            time.sleep(0.5)
            pool.set_status(pod, NO_GPU)
            pool.running(name, attempt=2, failures=0)
            assert node_of(pool, name) == good

        meet_the_fault(ours, "first")
        meet_the_fault(ours, "second")
        ours.submit(ours.job("third", **only_there))
        assert "1 closed after faults" in await_reason(a, "third", "Admitted", "InsufficientDevices")

        meet_the_fault(theirs, "first")  # So the node was still open to them.
        theirs.submit(theirs.job("second", **only_there))
        assert "1 closed after faults" in await_reason(b, "second", "Admitted", "InsufficientDevices")
        assert operator_metrics(cluster)["autostage_node_closed", bad, "all"] == 1
        assert "closed to all jobs" in cluster.kubectl("describe", "node", bad).partition("Events:")[2]

        cluster.kubectl("annotate", "node", bad, f"{FAULTS_ANNOTATION}-")
        ours.running("third")
        theirs.running("second")


@pytest.mark.slow
def test_nodes_that_fall_silent_together_are_not_taken_for_dead_and_one_alone_is(namespace):
    def silence(node):
        namespace.set_node_mode(node, Mode.DEAD)
        ready = {"type": "Ready", "status": "Unknown", "lastTransitionTime": "2020-01-01T00:00:00Z"}
        patch = json.dumps({"status": {"conditions": [ready]}})
        namespace.kubectl("patch", "node", node, "--subresource=status", "-p", patch)

    with gpu_pool(namespace, nodes=4) as pool:
        pods = pool.run(pool.job())
        taken = {namespace.get("pod", pod)["spec"]["nodeName"] for pod in pods}
        others = sorted(set(pool.nodes) - taken)
        for node in (*others, *taken):
            silence(node)
        namespace.wait(
            lambda: "not taken for dead" in namespace.get("apj", "job")["status"]["message"], "the silence"
        )
        assert all("deletionTimestamp" not in pod["metadata"] for pod in holding(namespace, "job"))
        namespace.kubectl("delete", "node", min(taken))
        job = await_phase(namespace, "job", "Restarting", "Waiting", failures=0)
        assert job["status"]["lastFailure"]["reason"] == "NodeLost"
