"""The bytes that a rank sends in one step. A collective counts as what a ring would send."""

from collections.abc import Mapping

from autostage.placement.costs.chain import Chain, Share
from autostage.placement.costs.peaks import Edges
from autostage.placement.search.shapes import Shape


def sent_bytes(
    chain: Chain, shape: Shape, shares: Mapping[int, Share], edges: Edges, recompute: bool
) -> float:
    """`shares` are those of its stage's chunks, and `edges` leave out what stays within a stage."""
    between_stages = sum(
        cut.output_bytes * (source in shares) + cut.gradient_bytes * (reader in shares)
        for (source, reader), cut in edges.items()
    )
    reduced = sum(share.reduced_bytes + share.returned_bytes for share in shares.values())
    if recompute and shape.tensor > 1:
        reduced += sum(
            chain.reduced_again(share.start, share.stop, share.samples) for share in shares.values()
        )
    each_pass = between_stages + 2 * _part(shape.tensor) * reduced
    if shape.exchanges_values:
        each_pass += (3 + recompute) * _part(shape.replicas) * sum(s.exchanged_bytes for s in shares.values())
    return float(shape.microbatches * each_pass + _between_replicas(chain, shape, list(shares.values())))


def _between_replicas(chain: Chain, shape: Shape, shares: list[Share]) -> float:
    part = _part(shape.replicas)
    if shape.shards_blocks:
        _, replicated = chain.module.replicated_bytes
        each_pass = sum(chain.module.gathered_bytes) + chain.trainable_bytes - replicated
        return part * (shape.microbatches * each_pass + 2 * replicated)
    # Tied weights nearly always join two stages.
    tied = sum(share.tied_bytes for share in shares)
    own = sum(share.trainable_bytes for share in shares) - tied
    if shape.sharded:
        own += sum(share.weight_bytes - share.only_in_bf16_bytes for share in shares) - tied
    else:
        own *= 2 * shape.exchange.sent_part
    return part * own + 2 * _part(2 * shape.replicas) * tied


def _part(ranks: int) -> float:
    return (ranks - 1) / ranks
