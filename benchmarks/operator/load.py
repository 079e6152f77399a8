"""The nodes and jobs. Their pods are held by the sandbox: they look alive and run nothing."""

from autostage.api.documents.graph import Graph, Op, Parameter
from autostage.api.resources.job import API_VERSION, KIND
from autostage.operator.core.objects import Object
from autostage.operator.core.requests import GPU
from autostage.sandbox.node.modes import MODE_ANNOTATION, Mode

NAMESPACES = [f"team-{index}" for index in range(10)]
NODE_GPUS, MODELS, _LAYERS = 8, 10, 12
_PRODUCT = {f"{GPU}.product": "NVIDIA-A100-SXM4-80GB"}


def node(number: int) -> Object:
    metadata = {"name": f"gpu-{number}", "labels": _PRODUCT, "annotations": {MODE_ANNOTATION: Mode.HOLD}}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": metadata,
        "spec": {"taints": [{"key": GPU, "effect": "NoSchedule"}]},
        "status": {"capacity": {GPU: str(NODE_GPUS), "cpu": "96", "memory": "1Ti"}},
    }


def gpus_of(number: int) -> int:
    return 1 + number % 2


def job(number: int) -> Object:
    """It has a pod for each GPU."""
    spec = {
        "entrypoint": "train:job",
        "training": {"steps": 100_000, "globalBatchSize": 32},
        "devices": {"min": gpus_of(number)},
        "parallelism": {"stages": gpus_of(number), "podLayout": "PerStage"},
        "output": {"discard": True},
        "template": {"spec": {"nodeSelector": _PRODUCT}},
    }
    metadata = {"name": f"job-{number}", "namespace": NAMESPACES[number // 2 % len(NAMESPACES)]}
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}


def number_of(job_name: str) -> int:
    return int(job_name.removeprefix("job-"))


def graph(number: int) -> Graph:
    """One of a few small chains."""
    width = 512 + 64 * (number // 20 % MODELS)
    size, flops = (0, 512 * width), 256 * width**2
    layers = [
        Op(
            name=f"layer{index}",
            kind="linear",
            inputs=[index],
            parameters=[index],
            flops=(0, flops),
            backward_flops=(0, 2 * flops),
            output_bytes=size,
            saved_bytes=size,
            needs_grad=True,
            cut_after=index < _LAYERS - 1,
        )
        for index in range(_LAYERS)
    ]
    weights = [Parameter(name=f"w{i}", elements=width**2, size_bytes=4 * width**2) for i in range(_LAYERS)]
    ops = [Op(name="batch", kind="input", output_bytes=size), *layers]
    return Graph(fingerprint=str(width), ops=ops, parameters=weights)
