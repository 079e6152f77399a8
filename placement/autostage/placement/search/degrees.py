"""The values that the search tries for each degree and technique, within a job's pins and its limits."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple, get_args

from autostage.api.dims import ParallelDims
from autostage.api.documents.graph import Graph
from autostage.api.resources.job import MAX_DEVICES, ContextExchange, JobSpec, Parallelism, ShardLevel
from autostage.placement.config.parallel_config import OpSharing

_LEAST_TOKENS = 2048
"""Unpinned, a sample's tokens are not divided more finely: a GPU's kernels need about so many."""
_USUAL_NODE = 8
"""The devices of most nodes. A group of this size stays on their fast links."""
_NOTABLE_BYTES = 2**28
"""Weights below this size on one rank are not worth dividing further than the plainest sharding does."""


class Sharding(NamedTuple):
    """One way to hold a stage's weights, in the terms of `Plan`."""

    sharded: bool = False
    shards: int | None = None
    level: ShardLevel = "optimizer"


def tensor_degrees(graph: Graph) -> list[int]:
    if graph.whole_reason or not graph.tensor_blocks or graph.whole_weights_reason:
        return [1]
    return _dividing(graph.tensor_limit)


def context_degrees(graph: Graph, spec: JobSpec) -> list[int]:
    pins = spec.parallelism
    if pins.context:
        return [pins.context]
    if pins.stages == pins.tensor == 1 and not graph.fused:  # That is how a job asks to run its own module.
        return [1]
    most = min(graph.context_limit, (graph.tokens_per_sample or 0) // _LEAST_TOKENS)
    return [1] if graph.whole_reason else [2**power for power in range(max(most, 1).bit_length())]


def expert_degrees(graph: Graph) -> list[int]:
    return [1] if graph.whole_reason or graph.whole_weights_reason else _dividing(graph.expert_limit)


def _dividing(limit: int) -> list[int]:
    return [degree for degree in range(1, min(limit, MAX_DEVICES) + 1) if limit % degree == 0]


def sharding_pin(pins: Parallelism) -> str | None:
    """Returns the name of a pin that asks for sharded weights."""
    asks = {"sharded": pins.sharded, "shardLevel": pins.shard_level, "shards": (pins.shards or 1) > 1}
    return next((name for name, value in asks.items() if value), None)


def has_sequence(graph: Graph) -> bool:
    return any(op.in_sequence and op.in_sequence.is_divided for op in graph.ops)


class Techniques:
    """Lists the ways to run given degrees."""

    def __init__(self, graph: Graph, spec: JobSpec) -> None:
        self._graph, self._pins, self._on_gpus = graph, spec.parallelism, spec.devices.type == "gpu"
        self._has_sequence = has_sequence(graph)
        self._heads = {
            (op.attention.heads, op.attention.key_value_heads, op.tensor_block is not None)
            for op in graph.ops
            if op.attention
        }
        self._weight_bytes = sum(p.size_bytes for p in graph.parameters)

    def sharings(self, dims: ParallelDims) -> Iterator[OpSharing]:
        for sequence, exchange, expert in product(
            self._sequences(dims), self._context_exchanges(dims), self._experts(dims)
        ):
            yield OpSharing(dims.tensor, sequence, dims.context, exchange, expert)

    def shardings(self, dims: ParallelDims, expert: int, runs_graph: bool) -> Iterator[Sharding]:
        pins = self._pins
        if not sharding_pin(pins):
            yield Sharding()
        if pins.sharded is False:
            return
        in_node = _USUAL_NODE // (dims.context * dims.tensor)
        is_large = self._weight_bytes / dims.stages / dims.tensor >= _NOTABLE_BYTES
        counts = [dims.replicas, *[in_node] * (self._on_gpus and is_large and 0 < in_node < dims.replicas)]
        counts = [pins.shards] if pins.shards else counts[:1] if pins.sharded else counts
        levels = get_args(ShardLevel) if is_large and runs_graph else ("optimizer",)
        if pins.shard_level:
            levels = (pins.shard_level,) if runs_graph or pins.shard_level == "weights" else ()
        for shards, level in product(counts, levels):
            ranks = shards * dims.context
            if ranks > 1 and dims.replicas % shards == 0 and (ranks % expert == 0 or expert % ranks == 0):
                yield Sharding(True, shards if shards < dims.replicas else None, level)

    def _sequences(self, dims: ParallelDims) -> list[bool]:
        if dims.tensor == 1:
            return [False]
        if self._pins.sequence is not None:
            return [self._pins.sequence]
        tokens = (self._graph.tokens_per_sample or 0) // dims.context
        return [False, True] if self._has_sequence and self._on_gpus and tokens >= _LEAST_TOKENS else [False]

    def _context_exchanges(self, dims: ParallelDims) -> list[ContextExchange]:
        if dims.context == 1:
            return ["all-to-all"]
        return [
            exchange
            for exchange in self._graph.context_exchanges
            if self._pins.context_exchange in (None, exchange)
            and (exchange == "ring" or not self.undivided_heads(dims))
        ]

    def undivided_heads(self, dims: ParallelDims) -> list[tuple[int, int, int]]:
        """Returns the query heads, key heads and ranks of each attention that an all-to-all cannot divide.

        Each rank must get whole query heads, and with them whole key heads or copies of one.
        """
        parts = ((heads, keys, dims.context * dims.tensor**in_block) for heads, keys, in_block in self._heads)
        return sorted(
            (heads, keys, by) for heads, keys, by in parts if heads % by or (keys % by and by % keys)
        )

    def _experts(self, dims: ParallelDims) -> list[int]:
        legal = [degree for degree in expert_degrees(self._graph) if dims.gradient_ranks % degree == 0]
        if self._pins.expert:
            return [degree for degree in legal if degree == self._pins.expert]
        if self._weight_bytes < _NOTABLE_BYTES:
            return [1]
        in_node = max(degree for degree in legal if degree == 1 or degree * dims.tensor <= _USUAL_NODE)
        return sorted({1, in_node, legal[-1]})
