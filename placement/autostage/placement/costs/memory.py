"""The memory that a chunk takes on its device and on the host.

The search uses these bounds. `peaks.py` follows the chosen plan pass by pass, and never finds more.
"""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.activations import BackwardMode
from autostage.placement.costs.chain import Chain, ChunkStats
from autostage.placement.costs.chunk_activations import ChunkActivations
from autostage.placement.costs.module_memory import GradientStorage
from autostage.placement.costs.ranges import Amount
from autostage.placement.costs.recomputation.ladder import Rung, row_of
from autostage.placement.costs.weights import beyond_the_body, optimizer_bytes, weights_of
from autostage.placement.hardware.device import Device
from autostage.placement.hardware.node_devices import GIB

GRADIENTS_IN_FLIGHT = 2
"""How many of the gradients that it has sent over a cut a rank still holds."""
MARGIN = 1.01
"""For what is too small to count: the allocator's rounding, losses, step counts, padded shards."""

_CPU_PROCESS_BYTES = 400 * 2**20
_GPU_PROCESS_BYTES = 2 * GIB
"""Host memory of a rank with the CUDA libraries loaded."""
_GPU_RESERVE_BYTES = GIB
"""The CUDA context and the workspaces of cuBLAS and cuDNN."""
_COMMUNICATOR_BYTES = GIB / 2
"""NCCL's buffers, for each of a rank's process groups."""
_GPU_USABLE = 0.93
"""The rest is lost to fragmentation."""
_STEPS_OF_BATCHES = 4
"""Steps whose batches are on the host: the one running, those in pinned memory, and the one being made."""


class Footprint(NamedTuple):
    """The memory that one rank needs on its device and on the host."""

    device_bytes: Amount
    host_bytes: Amount
    """It leaves out `process_bytes`."""


class MemoryDemand(NamedTuple):
    """A chunk's memory on one rank, whatever the schedule."""

    resident_bytes: Amount
    """Weights, their copies and gradients, optimizer state, and buffers whose number is fixed."""
    kept_bytes: Amount
    """For each micro-batch between its forward and its backward pass."""
    passing_bytes: Amount
    """Needed while a pass runs."""
    update_bytes: Amount
    """What the optimizer's step needs beyond `resident_bytes`. The activations are gone by then."""
    staged_bytes: Amount | None
    """A GPU rank's checkpoint and batches on the host."""
    early_bytes: Amount = 0.0
    """For each micro-batch that has arrived before its forward pass."""

    def footprint(self, in_flight: float, early: float = 1) -> Footprint:
        passes = in_flight * self.kept_bytes + early * self.early_bytes + self.passing_bytes
        peak = MARGIN * (self.resident_bytes + np.maximum(passes, self.update_bytes))
        return Footprint(peak, peak if self.staged_bytes is None else self.staged_bytes)


def process_bytes(device: Device) -> int:
    return _CPU_PROCESS_BYTES if device.is_cpu else _GPU_PROCESS_BYTES


def usable_bytes(device: Device) -> float:
    """Returns the memory of a device that tensors and NCCL's buffers may take."""
    if device.memory_bytes is None:
        return np.inf
    if device.is_cpu:
        return device.memory_bytes - _CPU_PROCESS_BYTES
    return device.memory_bytes * _GPU_USABLE - _GPU_RESERVE_BYTES


def nominal_bytes(device: Device, tensor_bytes: float) -> float:
    """Returns the size of the smallest device that holds these tensors."""
    if device.is_cpu:
        return tensor_bytes + _CPU_PROCESS_BYTES
    return (tensor_bytes + _GPU_RESERVE_BYTES) / _GPU_USABLE


