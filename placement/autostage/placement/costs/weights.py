"""The memory that a chunk's weights, gradients and optimizer state take on one rank."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.chain import Chain, ChunkStats
from autostage.placement.costs.ranges import Amount, Index

_UPDATE_BATCH_BYTES = 2**27
"""An optimizer without a fused kernel updates this many bytes at a time, or one larger weight."""
_UPDATE_TEMPORARIES = 2


class HeldBytes(NamedTuple):
    """The part of a chunk's weights that one rank holds between steps."""

    weights: Amount
    trainable: Amount


class WeightMemory(NamedTuple):
    """The memory that a chunk's weights take on one rank."""

    lasting_bytes: Amount
    """The weights, the optimizer's state, and the buffers of the gradient exchange."""
    copy_bytes: Amount
    """Their bf16 copies and their gathered forms, while the passes run."""
    gradient_bytes: Amount
    """From the first backward pass on."""
    update_bytes: Amount
    """The gradients and the optimizer's temporaries, once the copies are gone."""


def unsharded_bytes(chain: Chain, stats: ChunkStats, config: ParallelConfig) -> HeldBytes:
    """Returns the weights that sharding leaves whole."""
    if config.runs_module:
        return HeldBytes(*chain.module.replicated_bytes)
    return HeldBytes(stats.tied_bytes, stats.tied_bytes)


def held_bytes(chain: Chain, stats: ChunkStats, config: ParallelConfig) -> HeldBytes:
    def held(total: Amount, whole: Amount, experts: Amount) -> Amount:
        return whole + (total - whole - experts) / config.shard_ranks + experts / config.expert_shard_ranks

    whole = unsharded_bytes(chain, stats, config)
    return HeldBytes(
        held(stats.weight_bytes, whole.weights, stats.expert_bytes),
        held(stats.trainable_bytes, whole.trainable, stats.expert_trainable_bytes),
    )


def optimizer_bytes(chain: Chain, stats: ChunkStats, config: ParallelConfig) -> Amount:
    return held_bytes(chain, stats, config).trainable * chain.graph.optimizer_state_factor


def weights_of(chain: Chain, stats: ChunkStats, config: ParallelConfig) -> WeightMemory:
    graph, (own, gradients) = chain.graph, held_bytes(chain, stats, config)
    state_factor = 0 if config.offload else graph.optimizer_state_factor
    lasting = own + gradients * (state_factor + config.exchange.copies)
    copies, made = stats.copy_bytes, stats.trainable_bytes
    if config.sharded:
        copies = copies + _gathered_as_they_are(chain, stats, config)
    if config.sharded and not config.runs_module:
        body = (_within(stats, position) for position in chain.segment_weights.body)
        gathered, whole = _in_segments(chain, stats, config, *body)
        made = whole + (gradients if _reduces_as_it_goes(config) else made)
        copies = gathered if config.shard_level == "weights" else copies

    scratch = _update_scratch(chain, stats, config, gradients)
    if config.under_ddp:  # Its buckets hold the gradients, but for the experts'.
        experts = stats.expert_trainable_bytes
        return WeightMemory(lasting + gradients - experts, copies, experts, experts + scratch)
    return WeightMemory(lasting, copies, made, gradients + scratch)


def whole_expert_bytes(stats: ChunkStats, config: ParallelConfig) -> HeldBytes:
    """Returns the experts that their group divides so finely that they are not sharded further."""
    if _shards_experts(config):
        return HeldBytes(0.0, 0.0)
    return HeldBytes(stats.expert_bytes, stats.expert_trainable_bytes)


def _shards_experts(config: ParallelConfig) -> bool:
    return config.expert_shard_ranks > 1


def _gathered_as_they_are(chain: Chain, stats: ChunkStats, config: ParallelConfig) -> Amount:
    """Returns the weights that are gathered in their own dtype. The others' copies are all that arrives."""
    experts = (stats.expert_bytes - 2 * stats.expert_only_in_bf16_bytes) * (not _shards_experts(config))
    whole = unsharded_bytes(chain, stats, config).weights + experts
    return np.maximum(stats.weight_bytes - whole - 2 * stats.only_in_bf16_bytes, 0)


def beyond_the_body(chain: Chain, stats: ChunkStats, config: ParallelConfig) -> list[tuple[Index, Amount]]:
    """Divides a sharded chunk into its start, its body and its end, since their weights differ in size.

    Returns where each part stops, and how much more than `weights_of` says it holds, or less.
    """
    borders = [stats.start, *(_within(stats, at) for at in chain.segment_weights.body), stats.stop]
    held = [sum(_in_segments(chain, stats, config, *ends)) for ends in pairwise(borders)]
    return [(stop, own - held[1]) for stop, own in zip(borders[1:], held, strict=True)]


def _within(stats: ChunkStats, position: int) -> Index:
    if isinstance(stats.start, int) and isinstance(stats.stop, int):
        return min(max(position, stats.start), stats.stop)
    return np.minimum(np.maximum(position, stats.start), stats.stop)


def _reduces_as_it_goes(config: ParallelConfig) -> bool:
    return config.shard_level != "optimizer" or config.microbatches == 1


def _in_segments(
    chain: Chain, stats: ChunkStats, config: ParallelConfig, start: Index, stop: Index
) -> tuple[Amount, Amount]:
    """Returns the most weights and gradients that come and go with the segments of a part of a chunk."""
    peaks, gathered = chain.segment_weights.peaks(_shards_experts(config)), 0.0
    if config.shard_level == "weights":
        gathered = peaks.gathered(start, stop)
        # Two passes of one kind in a row go from one end of the chunk to the other.
        if config.microbatches > 1 and (config.dims.stages > 1 or config.schedule == "gpipe"):
            gathered = np.maximum(gathered, peaks.at_both_ends(stats.start, stats.stop))
    # A reduce-scatter's result is beside the shard's earlier terms, or beside all the whole gradients.
    shards = config.expert_shard_ranks if _shards_experts(config) else config.shard_ranks
    factor = _reduces_as_it_goes(config) + (config.microbatches > 1) / shards
    return gathered, factor * peaks.gradients(start, stop)


def _update_scratch(chain: Chain, stats: ChunkStats, config: ParallelConfig, gradients: Amount) -> Amount:
    graph, at_once = chain.graph, gradients
    if not graph.whole_weights_reason:
        largest = np.minimum(chain.trainable.largest(stats.start, stats.stop), chain.largest_parameter_bytes)
        at_once = np.minimum(np.maximum(largest / config.shard_ranks, _UPDATE_BATCH_BYTES), gradients)
    temporaries = 0 if graph.fused_update else 1 if graph.whole_weights_reason else _UPDATE_TEMPORARIES
    if not config.offload:
        return at_once * temporaries
    # Two batches of state are on the device. An elementwise optimizer takes a large weight in several.
    whole = chain.trainable.largest(stats.start, stats.stop) if graph.whole_weights_reason else 0
    at_once = np.minimum(
        np.maximum(np.minimum(whole, chain.largest_parameter_bytes), _UPDATE_BATCH_BYTES), gradients
    )
    state = np.minimum(2 * at_once, gradients) * graph.optimizer_state_factor
    return state + at_once * (0 if graph.fused_update else _UPDATE_TEMPORARIES)
