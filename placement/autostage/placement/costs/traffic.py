"""The bytes that a rank sends in one step. A collective counts as what a ring would send."""

from collections.abc import Mapping

from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.chain import Chain, ChunkStats
from autostage.placement.costs.peaks import EdgeTraffic


def sent_bytes(
    chain: Chain,
    config: ParallelConfig,
    chunk_stats: Mapping[int, ChunkStats],
    edges: EdgeTraffic,
    recompute: bool,
) -> float:
    """`chunk_stats` are those of the rank's chunks, and `edges` leave out what stays within a stage."""
    between_stages = sum(
        cut.output_bytes * (source in chunk_stats) + cut.gradient_bytes * (reader in chunk_stats)
        for (source, reader), cut in edges.items()
    )
    reduced = sum(stats.reduced_bytes + stats.returned_bytes for stats in chunk_stats.values())
    if recompute and config.dims.tensor > 1:
        reduced += sum(
            chain.reduced_again(stats.start, stats.stop, stats.samples) for stats in chunk_stats.values()
        )
    each_pass = between_stages + 2 * _part(config.dims.tensor) * reduced
    if config.division.exchanges:
        each_pass += (
            (3 + recompute)
            * _part(config.dims.replicas)
            * sum(s.exchanged_bytes for s in chunk_stats.values())
        )
    return float(
        config.microbatches * each_pass + _between_replicas(chain, config, list(chunk_stats.values()))
    )


def _between_replicas(chain: Chain, config: ParallelConfig, chunk_stats: list[ChunkStats]) -> float:
    part = _part(config.dims.replicas)
    if config.shards_blocks:
        _, replicated = chain.module.replicated_bytes
        each_pass = sum(chain.module.gathered_bytes) + chain.trainable_bytes - replicated
        return part * (config.microbatches * each_pass + 2 * replicated)
    # Tied weights nearly always join two stages.
    tied = sum(stats.tied_bytes for stats in chunk_stats)
    own = sum(stats.trainable_bytes for stats in chunk_stats) - tied
    if config.sharded:
        own += sum(stats.weight_bytes - stats.only_in_bf16_bytes for stats in chunk_stats) - tied
    else:
        own *= 2 * config.exchange.sent_part
    return part * own + 2 * _part(2 * config.dims.replicas) * tied


def _part(ranks: int) -> float:
    return (ranks - 1) / ranks
