"""The time that a chunk takes under a plan: its ops, and the traffic that the plan adds."""

import numpy as np

from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.activations import BackwardMode
from autostage.placement.costs.chain import Chain, ChunkStats, CutTraffic
from autostage.placement.costs.collectives import gather_on, sending_on, transfer, unhidden
from autostage.placement.costs.exchanges import Exchanges
from autostage.placement.costs.memory import backward_of
from autostage.placement.costs.ranges import Amount
from autostage.placement.costs.repeated_work import repeated
from autostage.placement.costs.stage_hardware import StageHardware
from autostage.placement.costs.weight_traffic import weight_seconds
from autostage.placement.costs.weights import held_bytes, optimizer_bytes
from autostage.placement.hardware.device import Device
from autostage.placement.hardware.link import Link
from autostage.placement.simulation.simulator import ChunkSeconds, StageSeconds

WEIGHT_GRADIENT_PART = 0.4
"""The fraction of a backward pass that is W. Only products with a weight have one: half of their time."""
_PASS_OVERHEAD_OPS = 20
"""The schedule's own Python for each pass, in units of an op's overhead."""
_ACCUMULATION_TRAFFIC = 3
"""Bytes read and written to add one byte to the gradients."""
_DIRECT_ACCUMULATION_TRAFFIC = 1
"""A chunk that is not under DDP adds its products straight into the gradients."""
_WIDENING_TRAFFIC = _COPYING_TRAFFIC = 3
"""For each byte of a bf16 copy: it is read and its gradient written in fp32, or the other way round."""
_CPU_CONTENTION = 1.15
"""Ranks on CPUs share the memory channels, and wait for whichever is slower at the moment."""
_SPLIT_REREADING = 1.05
"""On a CPU, the second half of a split backward pass finds its tensors out of the cache."""
_PART_IN_COLUMNS = 1 / 3
"""The least part of a backward pass that is the products of the blocks' first layers."""
_HOST_BYTES_PER_SECOND = 20e9
"""Between a GPU and pinned host memory, each way: PCIe 4 with 16 lanes."""


def ring_in_effect(device: Device, link: Link) -> Link:
    """Returns the link that a collective really gets: on CPUs, gloo may be slower than the network."""
    if not device.is_cpu:
        return link
    rate, latency = zip(link, device.gloo_ring, strict=True)
    return Link(min(rate), max(latency))


def copying(device: Device, cut: CutTraffic) -> tuple[Amount, Amount]:
    """Returns the CPU time that a transfer takes at either end of a cut, forwards and backwards."""
    if not device.is_cpu:
        return 0.0, 0.0
    return (
        transfer(device.gloo_message, cut.output_bytes, cut.tensors / 2),
        transfer(device.gloo_message, cut.gradient_bytes, (cut.gradient_bytes > 0) / 2),
    )


def wire_seconds(device: Device, link: Link, size_bytes: Amount) -> Amount:
    """Time on the link, beyond the sender's own copying."""
    copied = 1 / device.gloo_message.bytes_per_second if device.is_cpu else 0.0
    return size_bytes * max(1 / link.bytes_per_second - copied, 0.0)


def _with_exchanges(
    chain: Chain,
    stats: ChunkStats,
    config: ParallelConfig,
    hardware: StageHardware,
    computing: tuple[Amount, Amount],
) -> tuple[Amount, Amount]:
    """Adds to the times of the passes what they wait for their tensor, context and expert groups."""
    device, (forward, backward) = hardware.device, computing

    def sending(link: Link, sent: Exchanges) -> tuple[Amount, Amount]:
        return (
            sending_on(device, link, sent.forward_bytes, sent.forward_messages),
            sending_on(device, link, sent.backward_bytes, sent.backward_messages),
        )

    if config.dims.tensor > 1:
        there, back = sending(hardware.tensor_link, stats.in_tensor_group)
        if config.sequence:  # Of three collectives, two run beside the products that end the block's pass.
            back = back / 3 + unhidden(device, 2 / 3 * back, computing[1] * _PART_IN_COLUMNS)
        forward, backward = forward + there, backward + back
    if config.dims.context > 1:
        there, back = sending(hardware.context_link, stats.in_context_group)
        if (
            config.context_exchange == "ring"
        ):  # The next keys arrive while a rank attends to the present ones.
            there, back = (
                unhidden(device, traffic, compute * chain.attention_part(device))
                for traffic, compute in zip((there, back), computing, strict=True)
            )
        forward, backward = forward + there, backward + back
    if config.expert > 1:
        there, back = sending(hardware.expert_link, stats.in_expert_group)
        forward, backward = forward + there, backward + back
    return forward, backward


