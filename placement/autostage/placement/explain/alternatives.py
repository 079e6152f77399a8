"""The usual ways to train a job by hand, each tuned for the free devices, to set beside the plan."""

from collections.abc import Iterator
from typing import Any

from autostage.api.documents.plan import Alternative
from autostage.api.errors import UserError
from autostage.api.resources.job import Devices, JobSpec, Parallelism
from autostage.placement.search.candidate import Split
from autostage.placement.search.cuts.equal_layers import layer_starts
from autostage.placement.search.joint import Search
from autostage.placement.search.shapes import Shape, is_coupled, legal_shapes

_PIPELINE = "Equal-layer pipeline"
_WAYS: dict[str, dict[str, Any]] = {
    "DDP": {"stages": 1, "tensor": 1, "sharded": False},
    "FSDP": {"stages": 1, "tensor": 1, "sharded": True},
    _PIPELINE: {"replicas": 1, "tensor": 1},
}


def alternatives(search: Search, spec: JobSpec) -> Iterator[tuple[Alternative, Split | None]]:
    """Within the job's range of devices, whatever else it pins."""
    devices = Devices(type=spec.devices.type, min=spec.devices.min, max=spec.max_devices)
    for name, pins in _WAYS.items():
        parallelism = Parallelism(**pins, gradient_exchange="ring")
        shapes = _shapes(search, spec.model_copy(update={"devices": devices, "parallelism": parallelism}))
        if name == _PIPELINE:
            layers = len(layer_starts(search.problem.chains[1]))
            shapes = [s for s in shapes if 1 < s.stages <= layers and s.schedule in ("1f1b", "gpipe")]
        if split := search.best_by_hand(shapes):
            taken = split.candidate.shape.devices
            yield (
                Alternative(name=name, devices=taken, step_seconds=split.step_seconds, remark=_how(split)),
                split,
            )
        else:
            yield Alternative(name=name, remark=_why_not(search, spec, name, shapes)), None


def _shapes(search: Search, spec: JobSpec) -> list[Shape]:
    try:
        return legal_shapes(search.problem.chains, spec)
    except UserError:
        return []


def _how(split: Split) -> str:
    shape = split.candidate.shape
    parts = [f"micro-batches of {shape.micro_batch_size}"]
    parts += [shape.schedule] * (shape.stages > 1) + ["recomputed"] * any(split.recompute)
    return ", ".join(parts)


def _why_not(search: Search, spec: JobSpec, name: str, shapes: list[Shape]) -> str:
    problem = search.problem
    free = [machine.node.free_devices for machine in problem.cluster.machines]
    usable = max(free, default=0) if problem.topology.single_node else sum(free)
    if any(shape.devices <= usable for shape in shapes):
        return "does not fit in memory"
    if name != "DDP" and min(usable, spec.max_devices) < 2:
        return "needs two devices"
    if name != _PIPELINE and is_coupled(problem.graph, spec) and not problem.graph.division.over_replicas:
        return "the loss couples samples"
    if name == _PIPELINE:
        return "the model cannot be split" if problem.graph.whole_reason else "more devices than layers"
    if name == "FSDP" and spec.training.gradient_compression != "none":
        return "it cannot compress gradients"
    if name == "FSDP" and problem.graph.whole_weights_reason:
        return "the weights cannot be sharded"
    return "the batch does not divide between the devices"
