"""Drives jobs on a real control plane without training.

The sandbox holds pods on nodes in hold mode: they look alive and run nothing. A test then plays the pod's
part, by writing its report and its status, which is all that the operator ever sees of a pod.
"""

import json
import urllib.request
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from autostage.api.bundled import bundled
from autostage.api.documents.graph import Graph
from autostage.api.resources.job import API_VERSION, JOB_LABEL, STAGE_LABEL
from autostage.sandbox.addons.chart import DEFAULT_OUTPUT
from autostage.sandbox.layout import OPERATOR_NAMESPACE, RELEASE
from autostage.sandbox.node.modes import Mode
from tests.cluster import Cluster
from tests.operator.fixtures import GPU, Object, graph, manifest

POOL_LABEL = "example.com/pool"
ELASTIC = {
    "devices": {"min": 1, "max": 4},
    "parallelism": {},
    "training": {"steps": 10**8, "globalBatchSize": 96},
    "output": {},
}
"""A job that gains from more GPUs, and can resume."""


def condition(job: Object, kind: str) -> Object:
    return next((c for c in job.get("status", {}).get("conditions", []) if c["type"] == kind), {})


def await_phase(cluster: Cluster, name: str, *phases: str, timeout: float = 60, **fields: Any) -> Object:
    """The job, once it is in one of the phases and its status has the given fields."""

    def probe() -> Object | None:
        job = cluster.get("apj", name)
        status = job.get("status", {})
        return job if status.get("phase") in phases and fields.items() <= status.items() else None

    return cluster.wait(probe, f"{name} to be {' or '.join(phases)} {fields or ''}", timeout)


def await_reason(cluster: Cluster, name: str, kind: str, reason: str, timeout: float = 60) -> str:
    """The condition's message, once it has the reason."""

    def probe() -> Object | None:
        found = condition(cluster.get("apj", name), kind)
        return found if found.get("reason") == reason else None

    return cluster.wait(probe, f"{name} to have {kind} with reason {reason}", timeout)["message"]


def stage_pods(cluster: Cluster, name: str) -> list[Object]:
    return cluster.items("pods", f"{JOB_LABEL}={name},{STAGE_LABEL}")


def holding(cluster: Cluster, name: str) -> list[Object]:
    """The stage pods that hold devices."""
    return [p for p in stage_pods(cluster, name) if p["status"]["phase"] not in ("Succeeded", "Failed")]


def operator_pod(cluster: Cluster) -> Object:
    (pod,) = cluster.within(OPERATOR_NAMESPACE).items("pods", "app.kubernetes.io/component=operator")
    return pod


def operator_process(cluster: Cluster) -> psutil.Process:
    """Looked for under this test's own sandbox only."""
    supervisor = psutil.Process(int(cluster.need_sandbox().pid_file.read_text().split()[0]))
    (found,) = (
        child
        for child in supervisor.children(recursive=True)
        if child.is_running()
        and child.name().startswith("python")
        and child.cmdline()[1:] == ["-m", "autostage.operator"]
    )
    return found


def operator_metrics(cluster: Cluster) -> dict[tuple[str, ...], float]:
    """By name and the labels' values."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{operator_pod(cluster)['status']['podIP']}:8080/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def upgrade(cluster: Cluster, *flags: object) -> None:
    system = cluster.within(OPERATOR_NAMESPACE)
    system.helm("upgrade", RELEASE, bundled("charts/autostage"), DEFAULT_OUTPUT, *flags)
    system.kubectl("rollout", "status", "deployment/autostage-operator", "--timeout=120s")


@contextmanager
def queues(cluster: Cluster, **specs: Object) -> Iterator[None]:
    """While there is one, a job of any other namespace waits."""
    header = {"apiVersion": API_VERSION, "kind": "AutoParallelQueue"}
    cluster.apply(*({**header, "metadata": {"name": name}, "spec": spec} for name, spec in specs.items()))
    try:
        cluster.wait(lambda: all("status" in item for item in cluster.items("apq")), "the queues' status")
        yield
    finally:
        cluster.kubectl("delete", "apq", *specs)


@dataclass(frozen=True)
class Pool:
    """GPU nodes of one test's own, and that test's namespace."""

    cluster: Cluster
    name: str
    nodes: list[str]

    def job(self, name: str = "job", pod: Object | None = None, **spec: Any) -> Object:
        pinned = {"devices": {"min": 2}, "parallelism": {"stages": 2, "podLayout": "PerStage"}}
        template = {"spec": {"nodeSelector": {POOL_LABEL: self.name}, **(pod or {})}}
        return manifest(name, **pinned | {"template": template} | spec)

    def report(self, name: str, **data: str) -> None:
        """Write to the report as the job's pods do, with their rights."""

        def trace_or_stage_pod() -> list[Object]:
            return self.cluster.items("pods", f"{JOB_LABEL}={name},autostage.dev/job-uid={uid}")

        uid = self.cluster.get("apj", name)["metadata"]["uid"]
        pod = self.cluster.wait(trace_or_stage_pod, f"a pod of {name}")[0]
        volume = next(v for v in pod["spec"]["volumes"] if v["name"] == "autostage-assignment")
        assignment = self.cluster.get("configmap", volume["configMap"]["name"])["data"]["assignment.json"]
        user = f"system:serviceaccount:{self.cluster.namespace}:{pod['spec']['serviceAccountName']}"
        self.cluster.patch(
            "configmap", json.loads(assignment)["report"]["name"], {"data": data}, "--as", user
        )

    def report_step(self, name: str, step: int, seconds: float = 0.085) -> None:
        attempt = self.cluster.get("apj", name)["status"]["attempt"]
        progress = {"version": 1, "attempt": attempt, "step": step, "loss": 1, "stepSeconds": seconds}
        self.report(name, progress=json.dumps(progress))

    def submit(self, *jobs: Object, model: Graph | None = None) -> None:
        """Apply jobs and answer for their trace pods."""
        self.cluster.apply(*jobs)
        for job in jobs:
            self.report(job["metadata"]["name"], graph=(model or graph()).pack())

    def run(self, job: Object) -> list[str]:
        """The names of the stage pods, once they run."""
        self.submit(job)
        return self.running(job["metadata"]["name"])

    def running(self, name: str, **fields: Any) -> list[str]:
        job = await_phase(self.cluster, name, "Running", **fields)
        return [pod["name"] for pod in job["status"]["plan"]["pods"]]

    def set_status(self, pod: str, status: Object) -> None:
        self.cluster.patch("pod", pod, {"status": status}, "--subresource=status")


@contextmanager
def gpu_pool(cluster: Cluster, nodes: int = 2, gpus: int = 1) -> Iterator[Pool]:
    name = f"gpu-{uuid.uuid4().hex[:6]}"
    labels = {POOL_LABEL: name, f"{GPU}.product": "NVIDIA-A100-SXM4-40GB", f"{GPU}.memory": "40960"}
    size = {GPU: str(gpus), "cpu": "16", "memory": "64Gi"}
    taint = {"key": GPU, "value": "present", "effect": "NoSchedule"}
    with ExitStack() as stack:
        names = [
            stack.enter_context(cluster.node(f"{name}-{i}", labels, size, [taint], Mode.HOLD))
            for i in range(nodes)
        ]
        yield Pool(cluster, name, names)
