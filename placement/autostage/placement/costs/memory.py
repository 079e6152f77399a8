"""The memory that a chunk takes on its device and on the host.

The search uses these bounds. `peaks.py` follows the chosen plan pass by pass, and never finds more.
"""

from typing import NamedTuple

import numpy as np

from autostage.placement.costs.activations import Backward
from autostage.placement.costs.chain import Chain, Share
from autostage.placement.costs.module_memory import Gradients
from autostage.placement.costs.ranges import Amount
from autostage.placement.hardware.catalogue import GIB
from autostage.placement.hardware.device import Device
from autostage.placement.search.shapes import Shape
from autostage.placement.simulation.schedules import TRAITS

GRADIENTS_UNDER_WAY = 2
"""A rank holds so many of the gradients that it has sent over a cut."""
MARGIN = 1.01
"""For what is too small to count: the allocator's rounding, losses, step counts, padded shards."""

_CPU_PROCESS_BYTES = 400 * 2**20
_GPU_PROCESS_BYTES = 2 * GIB
"""Host memory of a rank with the CUDA libraries loaded."""
_GPU_RESERVE_BYTES = GIB
"""The CUDA context and the workspaces of cuBLAS and cuDNN."""
_COMMUNICATOR_BYTES = GIB / 2
"""NCCL's buffers, for each of a rank's tensor group, replicas and pipeline."""
_GPU_USABLE = 0.93
"""The rest is lost to fragmentation."""
_UPDATE_BATCH_BYTES = 2**27
"""An optimizer without a fused kernel updates so much at a time, or one larger weight."""
_UPDATE_TEMPORARIES = 2
_STEPS_OF_BATCHES = 4
"""The one that is running, those that wait in pinned memory, and the one that is being made."""


class Footprint(NamedTuple):
    """For one rank."""

    device_bytes: Amount
    host_bytes: Amount
    """Beside `process_bytes`."""


class Weights(NamedTuple):
    """What a chunk's weights take on one rank."""

    lasting_bytes: Amount
    """Themselves, the optimizer's state, and the buffers of the gradient exchange."""
    copy_bytes: Amount
    """Their bf16 copies and their gathered forms, while the passes run."""
    gradient_bytes: Amount
    """From the first backward pass on."""
    update_bytes: Amount
    """The gradients and the optimizer's temporaries, once the copies are gone."""


class Demand(NamedTuple):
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
    """What tensors and NCCL's buffers may take of a device."""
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
    communicators = (
        0
        if device.is_cpu
        else (shape.tensor > 1) + (shape.replicas > 1) + (shape.stages > 1) + shape.exchanges_values
    )
    return _COMMUNICATOR_BYTES * communicators * shape.stages / shape.chunks


def pair_communicator_bytes(peers: int, device: Device) -> float:
    """Each two stages that exchange values have a communicator. The pipeline's allowance covers two."""
    return 0.0 if device.is_cpu else _COMMUNICATOR_BYTES / 2 * max(peers - 2, 0)


def loading_bytes(chain: Chain, shape: Shape) -> float:
    """The part of a GPU rank's host memory for reading or drawing whole weights, for each chunk."""
    return 2 * chain.largest_parameter_bytes * shape.stages / shape.chunks


def backward_of(shape: Shape, recompute: bool) -> Backward:
    if recompute:
        return Backward.RECOMPUTED
    if TRAITS[shape.schedule].splits_backward:
        return Backward.SPLIT
    return Backward.AUTOGRAD if shape.under_ddp or shape.runs_module else Backward.DIRECT


def least_bytes(chain: Chain, whole: Share, shape: Shape, device: Device, recompute: bool) -> float:
    """What one rank of each stage takes together, however the model is cut."""
    if shape.chunks == 1:
        return float(demand_of(chain, whole, shape, device, recompute).footprint(1).device_bytes)
    weights = weights_of(chain, whole, shape)
    kept = chain.activations.at(whole.samples, Backward.DIRECT).of(0, chain.atoms).kept_bytes
    passes = weights.copy_bytes + weights.gradient_bytes + kept * (shape.recompute is False)
    return float(weights.lasting_bytes + passes)


