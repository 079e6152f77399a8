"""The time that gathering weights and averaging gradients adds to a chunk's passes and to its step."""

from typing import NamedTuple

import numpy as np

from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.chain import Chain, ChunkStats
from autostage.placement.costs.collectives import UNHIDDEN, gather_on, unhidden
from autostage.placement.costs.ranges import Amount
from autostage.placement.costs.stage_hardware import StageHardware
from autostage.placement.costs.weights import held_bytes, whole_expert_bytes

_FLAT_BUFFER_TRAFFIC = 4
"""FSDP copies into and out of one flat buffer around every collective."""
_SHARD_TRAFFIC = 3
"""Bytes read and written for each byte of a shard, to round it for a gather or to add a gradient to it."""


class WeightSeconds(NamedTuple):
    """The first two are added to each pass, and the others are as in `StageSeconds`."""

    forward: Amount = 0.0
    backward: Amount = 0.0
    before: Amount = 0.0
    after: Amount = 0.0
    overlapped: Amount = 0.0


def weight_seconds(
    chain: Chain,
    stats: ChunkStats,
    config: ParallelConfig,
    hardware: StageHardware,
    passes: tuple[Amount, Amount],
) -> WeightSeconds:
    """`passes` are the times of a forward and a backward pass, behind which the traffic may hide."""
    if config.dims.gradient_ranks == 1:
        return WeightSeconds()
    if not config.sharded:
        return _replicated(stats, config, hardware)
    copies = _between_copies(stats, config, hardware)
    if config.runs_module:
        return _sharded_module(chain, stats, config, hardware, passes, copies[0])
    return _sharded_graph(chain, stats, config, hardware, passes, copies)


def _replicated(stats: ChunkStats, config: ParallelConfig, hardware: StageHardware) -> WeightSeconds:
    device, ranks, experts = hardware.device, config.dims.gradient_ranks, stats.expert_trainable_bytes
    sent_bytes = (stats.trainable_bytes - experts) * config.exchange.sent_part
    seconds = 2 * gather_on(device, hardware.replica_link, ranks, sent_bytes)
    later = 0.0
    if config.expert > 1:
        later = 2 * gather_on(device, hardware.expert_copy_link, ranks // config.expert, experts)
    if device.is_cpu or config.traits.splits_backward:
        return WeightSeconds(after=seconds + later)
    return WeightSeconds(after=UNHIDDEN * seconds + later, overlapped=(1 - UNHIDDEN) * seconds)


def _between_copies(
    stats: ChunkStats, config: ParallelConfig, hardware: StageHardware
) -> tuple[Amount, Amount]:
    """Returns the time of a step's all-reduce between the holders of a shard, and the same for experts."""
    device, ranks, experts = hardware.device, config.dims.gradient_ranks, stats.expert_trainable_bytes
    own = (stats.trainable_bytes - experts) / config.shard_ranks
    seconds = 2 * gather_on(device, hardware.copy_link, ranks // config.shard_ranks, own)
    if config.expert == 1:
        return seconds, 0.0
    copies, own = ranks // config.expert // config.expert_shard_ranks, experts / config.expert_shard_ranks
    return seconds, 2 * gather_on(device, hardware.expert_copy_link, copies, own)


def _among_shards(
    config: ParallelConfig, hardware: StageHardware, size_bytes: Amount, expert_bytes: Amount, calls: Amount
) -> Amount:
    """Returns the time to gather these bytes, or to reduce-scatter them."""
    device = hardware.device
    seconds = gather_on(device, hardware.shard_link, config.shard_ranks, size_bytes - expert_bytes, calls)
    if config.expert > 1:
        seconds = seconds + gather_on(
            device, hardware.expert_shard_link, config.expert_shard_ranks, expert_bytes, calls
        )
    return seconds * (2 if device.is_cpu else 1)  # gloo takes as long for either as for a whole all-reduce.


def _sharded_module(
    chain: Chain,
    stats: ChunkStats,
    config: ParallelConfig,
    hardware: StageHardware,
    passes: tuple[Amount, Amount],
    copies: Amount,
) -> WeightSeconds:
    device, calls = hardware.device, np.sqrt(stats.ops)
    gathered_bytes, gathered_again_bytes = chain.module.gathered_bytes
    gather = _among_shards(config, hardware, gathered_bytes, 0.0, calls)
    scatter = _among_shards(config, hardware, stats.trainable_bytes, 0.0, calls)
    again = gathered_again_bytes / max(gathered_bytes, 1)
    unpacking = _FLAT_BUFFER_TRAFFIC * gathered_bytes / device.bytes_per_second
    packing = _FLAT_BUFFER_TRAFFIC * stats.trainable_bytes / device.bytes_per_second
    return WeightSeconds(
        unhidden(device, gather, passes[0]) + unpacking,
        unhidden(device, again * gather + scatter, passes[1]) + again * unpacking + packing,
        after=copies,
    )


def _sharded_graph(
    chain: Chain,
    stats: ChunkStats,
    config: ParallelConfig,
    hardware: StageHardware,
    passes: tuple[Amount, Amount],
    copies: tuple[Amount, Amount],
) -> WeightSeconds:
    device, (forward, backward) = hardware.device, passes
    calls = chain.segment_weights.collectives(stats.start, stats.stop)
    gathered_bytes = stats.weight_bytes - stats.only_in_bf16_bytes
    experts = stats.expert_bytes - stats.expert_only_in_bf16_bytes
    gather = _among_shards(config, hardware, gathered_bytes, experts, calls)
    scatter = _among_shards(config, hardware, stats.trainable_bytes, stats.expert_trainable_bytes, calls)
    held, whole_experts = held_bytes(chain, stats, config), whole_expert_bytes(stats, config).trainable
    rounding = _SHARD_TRAFFIC * held.weights / 2 / device.bytes_per_second
    adding = _SHARD_TRAFFIC * (held.trainable - whole_experts) / device.bytes_per_second
    # Each shard goes to its copies as the last backward pass completes it. Unsharded experts go afterwards.
    early, late = (copies[0] + copies[1], 0.0) if config.expert_shard_ranks > 1 else copies
    if config.shard_level == "optimizer":
        before = unhidden(device, gather, forward) + rounding
        return WeightSeconds(before=before, after=unhidden(device, scatter + early, backward) + late)
    each_pass = gather + scatter if config.shard_level == "weights" else scatter
    waiting = unhidden(device, each_pass, backward)
    after = unhidden(device, each_pass + early, backward) - waiting + late
    gathering = unhidden(device, gather, forward) + rounding
    if config.shard_level == "weights":
        return WeightSeconds(gathering, waiting + rounding + adding, after=after)
    return WeightSeconds(0.0, waiting + adding, gathering, after)
