"""One job trains through every fault, and ends with the weights of an undisturbed run."""

import json

import pytest

from autostage.sandbox.node.modes import Mode
from tests.e2e.gating import DEVICE_MILLICORES, GatedJob, component, cpu_pool, paused
from tests.operator.driving import (
    await_phase,
    await_reason,
    holding,
    operator_process,
    queues,
    upgrade,
)
from tests.operator.fixtures import manifest, template


def nodes_of(status):
    return {pod["node"] for pod in status["plan"]["pods"]}


class Ordeal:
    def __init__(self, job):
        self.job, self.cluster, self.status = job, job.cluster, job.training()

    def recovers_from(self, reason, failures):
        self.status = self.job.training(after_attempt=self.status["attempt"])
        assert (self.status["lastFailure"]["reason"], self.status["failures"]) == (reason, failures)

    def the_operator_goes_away(self):
        component(self.cluster, "kube-apiserver").kill()
        operator_process(self.cluster).kill()
        steps = self.job.steps_done()
        self.cluster.wait(
            lambda: not self.cluster.run("kubectl", "get", "apj", check=False).returncode, "the API"
        )
        upgrade(self.cluster, "--set=operator.stuckPodSeconds=5")
        self.cluster.wait(lambda: self.job.status["progress"]["step"] > steps + 1, "progress to be reported")
        assert self.job.training()["attempt"] == 1

    def the_job_itself_fails(self):
        for failures, (fault, reason) in enumerate({"crash": "ProcessDied", "hang": "Stalled"}.items(), 1):
            self.job.inject(fault)
            self.recovers_from(reason, failures)
        peak = max(pod["peakMemoryBytes"] for pod in self.status["plan"]["pods"])
        self.job.inject("oom")
        self.recovers_from("OutOfMemory", 3)
        assert max(pod["peakMemoryBytes"] for pod in self.status["plan"]["pods"]) < peak

    def a_node_is_drained_and_the_next_one_is_taken_first(self, pod):
        cluster, drained = self.cluster, min(nodes_of(self.status))
        with paused(component(cluster, "kube-scheduler")):
            cluster.kubectl("drain", drained, "--force", "--delete-emptydir-data")
            starting = await_phase(cluster, self.job.name, "Starting", attempt=self.status["attempt"] + 1)[
                "status"
            ]
            assert starting["lastFailure"]["reason"] == "PodEvicted"
            (taken,) = nodes_of(starting) - nodes_of(self.status)
            container = {
                "name": "rival",
                "image": "rival",
                "resources": {"requests": {"cpu": f"{DEVICE_MILLICORES}m"}},
            }
            spec = {**pod, "nodeName": taken, "containers": [container]}
            cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "rival"}, "spec": spec})
            cluster.kubectl("uncordon", drained)
        self.recovers_from("Unschedulable", 3)
        assert taken not in nodes_of(self.status)
        cluster.kubectl("delete", "pod", "rival", "--force")

    def a_node_dies(self):
        dead = self.status["plan"]["pods"][1]["node"]
        self.cluster.set_node_mode(dead, Mode.DEAD)
        # What Kubernetes would write most of a minute later.
        silent = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
        self.cluster.kubectl("patch", "node", dead, "--subresource=status", "-p", json.dumps(silent))
        self.recovers_from("NodeLost", 3)
        assert dead not in nodes_of(self.status)


@pytest.mark.slow
def test_a_job_trains_through_every_fault(cluster):
    with (
        cluster.fresh_namespace("baseline") as inside,
        cpu_pool(inside, nodes=3, devices=1) as (_, pod),
        queues(inside, team={"namespaces": [inside.namespace]}),
    ):
        settings = {"checkpointEverySteps": 2, "stallTimeoutSeconds": 10}
        shape = {"devices": {"type": "cpu", "min": 2}, "parallelism": {"stages": 2}}
        job = GatedJob(inside, "sturdy", pod, 300, settings, backoffLimit=3, **shape)
        unpullable = template({"image": "registry.invalid/trainer"})
        inside.apply(manifest("no-image", template=unpullable, activeDeadlineSeconds=20))
        try:
            ordeal = Ordeal(job)
            ordeal.the_operator_goes_away()
            ordeal.the_job_itself_fails()
            ordeal.a_node_is_drained_and_the_next_one_is_taken_first(pod)
            ordeal.a_node_dies()
        finally:
            upgrade(cluster, "--reset-values")
        job.finish_and_compare()

        assert "cannot pull image" in await_reason(inside, "no-image", "Failed", "DeadlineExceeded")
        assert not holding(inside, "no-image")
        assert {pod["status"]["phase"] for pod in inside.items("pods")} == {"Succeeded"}
        inside.wait(
            lambda: inside.get("apq", "team")["status"]["cpuDevices"]["used"] == 0, "nothing to be held"
        )
