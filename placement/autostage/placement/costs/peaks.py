"""The peak memory of each stage's tensors, found by following its passes and transfers in their order."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autostage.api.schedule.transfer_order import Pass, Transfer
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.activations import BackwardMode
from autostage.placement.costs.chain import Chain, ChunkStats, CutTraffic
from autostage.placement.costs.memory import (
    GRADIENTS_IN_FLIGHT,
    MARGIN,
    activations_at,
    backward_of,
    waiting_gradient_bytes,
)
from autostage.placement.costs.recomputation.ladder import Rung
from autostage.placement.costs.sharded_passes import Levels, ShardedPasses
from autostage.placement.costs.weights import WeightMemory, weights_of

EdgeTraffic = Mapping[tuple[int, int], CutTraffic]
"""The traffic from each chunk to each chunk that reads its outputs."""
_SAVE_THEIR_INPUTS = ("linear", "gated_activation", "mul", "silu", "gelu")


class _Passes(NamedTuple):
    """The memory that one micro-batch takes in a chunk."""

    kept_bytes: float
    deferred_bytes: float
    forward_bytes: Levels
    backward_bytes: Levels
    first_backward_bytes: Levels
    """In a step's first backward pass, which also allocates the weights' gradients."""


def peak_bytes(
    chain: Chain,
    config: ParallelConfig,
    chunk_stats: Mapping[int, ChunkStats],
    edges: EdgeTraffic,
    local_edges: EdgeTraffic,
    steps: Sequence[Pass | Transfer],
    rung: Rung,
) -> float:
    """Returns the peak on a GPU that runs the graph. `local_edges` join chunks of its own stage."""
    weights = {chunk: weights_of(chain, stats, config) for chunk, stats in chunk_stats.items()}
    sharded = None
    if config.sharded:  # It has the gradients, and the weights that are gathered for each pass.
        sharded = ShardedPasses(
            chain, config, chunk_stats, [step for step in steps if isinstance(step, Pass)]
        )
        for chunk, memory in weights.items():
            copies = memory.copy_bytes * (config.shard_level != "weights")
            weights[chunk] = memory._replace(copy_bytes=copies, gradient_bytes=0.0)
    passes = {
        chunk: _passes(chain, config, chunk_stats[chunk], weights[chunk], rung) for chunk in chunk_stats
    }
    total = WeightMemory(*map(sum, zip(*weights.values(), strict=True)))
    entering, leaving, returning = Counter[int](), Counter[int](), Counter[int]()
    for (source, reader), cut in edges.items():
        entering[reader] += cut.output_bytes
        leaving[source] += cut.output_bytes
        returning[source] += cut.gradient_bytes
    local_gradients = Counter[int]()
    for (source, reader), cut in local_edges.items():
        leaving[source] += cut.output_bytes
        returning[source] += cut.gradient_bytes
        local_gradients[reader] += cut.gradient_bytes

    level, peak = total.copy_bytes, total.update_bytes
    without_gradients, sent = set(chunk_stats), defaultdict[tuple[int, int], int](int)
    for step in steps:
        if isinstance(step, Transfer):
            sender, receiver, _ = step
            if receiver in chunk_stats and (
                edge := edges.get((min(sender, receiver), max(sender, receiver)))
            ):
                level += edge.output_bytes if sender < receiver else edge.gradient_bytes
            elif edge := edges.get((receiver, sender)):
                sent[sender, receiver] += 1
                level += edge.gradient_bytes * (sent[sender, receiver] <= GRADIENTS_IN_FLIGHT)
            peak = max(peak, level + (sharded.resting_bytes if sharded else 0))
            continue
        chunk, own = step.chunk, passes[step.chunk]
        beside = sharded.run(step) if sharded else np.zeros(1)
        if step.kind == "F":
            peak = max(peak, level + (own.forward_bytes + beside).max() + leaving[chunk])
            level += own.kept_bytes + leaving[chunk]
            continue
        if step.kind != "W":
            level -= own.kept_bytes
            first = chunk in without_gradients
            back = own.first_backward_bytes if first else own.backward_bytes
            peak = max(peak, level + (back + beside).max())
            level += (
                own.deferred_bytes
                + local_gradients[chunk]
                - entering[chunk]
                - leaving[chunk]
                - returning[chunk]
            )
        if step.kind != "I":
            level += weights[chunk].gradient_bytes * (chunk in without_gradients)
            without_gradients.discard(chunk)
            peak = max(peak, level + beside.max() * (step.kind == "W"))
            level -= own.deferred_bytes
    return MARGIN * float(total.lasting_bytes + peak)


def _passes(
    chain: Chain, config: ParallelConfig, stats: ChunkStats, weights: WeightMemory, rung: Rung
) -> _Passes:
    activations, backward = activations_at(chain, config, stats.samples, rung), backward_of(config)
    kept, deferred, _ = activations.of(stats.start, stats.stop)
    forward, back = activations.at_each_op(stats.start, stats.stop)
    back = back + waiting_gradient_bytes(chain, stats, backward)
    back = back - _early_gradients(chain, stats) * (not config.sharded)
    made = chain.activations.gradients_made(stats.start, stats.stop, apart=backward is BackwardMode.SPLIT)
    first = back + np.minimum(made, weights.gradient_bytes)
    extra = chain.batch_bytes(stats) - _saved_as_received(chain, stats) * (not rung)
    return _Passes(kept + extra[-1], deferred, *(extra + levels for levels in (forward, back, first)))


def _early_gradients(chain: Chain, stats: ChunkStats) -> Levels:
    """Returns, at a fused head, the saved gradient of its weight. The final one takes its place."""
    ops = chain.graph.ops[chain.op_index[stats.start] : chain.op_index[stats.stop]]
    sizes = chain.activations.ops.parameter_bytes
    return np.array(
        [min(op.saved_bytes[0], sizes[op.parameters].sum()) if op.kind == "head_loss" else 0 for op in ops]
    )


def _saved_as_received(chain: Chain, stats: ChunkStats) -> Levels:
    """Returns, up to each op, the saved bytes that are the very tensors which the chunk has received."""
    ops, first, last = chain.graph.ops, chain.op_index[stats.start], chain.op_index[stats.stop]
    saved = np.zeros(last - first)
    for at, op in enumerate(ops[first:last]):
        if op.kind in _SAVE_THEIR_INPUTS and max(op.inputs, default=first) < first and chain.tensor == 1:
            received = np.sum([ops[source].cut_bytes for source in op.inputs], axis=0)
            saved[at] = received @ (1, stats.samples) * (tuple(received) == op.saved_bytes)
    return saved.cumsum()
