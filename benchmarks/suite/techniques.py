"""The options of a Megatron-style configuration, beyond its degrees and its micro-batches."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from autostage.api.dims import ParallelDims, divisors
from autostage.api.documents.graph import Graph
from autostage.placement.config.parallel_config import OpSharing, ParallelConfig

_LEAST_TOKENS = 1024
"""Nobody divides a sample more finely."""


def context_degrees(graph: Graph) -> list[int]:
    most = max(min(graph.context_limit, (graph.tokens_per_sample or 0) // _LEAST_TOKENS), 1)
    return [2**power for power in range(most.bit_length())]


def sharings(graph: Graph, dims: ParallelDims) -> Iterator[OpSharing]:
    """Yields every use of sequence, context and expert parallelism that the degrees allow."""
    has_sequence = dims.tensor > 1 and any(op.in_sequence and op.in_sequence.is_divided for op in graph.ops)
    heads = {op.attention.key_value_heads for op in graph.ops if op.attention}
    by_heads = all(count % (dims.context * dims.tensor) == 0 for count in heads)
    exchanges = [name for name in graph.context_exchanges if name == "ring" or by_heads]
    experts = [count for count in divisors(graph.expert_limit) if dims.gradient_ranks % count == 0]
    for sequence, exchange, expert in product(
        (False, True)[: 1 + has_sequence], exchanges if dims.context > 1 else ["all-to-all"], experts
    ):
        yield OpSharing(dims.tensor, sequence, dims.context, exchange, expert)


def shardings(graph: Graph, plain: ParallelConfig, node_devices: int) -> list[list[ParallelConfig]]:
    """Returns a list for each size of shard group: all replicas, or a node's.

    Each config of a list sends more than the one before, and holds less.
    """
    dims = plain.dims
    if dims.gradient_ranks == 1 or not plain.traits.can_shard or graph.whole_weights_reason:
        return []
    in_node = node_devices // (dims.context * dims.tensor)
    groups = [None, *[in_node] * (0 < in_node < dims.replicas and dims.replicas % in_node == 0)]
    levels = ("optimizer",) if plain.runs_module else ("optimizer", "gradients", "weights")
    ladders = (
        [replace(plain, sharded=True, shards=size, shard_level=level) for level in levels] for size in groups
    )
    return [
        ladder
        for ladder in ladders
        if (ranks := ladder[0].shard_ranks) > 1 and not (ranks % plain.expert and plain.expert % ranks)
    ]