def weights_of(chain: Chain, share: Share, shape: Shape) -> Weights:
    graph, spread = chain.graph, shape.replicas if shape.sharded else 1
    whole, whole_trainable = chain.module.replicated_bytes if shape.runs_module else (share.tied_bytes,) * 2
    own = whole + (share.weight_bytes - whole) / spread
    gradients = whole_trainable + (share.trainable_bytes - whole_trainable) / spread
    lasting = own + gradients * (graph.optimizer_state_factor + shape.exchange.copies + shape.under_ddp)
    copies = share.copy_bytes
    if shape.sharded:  # A weight that is gathered in bf16 needs no other copy.
        copies = copies + np.maximum(share.weight_bytes - whole - 2 * share.only_in_bf16_bytes, 0)

    scratch = gradients
    if graph.fused_update:
        scratch = 0.0
    elif not graph.whole_weights_reason:
        largest = np.minimum(chain.trainable.largest(share.start, share.stop), chain.largest_parameter_bytes)
        largest = np.maximum(largest / spread, _UPDATE_BATCH_BYTES)
        scratch = _UPDATE_TEMPORARIES * np.minimum(largest, gradients)
    if shape.under_ddp:
        return Weights(lasting, copies, 0.0, scratch)
    return Weights(lasting, copies, share.trainable_bytes, gradients + scratch)


def waiting_gradient_bytes(chain: Chain, share: Share, backward: Backward) -> Amount:
    """Autograd holds a weight's gradient until the last of its readers in the chunk has added to it."""
    if backward in (Backward.DIRECT, Backward.SPLIT):
        return 0.0
    return chain.trainable.read_again(share.start, share.stop) * share.part**2


def demand_of(chain: Chain, share: Share, shape: Shape, device: Device, recompute: bool) -> Demand:
    weights, buffers = weights_of(chain, share, shape), communicator_bytes(shape, device)
    staged = None if device.is_cpu else _staged_bytes(chain, share, shape)
    if shape.runs_module:
        gradients = Gradients(shape.replicas if shape.sharded else 1, shape.microbatches > 1, shape.under_ddp)
        passes = chain.module.peak_bytes(share.samples, gradients, recompute) + chain.batch_bytes(share)
        return Demand(weights.lasting_bytes + buffers, 0.0, passes, weights.update_bytes, staged)

    backward, entry, exit = backward_of(shape, recompute), share.entry, share.exit
    activations = chain.activations.at(share.samples, backward).of(share.start, share.stop)
    kept = (activations.kept_bytes + chain.batch_bytes(share)) * share.part + exit.output_bytes
    passing = (activations.peak_bytes - activations.kept_bytes) * share.part
    passing = passing + waiting_gradient_bytes(chain, share, backward)
    in_step = weights.copy_bytes + weights.gradient_bytes
    if device.is_cpu:  # It posts all of a step's receives at once.
        buffers, early = shape.microbatches * (entry.output_bytes + exit.gradient_bytes), 0.0
    else:
        kept, early = kept + entry.output_bytes + exit.gradient_bytes, entry.output_bytes
    return Demand(
        resident_bytes=weights.lasting_bytes + in_step + buffers,
        kept_bytes=np.maximum(kept, activations.deferred_bytes * share.part + exit.gradient_bytes),
        passing_bytes=passing + GRADIENTS_UNDER_WAY * entry.gradient_bytes,
        update_bytes=np.maximum(weights.update_bytes - in_step, 0),
        staged_bytes=staged,
        early_bytes=early,
    )


def _staged_bytes(chain: Chain, share: Share, shape: Shape) -> Amount:
    """The replicas divide the writing of a checkpoint between them."""
    state = share.weight_bytes + share.trainable_bytes * chain.graph.optimizer_state_factor
    batches = _STEPS_OF_BATCHES * shape.microbatches * chain.batch_bytes(share)
    return state / shape.replicas + batches + loading_bytes(chain, shape)
