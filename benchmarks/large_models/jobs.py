"""The jobs and their cluster, as the files that `autostage plan` takes."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

from autostage.api.resources.job import API_VERSION, KIND

_GPUS_PER_NODE = 8
_INFINIBAND = {"feature.node.kubernetes.io/pci-15b3.present": "true"}
_RDMA = "rdma/rdma_shared_device_a"


class LargeJob(NamedTuple):
    """The parameters of `models.job`, on exactly so many GPUs, and the utilisation to reach."""

    params: dict[str, Any]
    batch: int
    gpus: int
    least_utilisation: float


_HALF_OF_THE_LAYERS = {"num_hidden_layers": 24, "output_router_logits": True}
JOBS = {
    "8b": LargeJob({"model": "llama-3-8b", "length": 8192}, 16, 8, 0.40),
    "8b-64k": LargeJob({"model": "llama-3-8b", "length": 65536}, 16, 16, 0.35),
    "8b-128k": LargeJob({"model": "llama-3-8b", "length": 131072}, 2, 16, 0.35),
    "moe": LargeJob({"model": "qwen3-30b-a3b", "length": 4096}, 256, 32, 0.20),
    "moe-balanced": LargeJob({"model": "qwen3-30b-a3b", "length": 8192, **_HALF_OF_THE_LAYERS}, 64, 16, 0.20),
    "70b": LargeJob({"model": "llama-3-70b", "length": 8192}, 128, 64, 0.40),
    "70b-lora": LargeJob({"model": "llama-3-70b", "length": 8192, "lora_rank": 16}, 16, 8, 0),
}


def spec_of(job: LargeJob) -> dict[str, Any]:
    return {
        "entrypoint": "models:job",
        "params": job.params,
        "training": {"steps": 1000, "globalBatchSize": job.batch, "precision": "bf16", "maxGradNorm": 1.0},
        "devices": {"type": "gpu", "min": job.gpus, "max": job.gpus},
    }


def _node(index: int) -> dict[str, Any]:
    gpus = {"product": "NVIDIA-H100-80GB-HBM3", "count": str(_GPUS_PER_NODE), "memory": "81559"}
    labels = _INFINIBAND | {f"nvidia.com/gpu.{name}": value for name, value in gpus.items()}
    resources = {
        "cpu": "192",
        "memory": "2000Gi",
        "pods": "110",
        "nvidia.com/gpu": gpus["count"],
        _RDMA: "63",
    }
    status = {"allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": {"name": f"gpu-{index}", "labels": labels}, "status": status}


def plan_command(job: LargeJob, folder: Path) -> list[str]:
    """Writes the job, its nodes and their network into `folder`, and returns the command that plans it."""
    network = {
        "name": "infiniband",
        "nodeSelector": _INFINIBAND,
        "speed": {"gigabitsPerSecond": 400, "interfaces": _GPUS_PER_NODE, "latencyMicroseconds": 5},
        "resources": {"perPod": {_RDMA: 1}},
    }
    nodes = list(map(_node, range(-(-job.gpus // _GPUS_PER_NODE))))
    documents = {
        "job": {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "large"}, "spec": spec_of(job)},
        "nodes": {"apiVersion": "v1", "kind": "NodeList", "items": nodes},
        "values": {"networkProfiles": [network]},
    }
    files = {name: folder / f"{name}.yaml" for name in documents}
    for name, document in documents.items():
        files[name].write_text(json.dumps(document))
    (folder / "models.py").write_text(Path(__file__).with_name("models.py").read_text())
    options = ["--cluster", str(files["nodes"]), "--values", str(files["values"]), "--output", "json"]
    return [str(Path(sys.executable).with_name("autostage")), "plan", str(files["job"]), *options]