def _pass_seconds(
    chain: Chain, stats: ChunkStats, config: ParallelConfig, hardware: StageHardware
) -> tuple[Amount, Amount]:
    """Returns the times of the ops' forward and backward passes, with the exchanges among them."""
    device = hardware.device
    contention = _CPU_CONTENTION if device.is_cpu and config.dims.devices > 1 else 1
    forward, backward = contention * stats.forward_seconds, contention * stats.backward_seconds
    forward, backward = _with_exchanges(chain, stats, config, hardware, (forward, backward))
    if config.division.exchanges:  # A gather forwards, and an all-reduce backwards.
        gather = gather_on(
            device, hardware.replica_link, config.dims.replicas, stats.exchanged_bytes, stats.exchanges
        )
        forward, backward = forward + gather, backward + 2 * gather
    return forward, backward


def seconds_of(
    chain: Chain, stats: ChunkStats, config: ParallelConfig, hardware: StageHardware, rung: Amount
) -> tuple[ChunkSeconds, StageSeconds]:
    """Returns a chunk's times for each micro-batch, and what it adds to its stage's times for each step.

    `rung` may be an array, which broadcasts with the ends of `stats`.
    """
    device, (forward, backward) = hardware.device, _pass_seconds(chain, stats, config, hardware)
    if isinstance(rung, np.ndarray) or rung:
        again = repeated(chain, stats, config, device, rung)
        backward = backward + _pass_seconds(chain, again, config, hardware)[0] * (rung > 0)
    splits_backward = config.traits.splits_backward
    direct = backward_of(config) is not BackwardMode.AUTOGRAD
    traffic = (_DIRECT_ACCUMULATION_TRAFFIC if direct else _ACCUMULATION_TRAFFIC) * stats.trainable_bytes
    traffic = traffic * (1 - 1 / config.microbatches) / (config.shard_ranks if config.shards_blocks else 1)
    copy_bytes = stats.copy_bytes - stats.only_in_bf16_bytes * config.sharded
    if not direct:
        cast_bytes = copy_bytes if config.shards_blocks else stats.copy_bytes
        traffic = traffic + _WIDENING_TRAFFIC * np.minimum(cast_bytes, stats.trainable_bytes / 2)
    backward = backward + traffic / device.bytes_per_second

    weight_gradients = 0.0
    if splits_backward:
        if device.is_cpu:
            backward = backward * np.where(stats.entry.tensors > 0, _SPLIT_REREADING, 1)
        weight_gradients = WEIGHT_GRADIENT_PART * backward * (stats.trainable_bytes > 0)

    added = weight_seconds(chain, stats, config, hardware, (forward, backward))
    forward, backward = forward + added.forward, backward + added.backward
    update = stats.update_seconds
    if config.dims.gradient_ranks > 1:
        update = update + stats.trainable_bytes * (
            config.exchange.passes_over_gradients / device.bytes_per_second
        )
    if config.sequence:
        update = update + 2 * gather_on(device, hardware.tensor_link, config.dims.tensor, stats.partial_bytes)
    if config.sharded:
        update = update * held_bytes(chain, stats, config).trainable / np.maximum(stats.trainable_bytes, 1)
    if config.offload and not device.is_cpu:  # The state returns while the next batch of it arrives.
        update = update + optimizer_bytes(chain, stats, config) / _HOST_BYTES_PER_SECOND
    update = update + _COPYING_TRAFFIC * copy_bytes / device.bytes_per_second

    output_transfer = gradient_transfer = 0.0
    if config.dims.stages > 1:
        update = update + 2 * gather_on(device, hardware.tied_link, 2, stats.tied_bytes, stats.tied_bytes > 0)
        entering, leaving = copying(device, stats.entry), copying(device, stats.exit)
        overhead = _PASS_OVERHEAD_OPS * device.op_seconds
        forward = forward + (entering[0] + overhead) + leaving[0]
        backward = backward + (entering[1] + overhead) + leaving[1]
        output_transfer = wire_seconds(device, hardware.exit_link, stats.exit.output_bytes)
        gradient_transfer = wire_seconds(device, hardware.entry_link, stats.entry.gradient_bytes)
    latencies = hardware.exit_link.latency_seconds, hardware.entry_link.latency_seconds
    return (
        ChunkSeconds(forward, backward, weight_gradients, output_transfer, gradient_transfer, *latencies),
        StageSeconds(added.before, added.after, update, added.overlapped),
    )
