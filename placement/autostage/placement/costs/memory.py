"""The memory that a chunk takes on its device and on the host."""

from typing import NamedTuple

import numpy as np

from autostage.placement.costs.chain import Chain, Share
from autostage.placement.costs.ranges import Amount
from autostage.placement.hardware.catalogue import GIB
from autostage.placement.hardware.device import Device
from autostage.placement.search.shapes import Shape

_CPU_PROCESS_BYTES = 400 * 2**20
_GPU_PROCESS_BYTES = 2 * GIB
"""Host memory of a rank with the CUDA libraries loaded."""
_GPU_RESERVE_BYTES = GIB
"""The CUDA context and cuBLAS's workspace."""
_COMMUNICATOR_BYTES = GIB / 2
"""NCCL's buffers, for each of a rank's tensor group, replicas and pipeline."""
_GPU_USABLE = 0.93
"""The rest is lost to fragmentation."""


class Footprint(NamedTuple):
    """For one rank."""

    device_bytes: Amount
    host_bytes: Amount
    """Beside `process_bytes`."""


class Demand(NamedTuple):
    """A chunk's memory on one rank, whatever the schedule."""

    resident_bytes: Amount
    """Weights, gradients, optimizer state and receive buffers."""
    kept_bytes: Amount
    """For each micro-batch between its forward and its backward pass."""
    passing_bytes: Amount
    """Needed while a pass runs."""
    update_bytes: Amount
    """The optimizer's scratch space. The activations are gone by then."""
    staged_bytes: Amount | None
    """A GPU rank builds its weights on the host, and copies each checkpoint there."""

    def footprint(self, in_flight: float) -> Footprint:
        peak = self.resident_bytes + np.maximum(
            in_flight * self.kept_bytes + self.passing_bytes, self.update_bytes
        )
        return Footprint(peak, peak if self.staged_bytes is None else self.staged_bytes)


def process_bytes(device: Device) -> int:
    return _CPU_PROCESS_BYTES if device.is_cpu else _GPU_PROCESS_BYTES


def usable_bytes(device: Device) -> float:
    """What tensors may take of a device."""
    if device.memory_bytes is None:
        return np.inf
    if device.is_cpu:
        return device.memory_bytes - _CPU_PROCESS_BYTES
    return device.memory_bytes * _GPU_USABLE - _GPU_RESERVE_BYTES


def nominal_bytes(device: Device, tensor_bytes: float) -> float:
    """The smallest device that holds these tensors."""
    if device.is_cpu:
        return tensor_bytes + _CPU_PROCESS_BYTES
    return (tensor_bytes + _GPU_RESERVE_BYTES) / _GPU_USABLE


def communicator_bytes(shape: Shape, device: Device) -> float:
    """The part of a rank's that `demand_of` counts for each chunk."""
    communicators = 0 if device.is_cpu else (shape.tensor > 1) + (shape.replicas > 1) + (shape.stages > 1)
    return _COMMUNICATOR_BYTES * communicators * shape.stages / shape.chunks


def pair_communicator_bytes(peers: int, device: Device) -> float:
    """Each two stages that exchange values have a communicator. The pipeline's allowance covers two."""
    return 0.0 if device.is_cpu else _COMMUNICATOR_BYTES / 2 * max(peers - 2, 0)


def least_bytes(chain: Chain, whole: Share, shape: Shape, device: Device, recompute: bool) -> float:
    """What one rank of each stage takes together, however the model is cut."""
    demand = demand_of(chain, whole, shape, device, recompute)
    if shape.chunks == 1:
        return float(demand.footprint(1).device_bytes)
    passing = 2 * whole.largest_output_bytes + shape.sharded * (whole.weight_bytes + whole.trainable_bytes)
    kept = whole.saved_bytes if shape.recompute is False else 0
    return float(demand.resident_bytes + max(kept + passing, demand.update_bytes))


def demand_of(chain: Chain, share: Share, shape: Shape, device: Device, recompute: bool) -> Demand:
    spread = shape.replicas if shape.sharded else 1
    checkpointed = (share.weight_bytes + share.trainable_bytes * chain.graph.optimizer_state_factor) / spread
    gradients = share.trainable_bytes / spread

    kept, rebuilt = share.saved_bytes, 0.0
    if recompute:
        segments = np.sqrt(share.atoms)
        kept = np.minimum(kept, share.entry.output_bytes + (segments - 1) * share.inner_cut_bytes)
        # Segments are never quite even.
        rebuilt = np.minimum(share.saved_bytes - kept, 1.5 * share.saved_bytes / segments)
    # An op's backward pass holds the gradient that it reads and the one that it writes.
    passing = rebuilt + 2 * share.largest_output_bytes
    if shape.shards_blocks:
        passing = passing + chain.gathered_bytes * (1 + share.trainable_bytes / max(share.weight_bytes, 1))
    elif shape.sharded:
        passing = passing + share.weight_bytes + share.trainable_bytes
    received = shape.microbatches * (share.entry.output_bytes + share.exit.gradient_bytes)
    return Demand(
        resident_bytes=checkpointed
        + gradients * (1 + shape.exchange.copies)
        + received
        + communicator_bytes(shape, device),
        kept_bytes=kept + share.exit.output_bytes,
        passing_bytes=passing,
        update_bytes=gradients,
        staged_bytes=None if device.is_cpu else share.weight_bytes + checkpointed,
    )
