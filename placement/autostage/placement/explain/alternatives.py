"""The usual ways to train a job by hand, each tuned for the free devices, to set beside the plan."""

from collections.abc import Iterator
from typing import Any

from autostage.api.documents.plan import Alternative
from autostage.api.errors import UserError
from autostage.api.resources.job import Devices, JobSpec, Parallelism
from autostage.placement.candidates.candidate import Split
from autostage.placement.config.degrees import pins_for_only
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.search.config_grid import is_coupled
from autostage.placement.search.cuts.equal_layers import layer_starts
from autostage.placement.search.joint import JointSearch
from autostage.placement.search.legal_configs import legal_configs

_PIPELINE = "Equal-layer pipeline"
_PINS: dict[str, dict[str, Any]] = {
    "DDP": {**pins_for_only("replicas"), "sharded": False},
    "FSDP": {**pins_for_only("replicas"), "sharded": True},
    _PIPELINE: pins_for_only("stages"),
}


def alternatives(search: JointSearch, spec: JobSpec) -> Iterator[tuple[Alternative, Split | None]]:
    """Yields DDP, FSDP and an equal-layer pipeline on the job's range of devices, ignoring other pins."""
    devices = Devices(type=spec.devices.type, min=spec.devices.min, max=spec.max_devices)
    for name, pins in _PINS.items():
        parallelism = Parallelism(**pins, gradient_exchange="ring", expert=1, offload=False)
        configs = _configs(search, spec.model_copy(update={"devices": devices, "parallelism": parallelism}))
        if name == _PIPELINE:
            layers = len(layer_starts(search.problem.chains.undivided))
            configs = [c for c in configs if 1 < c.dims.stages <= layers and c.schedule in ("1f1b", "gpipe")]
        if split := search.best_baseline(configs):
            taken = split.candidate.config.dims.devices
            yield (
                Alternative(name=name, devices=taken, step_seconds=split.step_seconds, remark=_how(split)),
                split,
            )
        else:
            yield Alternative(name=name, remark=_why_not(search, spec, name, configs)), None


def _configs(search: JointSearch, spec: JobSpec) -> list[ParallelConfig]:
    try:
        return legal_configs(search.problem.chains, spec)
    except UserError:
        return []


def _how(split: Split) -> str:
    config = split.candidate.config
    parts = [f"micro-batches of {config.micro_batch_size}"]
    parts += [config.schedule] * (config.dims.stages > 1) + ["recomputed"] * any(split.recompute)
    return ", ".join(parts)


def _why_not(search: JointSearch, spec: JobSpec, name: str, configs: list[ParallelConfig]) -> str:
    problem = search.problem
    free = [machine.node.free_devices for machine in problem.cluster.machines]
    usable = max(free, default=0) if problem.topology.single_node else sum(free)
    if any(config.dims.devices <= usable for config in configs):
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