def communicator_bytes(config: ParallelConfig, device: Device) -> float:
    """Returns the part of a rank's NCCL buffers that `demand_of` counts for each chunk."""
    dims, ranks, shards, expert = config.dims, config.dims.gradient_ranks, config.shard_ranks, config.expert
    # Each is a size and a stride among the gradient ranks. Uses that need the same ranks share a group.
    subgroups = {(dims.replicas, dims.context), (ranks, 1), (shards, 1), (expert, 1)}
    subgroups |= {(ranks // stride, stride) for stride in (shards, max(shards, expert))}
    subgroups.add((config.expert_shard_ranks, expert))
    sizes = (dims.stages, dims.context, dims.tensor, *(size for size, _ in subgroups))
    communicators = sum(size > 1 for size in sizes) + config.division.exchanges
    communicators *= not device.is_cpu
    return _COMMUNICATOR_BYTES * communicators * config.dims.stages / config.chunks


def pair_communicator_bytes(peers: int, device: Device) -> float:
    """Returns the extra NCCL buffers of a stage that talks to more than the two peers of a chain."""
    return 0.0 if device.is_cpu else _COMMUNICATOR_BYTES / 2 * max(peers - 2, 0)


def loading_bytes(chain: Chain, config: ParallelConfig) -> float:
    """The part of a GPU rank's host memory for reading or drawing whole weights, for each chunk."""
    return 2 * chain.largest_parameter_bytes * config.dims.stages / config.chunks


def backward_of(config: ParallelConfig) -> BackwardMode:
    if config.traits.splits_backward:
        return BackwardMode.SPLIT
    return BackwardMode.AUTOGRAD if config.under_ddp or config.runs_module else BackwardMode.DIRECT


def activations_at(chain: Chain, config: ParallelConfig, samples: int, rung: Rung) -> ChunkActivations:
    ladder = (chain.ladder(config), rung) if rung else ()
    return chain.activations.at(samples, backward_of(config), *ladder)


def least_bytes(
    chain: Chain, whole: ChunkStats, config: ParallelConfig, device: Device, rung: Amount
) -> Amount:
    """Returns a lower bound on the memory of one rank of each stage together, however the model is cut.

    `rung` may be an array. The stages of a pipeline may each take a higher one, unless a pin forbids it.
    """
    if config.chunks == 1 and (config.runs_module or not isinstance(rung, np.ndarray)):
        return demand_of(chain, whole, config, device, rung).footprint(1).device_bytes
    weights, kept = weights_of(chain, whole, config), 0.0
    if config.chunks == 1:
        kept = chain.ladder(config).kept_bytes(rung, whole.samples)
    elif config.recompute is False:
        kept = chain.activations.at(whole.samples, BackwardMode.DIRECT).of(0, chain.atoms).kept_bytes
    return weights.lasting_bytes + weights.copy_bytes + weights.gradient_bytes + kept


def waiting_gradient_bytes(chain: Chain, stats: ChunkStats, backward: BackwardMode) -> Amount:
    """Returns the gradients that autograd holds until a weight's last reader in the chunk has run."""
    if backward in (BackwardMode.DIRECT, BackwardMode.SPLIT):
        return 0.0
    return chain.trainable.read_again(stats.start, stats.stop) * stats.part**2


def demand_of(
    chain: Chain, stats: ChunkStats, config: ParallelConfig, device: Device, rung: Amount
) -> MemoryDemand:
    """`rung` may be an array, which broadcasts with the ends of `stats`."""
    weights, buffers = weights_of(chain, stats, config), communicator_bytes(config, device)
    staged = None if device.is_cpu else _staged_bytes(chain, stats, config)
    if config.runs_module:
        gradients = GradientStorage(config.shard_ranks, config.microbatches > 1, config.under_ddp)
        peak = partial(chain.module.peak_bytes, stats.samples, gradients)
        passes = np.where(rung, peak(True), peak(False)) if isinstance(rung, np.ndarray) else peak(bool(rung))
        passes = passes + chain.batch_bytes(stats)
        return MemoryDemand(weights.lasting_bytes + buffers, 0.0, passes, weights.update_bytes, staged)

    backward, entry, exit = backward_of(config), stats.entry, stats.exit
    if isinstance(rung, np.ndarray):
        every_rung = chain.activations.at(stats.samples, backward, chain.ladder(config))
        up_to = partial(every_rung.of, stats.start, row=row_of(rung))
    else:
        up_to = partial(activations_at(chain, config, stats.samples, rung).of, stats.start)
    activations = up_to(stats.stop)
    if config.sharded:
        parts = (up_to(stop).peak_bytes + more for stop, more in beyond_the_body(chain, stats, config))
        activations = activations._replace(peak_bytes=reduce(np.maximum, parts))
    kept = (activations.kept_bytes + chain.batch_bytes(stats)) * stats.part + exit.output_bytes
    passing = (activations.peak_bytes - activations.kept_bytes) * stats.part
    passing = passing + waiting_gradient_bytes(chain, stats, backward)
    in_step = weights.copy_bytes + weights.gradient_bytes
    if device.is_cpu:  # It posts all of a step's receives at once.
        buffers, early = config.microbatches * (entry.output_bytes + exit.gradient_bytes), 0.0
    else:
        kept, early = kept + entry.output_bytes + exit.gradient_bytes, entry.output_bytes
    return MemoryDemand(
        resident_bytes=weights.lasting_bytes + in_step + buffers,
        kept_bytes=np.maximum(kept, activations.deferred_bytes * stats.part + exit.gradient_bytes),
        passing_bytes=passing + GRADIENTS_IN_FLIGHT * entry.gradient_bytes,
        update_bytes=np.maximum(weights.update_bytes - in_step, 0),
        staged_bytes=staged,
        early_bytes=early,
    )


def _staged_bytes(chain: Chain, stats: ChunkStats, config: ParallelConfig) -> Amount:
    """Returns a GPU rank's host memory: its batches, its part of a checkpoint, and any offloaded state."""
    factor = 0 if config.offload else chain.graph.optimizer_state_factor  # It is saved from where it lies.
    experts = stats.expert_bytes + stats.expert_trainable_bytes * factor
    state = stats.weight_bytes + stats.trainable_bytes * factor + experts * (config.expert - 1)
    offloaded = optimizer_bytes(chain, stats, config) if config.offload else 0
    batches = _STEPS_OF_BATCHES * config.microbatches * chain.batch_bytes(stats)
    return state / config.dims.gradient_ranks + offloaded + batches + loading_bytes(chain, config)
