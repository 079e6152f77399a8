"""The memory that a chunk's weights, gradients and optimizer state take on one rank."""

from typing import NamedTuple

import numpy as np

from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.chain import Chain, ChunkStats
from autostage.placement.costs.ranges import Amount

_UPDATE_BATCH_BYTES = 2**27
"""An optimizer without a fused kernel updates this many bytes at a time, or one larger weight."""
_UPDATE_TEMPORARIES = 2
_SEGMENTS_AT_ONCE = 2
"""While one segment runs, its neighbour's weights arrive or its gradients leave."""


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
    if config.sharded:  # A weight that is gathered in bf16 needs no other copy.
        whole = unsharded_bytes(chain, stats, config).weights
        copies = copies + np.maximum(stats.weight_bytes - whole - 2 * stats.only_in_bf16_bytes, 0)
    if config.sharded and config.shard_level != "optimizer" and not config.runs_module:
        gathered, trained = (table.within(stats.start, stats.stop) for table in chain.segment_weights)
        made = gradients + np.minimum(_SEGMENTS_AT_ONCE * trained, made)
        if config.shard_level == "weights":
            copies = np.minimum(_SEGMENTS_AT_ONCE * gathered + whole / 2, copies)

    scratch = _update_scratch(chain, stats, config, gradients)
    if config.under_ddp:  # Its buckets hold the gradients, but for the experts'.
        experts = stats.expert_trainable_bytes
        return WeightMemory(lasting + gradients - experts, copies, experts, experts + scratch)
    return WeightMemory(lasting, copies, made, gradients + scratch)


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
