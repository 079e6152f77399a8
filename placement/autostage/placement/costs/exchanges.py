"""What a rank sends within its passes to the others of its tensor, context and expert group.

A table has a row for each op. Its columns are, for the forward and then the backward pass: the number of
exchanges, their fixed bytes, and their bytes for each sample.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autostage.api.documents.graph import Attention, Graph, Scaled
from autostage.placement.config.parallel_config import OpSharing
from autostage.placement.costs.ranges import Amount

Table = NDArray[np.float64]


class Exchanges(NamedTuple):
    """The messages that one rank sends one after the other in a pass over a chunk, and their bytes."""

    forward_messages: Amount = 0.0
    forward_bytes: Amount = 0.0
    backward_messages: Amount = 0.0
    backward_bytes: Amount = 0.0

    def times(self, part: float) -> "Exchanges":
        return Exchanges(*(amount * part for amount in self))


def tensor_table(graph: Graph, sharing: OpSharing, block_ends: dict[int, int]) -> Table:
    """`block_ends` has the last op of each tensor block."""
    table, ranks = np.zeros((len(graph.ops), 6)), sharing.tensor
    for index, last in block_ends.items():
        block = graph.tensor_blocks[index]
        leaving, entering = (
            _around_ring(block.reduced_bytes, ranks),
            _around_ring(block.returned_bytes or block.reduced_bytes, ranks),
        )
        if sharing.sequence:  # The backward pass gathers the block's input a second time.
            table[last] += (*(entering + leaving), *(2 * entering + leaving))
        else:
            table[last] += (*(2 * leaving), *(2 * entering))
    for index, op in enumerate(graph.ops if sharing.sequence else ()):
        if op.in_sequence and any(op.in_sequence.gathered_bytes):
            gather = _around_ring(op.in_sequence.gathered_bytes, ranks) / (1, 1, sharing.context)
            table[index] += (*gather, *gather * op.needs_grad)
    return table


def context_table(graph: Graph, sharing: OpSharing) -> Table:
    table = np.zeros((len(graph.ops), 6))
    for index, op in enumerate(graph.ops if sharing.context > 1 else ()):
        if op.in_context and any(op.in_context.gathered_bytes):
            gather = _around_ring(op.in_context.gathered_bytes, sharing.context)
            table[index] += (*gather, *gather * op.needs_grad)
        if op.attention:
            tensor = 1 if op.tensor_block is None else sharing.tensor
            exchange = _attention_by_ring if sharing.context_exchange == "ring" else _attention_by_heads
            forward, backward = exchange(op.attention, sharing.context, tensor)
            table[index] += (*forward, *backward * op.needs_grad)
    return table


def expert_table(graph: Graph, sharing: OpSharing) -> Table:
    """Takes the tokens to be spread evenly over the experts."""
    table, ranks = np.zeros((len(graph.ops), 6)), sharing.expert
    for index, op in enumerate(graph.ops if ranks > 1 else ()):
        if op.routed_bytes:
            there_and_back = 2 * np.array(op.routed_bytes) * (ranks - 1) / ranks
            table[index] = 3, *there_and_back, 2, *there_and_back  # The counts of tokens go first.
    return table


def _around_ring(whole: Scaled, ranks: int) -> Table:
    """Returns what a rank sends in an all-gather, or in a reduce-scatter."""
    return (ranks - 1) * np.array([1, whole[0] / ranks, whole[1] / ranks])


def _attention_by_heads(attention: Attention, context: int, tensor: int) -> tuple[Table, Table]:
    """Queries, keys and values go out, and the result returns. Too few key heads are repeated first."""
    repeats = max(context * tensor / attention.key_value_heads, 1)
    whole = 2 * np.array(attention.query_bytes) + repeats * np.array(attention.key_value_bytes)
    sent = np.array([2, *whole / tensor / context * (context - 1) / context])
    return sent, sent


def _attention_by_ring(attention: Attention, context: int, tensor: int) -> tuple[Table, Table]:
    """Keys and values visit each other rank. Their gradients, in fp32, go the whole way round."""
    own = np.array([1, *np.array(attention.key_value_bytes) / tensor / context])
    return (context - 1) * own, (context - 1) * own + context * own * (1, 2, 2)
