"""Says what a job that does not fit is short of, and what would fit."""

from typing import NamedTuple

from autostage.api.encoding.units import format_bytes
from autostage.api.hardware.topology import Node, Topology
from autostage.api.resources.job import JobSpec
from autostage.placement.candidates.candidate import Split
from autostage.placement.config.degrees import group_size
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.memory import nominal_bytes
from autostage.placement.errors import DoesNotFit
from autostage.placement.explain.memory_parts import memory_parts
from autostage.placement.explain.remedies import devices_that_would_fit, pins_in_the_way
from autostage.placement.search.config_grid import is_coupled
from autostage.placement.search.joint import JointSearch
from autostage.placement.search.offload import with_offload


def _devices(count: int, topology: Topology) -> str:
    return f"{count} {'GPU' if topology.device_type == 'gpu' else 'CPU device'}{'s' * (count != 1)}"


def _left_out(topology: Topology) -> str:
    causes = ", ".join(f"{count} {cause}" for cause, count in sorted(topology.excluded.items()) if count)
    return f" (nodes left out: {causes})" if causes else ""


def _too_few_devices(configs: list[ParallelConfig], topology: Topology) -> DoesNotFit:
    smallest = min((config.dims for config in configs), key=lambda d: (d.devices, group_size(d), d.stages))
    free, size = [node.free_devices for node in topology.nodes if node.free_pods != 0], group_size(smallest)
    cause = f"{sum(free)} {'is' if sum(free) == 1 else 'are'} free"
    if sum(free) >= smallest.devices:
        if topology.single_node and max(free) < smallest.devices:
            cause += f", but its volume confines it to one node and none has more than {max(free)}"
        elif sum(count // size for count in free) * size < smallest.devices:
            cause += f", but each tensor group needs {size} on one node"
        else:
            cause += ", but their nodes cannot take a pod for each stage"
    elif full := sum(node.free_devices for node in topology.nodes if node.free_pods == 0):
        cause += f", with {full} more on nodes that cannot take another pod"
    return DoesNotFit(
        f"the job needs {_devices(smallest.devices, topology)} and {cause}{_left_out(topology)}; "
        f"free or add some{', or ask for fewer' if smallest.devices > 1 else ''}",
        "InsufficientDevices",
    )


class _Gap(NamedTuple):
    """The memory that a split needs in one place, and what is free there."""

    needed_bytes: float
    free_bytes: int
    node: Node
    on_device: bool
    """Otherwise it is the node's own memory that is short."""
    stage: int = 0

    @property
    def ratio(self) -> float:
        return self.needed_bytes / max(self.free_bytes, 1)

    def __str__(self) -> str:
        needed, free = format_bytes(self.needed_bytes), format_bytes(self.free_bytes)
        if self.on_device:
            return f"{needed} on a device that has {free}"
        return f"{needed} of host memory on node {self.node.name}, which has {free} free"


def _worst_gap(split: Split) -> _Gap:
    mapping = split.candidate.mapping
    gaps = [_Gap(need, max(mapping.host_bytes(m), 0), m.node, False) for m, need in split.host_bytes.items()]
    for stage, (device, footprint) in enumerate(zip(mapping.stage_devices, split.footprints, strict=True)):
        if (size := device.memory_bytes) is not None:
            needed = nominal_bytes(device, footprint.device_bytes)
            gaps.append(_Gap(needed, size, mapping.stage_ranks[stage][0].machine.node, True, stage))
    return max(gaps, key=lambda gap: gap.ratio)


def shortage(search: JointSearch, configs: list[ParallelConfig], spec: JobSpec) -> DoesNotFit:
    """Returns the error for a search that found nothing that fits."""
    chains, topology = search.problem.chains, search.problem.topology
    if not (options := search.every_option(configs)):
        return _too_few_devices(configs, topology)
    offloaded = search.every_option(with_offload(configs, chains.graph, spec))
    leanest = (*search.lean_splits(options), *search.lean_splits(offloaded))
    nearest = min(leanest, key=lambda split: _worst_gap(split).ratio)
    gap = _worst_gap(nearest)
    if not gap.on_device:
        remedies = ["free or add memory"]
    elif topology.device_type == "cpu":
        remedies = ["raise the trainer's memory in spec.template"]
    else:
        remedies = ["use GPUs with more memory"]
    remedies += ["lower training.microBatchSize"] * ((spec.training.micro_batch_size or 1) > 1)
    if topology.device_type == "gpu" and spec.training.precision == "fp32" and gap.on_device:
        remedies.append("halve the activations with training.precision: bf16")
    if is_coupled(chains.graph, spec):
        remedies.append(
            "set training.microBatchSize to the number of samples that one pass should see, since the batch "
            f"cannot be taken in micro-batches otherwise: {chains.graph.coupling_reason}"
        )

    # More ranks on the only machine would draw on the same memory.
    if gap.on_device or len(topology.nodes) > 1:
        tried = max(option.config.dims.devices for option in options)
        if count := devices_that_would_fit(search, spec, gap.node, tried):
            how = "raise devices.max" if count > spec.max_devices else "free or add nodes"
            remedies.insert(0, f"{how} (it would fit on {_devices(count, topology)} like {gap.node.name}'s)")
    if pins := pins_in_the_way(search, spec):
        which = f"pin{'s' * bool(pins[1:])} on parallelism.{' and '.join(pins)}"
        remedies.insert(0, f"remove the {which} (it would fit on these devices)")
    parts = ""
    if gap.on_device:
        memory = memory_parts(nearest, gap.stage)
        reserve = format_bytes(gap.needed_bytes - sum(memory.by_name.values()))
        on_host = ", with the optimizer's state on the host" * nearest.candidate.config.offload
        parts = f" ({memory.in_words}, reserve {reserve}{on_host})"
    whole = f". It cannot be split: {chains.graph.whole_reason}" if chains.graph.whole_reason else ""
    return DoesNotFit(
        f"the model does not fit in memory: the leanest plan found, on "
        f"{_devices(nearest.candidate.config.dims.devices, topology)}, needs {gap}{parts}"
        f"{_left_out(topology)}; {', or '.join(remedies)}{whole}",
        "InsufficientMemory",
    )
