"""The time that a chunk takes under a plan: its ops, and the traffic that the plan adds."""

from dataclasses import dataclass

import numpy as np

from autostage.placement.costs.activations import Backward
from autostage.placement.costs.chain import Chain, Cut, Share
from autostage.placement.costs.collectives import all_gather, transfer
from autostage.placement.costs.memory import backward_of
from autostage.placement.costs.ranges import Amount
from autostage.placement.hardware.device import Device
from autostage.placement.hardware.link import Link
from autostage.placement.search.shapes import Shape
from autostage.placement.simulation.schedules import TRAITS
from autostage.placement.simulation.simulator import ChunkSeconds, StageSeconds

WEIGHT_GRADIENT_PART = 0.4
"""Only products with a weight have a W, and it is half of their backward pass."""
_PASS_OVERHEAD_OPS = 20
"""The schedule's own Python for each pass, in units of an op's overhead."""
_ACCUMULATION_TRAFFIC = 3
_DIRECT_ACCUMULATION_TRAFFIC = 1
"""A chunk that is not under DDP adds its products straight into the gradients."""
_WIDENING_TRAFFIC = _COPYING_TRAFFIC = 3
"""For each byte of a bf16 copy: it is read and its gradient written in fp32, or the other way round."""
_CROWDING = 1.15
"""Ranks on CPUs share the memory channels, and wait for whichever is slower at the moment."""
_SPLIT_REREADING = 1.05
"""On a CPU, the second half of a split backward pass finds its tensors out of the cache."""
_UNHIDDEN = 0.2
"""Overlap is never perfect: the first gather and the last bucket of gradients are always waited for."""


@dataclass(frozen=True)
class Site:
    """Where a chunk runs."""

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
    if not device.is_cpu:
        return link
    rate, latency = zip(link, device.gloo_ring, strict=True)
    return Link(min(rate), max(latency))


def _unhidden(device: Device, traffic: Amount, compute: Amount) -> Amount:
    """What traffic adds to the compute that it overlaps. On a CPU both need the core."""
    return traffic if device.is_cpu else np.maximum(traffic - compute, _UNHIDDEN * traffic)


def copying(device: Device, cut: Cut) -> tuple[Amount, Amount]:
    """The core's own time at either end of a cut, forwards and backwards."""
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
    chain: Chain, share: Share, shape: Shape, site: Site, recompute: bool
) -> tuple[ChunkSeconds, StageSeconds]:
    device = site.device
    crowding = _CROWDING if device.is_cpu and shape.devices > 1 else 1
    forward, backward = crowding * share.forward_seconds, crowding * share.backward_seconds
    if shape.tensor > 1:
        forward, backward = (
            seconds + 2 * _collective(device, site.tensor_link, shape.tensor, size_bytes, share.reductions)
            for seconds, size_bytes in ((forward, share.reduced_bytes), (backward, share.returned_bytes))
        )
    if shape.exchanges_values:  # A gather forwards, and an all-reduce backwards.
        gather = _collective(
            device, site.replica_link, shape.replicas, share.exchanged_bytes, share.exchanges
        )
        forward, backward = forward + gather, backward + 2 * gather
    if recompute:
        backward = backward + forward
    splits_backward = TRAITS[shape.schedule].splits_backward
    direct = backward_of(shape, recompute) in (Backward.DIRECT, Backward.SPLIT)
    traffic = (_DIRECT_ACCUMULATION_TRAFFIC if direct else _ACCUMULATION_TRAFFIC) * share.trainable_bytes
    traffic = traffic * (1 - 1 / shape.microbatches) / (shape.replicas if shape.shards_blocks else 1)
    copy_bytes = share.copy_bytes - share.only_in_bf16_bytes * shape.sharded
    if not direct:
        cast_bytes = copy_bytes if shape.shards_blocks else share.copy_bytes
        traffic = traffic + _WIDENING_TRAFFIC * np.minimum(cast_bytes, share.trainable_bytes / 2)
    backward = backward + traffic / device.bytes_per_second

    weight_gradients = 0.0
    if splits_backward:
        if device.is_cpu:
            backward = backward * np.where(share.entry.tensors > 0, _SPLIT_REREADING, 1)
        weight_gradients = WEIGHT_GRADIENT_PART * backward * (share.trainable_bytes > 0)

    before = after = overlapped = 0.0
    update = share.update_seconds
    if shape.replicas > 1:
        sent_bytes = share.trainable_bytes * shape.exchange.sent_part
        scatter = _collective(device, site.replica_link, shape.replicas, sent_bytes)
        update = update + share.trainable_bytes * (
            shape.exchange.passes_over_gradients / device.bytes_per_second
        )
        if shape.sharded:
            update = update / shape.replicas
            gathered_bytes = share.weight_bytes - share.only_in_bf16_bytes
            if shape.shards_blocks:
                gathered_bytes, gathered_again_bytes = chain.module.gathered_bytes
            rounds = np.sqrt(share.ops) if shape.shards_blocks else 1
            gather = _collective(device, site.replica_link, shape.replicas, gathered_bytes, rounds)
            if device.is_cpu:  # gloo takes as long for either as for a whole all-reduce.
                gather = 2 * gather
                scatter = 2 * _collective(
                    device, site.replica_link, shape.replicas, share.trainable_bytes, rounds
                )
            if shape.shards_blocks:
                again = gathered_again_bytes / max(gathered_bytes, 1)
                # FSDP copies into and out of one flat buffer around every collective.
                unpacking = 4 * gathered_bytes / device.bytes_per_second
                packing = 4 * share.trainable_bytes / device.bytes_per_second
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
    if shape.stages > 1:
        update = update + 2 * _collective(device, site.tied_link, 2, share.tied_bytes, share.tied_bytes > 0)
        entering, leaving = copying(device, share.entry), copying(device, share.exit)
        overhead = _PASS_OVERHEAD_OPS * device.op_seconds
        forward = forward + (entering[0] + overhead) + leaving[0]
        backward = backward + (entering[1] + overhead) + leaving[1]
        output_transfer = wire_seconds(device, site.exit_link, share.exit.output_bytes)
        gradient_transfer = wire_seconds(device, site.entry_link, share.entry.gradient_bytes)
    latencies = site.exit_link.latency_seconds, site.entry_link.latency_seconds
    return (
        ChunkSeconds(forward, backward, weight_gradients, output_transfer, gradient_transfer, *latencies),
        StageSeconds(before, after, update, overlapped),
    )
