"""The time that a chunk takes under a plan: its ops, and the traffic that the plan adds."""

from dataclasses import dataclass

import numpy as np

from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.activations import BackwardMode
from autostage.placement.costs.chain import Chain, ChunkStats, CutTraffic
from autostage.placement.costs.collectives import all_gather, transfer
from autostage.placement.costs.memory import backward_of
from autostage.placement.costs.ranges import Amount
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
_UNHIDDEN = 0.2
"""Overlap is never perfect: the first gather and the last bucket of gradients are always waited for."""


@dataclass(frozen=True)
class StageHardware:
    """The device that a stage runs on, and the links that each kind of its traffic takes."""

    device: Device
    tensor_link: Link
    replica_link: Link
    entry_link: Link
    exit_link: Link
    tied_link: Link


def _collective(device: Device, link: Link, ranks: int, size_bytes: Amount, rounds: Amount = 1) -> Amount:
    if not device.is_cpu:
        return all_gather(link, ranks, size_bytes, rounds)
    return np.maximum(
        all_gather(link, ranks, size_bytes, rounds),
        all_gather(device.gloo_ring, ranks, size_bytes, rounds),
    )


def ring_in_effect(device: Device, link: Link) -> Link:
    """Returns the link that a collective really gets: on CPUs, gloo may be slower than the network."""
    if not device.is_cpu:
        return link
    rate, latency = zip(link, device.gloo_ring, strict=True)
    return Link(min(rate), max(latency))


def _unhidden(device: Device, traffic: Amount, compute: Amount) -> Amount:
    """Returns the time that traffic adds to the compute that it overlaps. On a CPU both need the core."""
    return traffic if device.is_cpu else np.maximum(traffic - compute, _UNHIDDEN * traffic)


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


def seconds_of(
    chain: Chain, stats: ChunkStats, config: ParallelConfig, hardware: StageHardware, recompute: bool
) -> tuple[ChunkSeconds, StageSeconds]:
    """Returns a chunk's times for each micro-batch, and what it adds to its stage's times for each step."""
    device = hardware.device
    contention = _CPU_CONTENTION if device.is_cpu and config.dims.devices > 1 else 1
    forward, backward = contention * stats.forward_seconds, contention * stats.backward_seconds
    if config.dims.tensor > 1:
        forward, backward = (
            seconds
            + 2 * _collective(device, hardware.tensor_link, config.dims.tensor, size_bytes, stats.reductions)
            for seconds, size_bytes in ((forward, stats.reduced_bytes), (backward, stats.returned_bytes))
        )
    if config.division.exchanges:  # A gather forwards, and an all-reduce backwards.
        gather = _collective(
            device, hardware.replica_link, config.dims.replicas, stats.exchanged_bytes, stats.exchanges
        )
        forward, backward = forward + gather, backward + 2 * gather
    if recompute:
        backward = backward + forward
    splits_backward = config.traits.splits_backward
    direct = backward_of(config, recompute) in (BackwardMode.DIRECT, BackwardMode.SPLIT)
    traffic = (_DIRECT_ACCUMULATION_TRAFFIC if direct else _ACCUMULATION_TRAFFIC) * stats.trainable_bytes
    traffic = traffic * (1 - 1 / config.microbatches) / (config.dims.replicas if config.shards_blocks else 1)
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

    before = after = overlapped = 0.0
    update = stats.update_seconds
    if config.dims.replicas > 1:
        sent_bytes = stats.trainable_bytes * config.exchange.sent_part
        scatter = _collective(device, hardware.replica_link, config.dims.replicas, sent_bytes)
        update = update + stats.trainable_bytes * (
            config.exchange.passes_over_gradients / device.bytes_per_second
        )
        if config.sharded:
            update = update / config.dims.replicas
            gathered_bytes = stats.weight_bytes - stats.only_in_bf16_bytes
            if config.shards_blocks:
                gathered_bytes, gathered_again_bytes = chain.module.gathered_bytes
            rounds = np.sqrt(stats.ops) if config.shards_blocks else 1
            gather = _collective(device, hardware.replica_link, config.dims.replicas, gathered_bytes, rounds)
            if device.is_cpu:  # gloo takes as long for either as for a whole all-reduce.
                gather = 2 * gather
                scatter = 2 * _collective(
                    device, hardware.replica_link, config.dims.replicas, stats.trainable_bytes, rounds
                )
            if config.shards_blocks:
                again = gathered_again_bytes / max(gathered_bytes, 1)
                # FSDP copies into and out of one flat buffer around every collective.
                unpacking = 4 * gathered_bytes / device.bytes_per_second
                packing = 4 * stats.trainable_bytes / device.bytes_per_second
                forward = forward + _unhidden(device, gather, forward) + unpacking
                backward = backward + _unhidden(device, again * gather + scatter, backward)
                backward = backward + again * unpacking + packing
            else:
                before, after = gather, scatter
        elif device.is_cpu or splits_backward:
            after = 2 * scatter
        else:
            overlapped, after = (1 - _UNHIDDEN) * 2 * scatter, _UNHIDDEN * 2 * scatter

    update = update + _COPYING_TRAFFIC * copy_bytes / device.bytes_per_second

    output_transfer = gradient_transfer = 0.0
    if config.dims.stages > 1:
        update = update + 2 * _collective(
            device, hardware.tied_link, 2, stats.tied_bytes, stats.tied_bytes > 0
        )
        entering, leaving = copying(device, stats.entry), copying(device, stats.exit)
        overhead = _PASS_OVERHEAD_OPS * device.op_seconds
        forward = forward + (entering[0] + overhead) + leaving[0]
        backward = backward + (entering[1] + overhead) + leaving[1]
        output_transfer = wire_seconds(device, hardware.exit_link, stats.exit.output_bytes)
        gradient_transfer = wire_seconds(device, hardware.entry_link, stats.entry.gradient_bytes)
    latencies = hardware.exit_link.latency_seconds, hardware.entry_link.latency_seconds
    return (
        ChunkSeconds(forward, backward, weight_gradients, output_transfer, gradient_transfer, *latencies),
        StageSeconds(before, after, update, overlapped),
    )
