"""Small nodes, pods, jobs and graphs for the operator's tests."""

import json
from datetime import UTC, datetime
from typing import Any

from autostage.api.documents.graph import Graph, Op, Parameter
from autostage.api.hardware.gpus import Gpu, NodeGpus
from autostage.api.resources.job import API_VERSION, KIND, JobSpec
from autostage.operator.core.job import Job

Object = dict[str, Any]

GPU = "nvidia.com/gpu"
GIB = 2**30


def manifest(name: str = "job", **spec: Any) -> Object:
    training = {"steps": 10, "globalBatchSize": 8}
    defaults = {"entrypoint": "train:job", "training": training, "output": {"discard": True}}
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": defaults | spec}


def spec_of(**spec: Any) -> JobSpec:
    return JobSpec.model_validate(manifest(**spec)["spec"])


def job_of(name: str = "job", **spec: Any) -> Job:
    raw = manifest(name, **spec)
    raw["metadata"] |= {
        "namespace": "team",
        "uid": f"abcdef-{name}"[:36],
        "generation": 1,
        "resourceVersion": "1",
        "creationTimestamp": "2030-01-01T00:00:00Z",
    }
    return Job(raw)


def template(trainer: Object | None = None, *others: Object, **pod: Any) -> Object:
    return {"spec": {"containers": [{"name": "trainer", **(trainer or {})}, *others], **pod}}


def node(name: str, gpus: int = 0, cpu: str = "16", labels: Object | None = None, **spec: Any) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "uid": name, "resourceVersion": "1", "labels": labels or {}},
        "spec": spec,
        "status": {
            "allocatable": {"cpu": cpu, "memory": "64Gi", "pods": "110", GPU: str(gpus)},
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


def record(gpus: int, link: str = "NV12", **gpu: Any) -> str:
    """What the topology agent publishes for a node whose GPUs are all linked alike."""
    links = [["X" if i == j else link for j in range(gpus)] for i in range(gpus)]
    return NodeGpus(gpus=[Gpu(**gpu)] * gpus, links=links).model_dump_json()


def graph(layers: int = 4, layer_bytes: int = 2**20) -> Graph:
    """A chain of equal layers, in the format that every release reads."""
    size = (0, 4096)
    ops = [Op(name="x", kind="input", output_bytes=size)] + [
        Op(
            name=f"linear{i}",
            kind="linear",
            module=f"layers.{i}",
            inputs=[i],
            parameters=[i],
            flops=(0, 10**9),
            backward_flops=(0, 2 * 10**9),
            output_bytes=size,
            needs_grad=True,
            cut_after=i < layers - 1,
        )
        for i in range(layers)
    ]
    weights = [
        Parameter(name=f"w{i}", elements=layer_bytes // 4, size_bytes=layer_bytes) for i in range(layers)
    ]
    return Graph(version=1, fingerprint="chain", ops=ops, parameters=weights)


def exited(code: int, report: Object | str = "", at: datetime | None = None, reason: str = "Error") -> Object:
    """A pod's status after its trainer has ended. `report` is the termination message."""
    message = report if isinstance(report, str) else json.dumps({"version": 1, **report})
    finished = (at or datetime.now(UTC)).strftime("%Y-%m-%dT%H:%M:%SZ")
    state = {"terminated": {"exitCode": code, "reason": reason, "message": message, "finishedAt": finished}}
    return {"phase": "Failed" if code else "Succeeded", "containerStatuses": [trainer_status(state)]}


def trainer_status(state: Object) -> Object:
    return {
        "name": "trainer",
        "image": "image",
        "imageID": "",
        "ready": False,
        "restartCount": 0,
        "state": state,
    }
