"""The bytes that a rank sends in one step. A collective counts as what a ring would send."""

from collections.abc import Mapping, Sequence

from autostage.api.schedule.transfer_order import Pass
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.chain import Chain, ChunkStats
from autostage.placement.costs.collectives import ring_part
from autostage.placement.costs.peaks import EdgeTraffic
from autostage.placement.costs.recomputation.ladder import Rung
from autostage.placement.costs.repeated_work import repeated
from autostage.placement.costs.sharded_passes import ShardedPasses
from autostage.placement.hardware.device import Device


def sent_bytes(
    chain: Chain,
    config: ParallelConfig,
    chunk_stats: Mapping[int, ChunkStats],
    edges: EdgeTraffic,
    device: Device,
    rung: Rung,
    passes: Sequence[Pass],
) -> float:
    """`chunk_stats` are those of the rank's chunks, and `edges` leave out what stays within a stage."""
    between_stages = sum(
        cut.output_bytes * (source in chunk_stats) + cut.gradient_bytes * (reader in chunk_stats)
        for (source, reader), cut in edges.items()
    )
    each_pass = between_stages + sum(
        sent.forward_bytes + sent.backward_bytes
        for stats in chunk_stats.values()
        for sent in (stats.in_tensor_group, stats.in_context_group, stats.in_expert_group)
    )
    again = [repeated(chain, stats, config, device, rung) for stats in chunk_stats.values() if rung]
    each_pass += sum(
        sent.forward_bytes
        for stats in again
        for sent in (stats.in_tensor_group, stats.in_context_group, stats.in_expert_group)
    )
    if config.division.exchanges:
        exchanged = 3 * sum(s.exchanged_bytes for s in chunk_stats.values())
        each_pass += ring_part(config.dims.replicas) * (exchanged + sum(s.exchanged_bytes for s in again))
    sent = config.microbatches * each_pass + sum(_partial_sums(config, s) for s in chunk_stats.values())
    if config.sharded and not config.runs_module:
        weights = ShardedPasses(chain, config, chunk_stats, passes)
        return float(sent + weights.sent_bytes())
    return float(sent + _between_replicas(chain, config, list(chunk_stats.values())))


def _partial_sums(config: ParallelConfig, stats: ChunkStats) -> float:
    """A tensor group adds up the shards that its ranks hold of these gradients."""
    experts = min(stats.partial_bytes, stats.expert_trainable_bytes)
    held = (stats.partial_bytes - experts) / config.shard_ranks + experts / config.expert_shard_ranks
    return float(2 * ring_part(config.dims.tensor) * held)


def _between_replicas(chain: Chain, config: ParallelConfig, chunk_stats: list[ChunkStats]) -> float:
    ranks, shards, passes = config.dims.gradient_ranks, config.shard_ranks, config.microbatches
    if config.shards_blocks:
        _, replicated = chain.module.replicated_bytes
        own = chain.trainable_bytes - replicated
        each_step = ring_part(ranks) * replicated + ring_part(ranks // shards) * own / shards
        return passes * ring_part(shards) * (sum(chain.module.gathered_bytes) + own) + 2 * each_step
    total = 0.0
    for stats in chunk_stats:
        tied, experts = stats.tied_bytes, stats.expert_trainable_bytes
        others = (stats.trainable_bytes - experts - tied) * config.exchange.sent_part
        # Tied weights nearly always join two stages.
        total += (
            ring_part(ranks) * others
            + ring_part(2 * ranks) * tied
            + ring_part(ranks // config.expert) * experts
        )
    return 2 * total
