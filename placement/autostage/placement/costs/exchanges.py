"""What a rank sends within its passes to the others of its tensor, context and expert group.

A table has a row for each op. Its columns are, for the forward and then the backward pass: the number of
exchanges, their fixed bytes, and their bytes for each sample.
"""

from typing import NamedTuple

import numpy as np

from autostage.api.documents.graph import Attention, Graph, Scaled
from autostage.placement.config.parallel_config import OpSharing
from autostage.placement.costs.activations import Table
from autostage.placement.costs.local_graph import backward_trips, gathered_inputs
from autostage.placement.costs.ranges import Amount


class Exchanges(NamedTuple):
    """The messages that one rank sends one after the other in a pass over a chunk, and their bytes."""

    forward_messages: Amount = 0.0
    forward_bytes: Amount = 0.0
    backward_messages: Amount = 0.0
    backward_bytes: Amount = 0.0

    def times(self, part: float) -> "Exchanges":
        return Exchanges(*(amount * part for amount in self))


def tensor_table(graph: Graph, sharing: OpSharing, block_ends: dict[int, int]) -> Table:
    """`block_ends` has the last op of each tensor block. The graph is a `local_graph`."""
    ops, ranks = graph.ops, sharing.tensor
    table = np.zeros((len(ops), 6))
    summed = np.array([b.reduced_bytes for b in graph.tensor_blocks], dtype=float)
    returned = np.array([b.returned_bytes or b.reduced_bytes for b in graph.tensor_blocks], dtype=float)
    for source, columns in gathered_inputs(graph).items() if sharing.sequence else ():
        whole, has_gradient = np.array(ops[source].cut_bytes) * (1, ranks), ops[source].needs_grad
        learns = any(graph.parameters[at].trainable for index in columns for at in ops[index].parameters)
        gather = _around_ring(whole, ranks)  # The weights' gradients need it a second time.
        table[columns[0]] += (*gather, *gather * (has_gradient + learns))
        returned[ops[columns[0]].tensor_block] -= whole * has_gradient
    for index, op in enumerate(ops if sharing.sequence else ()):
        if (work := op.in_sequence) and work.is_divided and op.tensor_block is not None:
            whole = np.array(op.output_bytes) * (1, ranks)
            table[index] += (*_around_ring(whole, ranks), *_around_ring(whole, ranks) * op.needs_grad)
            summed[op.tensor_block] -= whole
        elif work and any(work.gathered_bytes):  # What is cut for a divided op has its gradient gathered.
            gather = _around_ring(work.gathered_bytes, ranks) / (1, 1, sharing.context)
            table[index] += (*gather * (not work.is_divided), *gather * work.is_divided)
    for index, last in block_ends.items():
        for direction, rest in ((slice(0, 3), summed[index]), (slice(3, 6), returned[index])):
            if not sharing.sequence or rest.max() >= ranks:  # Less is from rounding.
                table[last, direction] += 2 * _around_ring(rest.clip(0), ranks)
    return table


def partial_weights(graph: Graph, sharing: OpSharing) -> list[bool]:
    """Marks the weights whose gradients a tensor group adds up once a step, having divided their tokens."""
    marked = [sharing.sequence and p.trainable and not p.tensor_sharded for p in graph.parameters]
    for op in graph.ops if sharing.sequence else ():
        for parameter in op.parameters if not (op.in_sequence and op.in_sequence.is_divided) else ():
            marked[parameter] = False
    return marked


def context_table(graph: Graph, sharing: OpSharing) -> Table:
    table = np.zeros((len(graph.ops), 6))
    for index, op in enumerate(graph.ops if sharing.context > 1 else ()):
        if op.in_context and any(op.in_context.gathered_bytes):
            gather = _around_ring(op.in_context.gathered_bytes, sharing.context)
            table[index] += (*gather, *gather * op.needs_grad)
        if op.attention:
            tensor = 1 if op.tensor_block is None else sharing.tensor
            if sharing.context_exchange == "ring":
                forward, backward = _attention_by_ring(op.attention, sharing.context, tensor, op.fp32_product)
            else:
                forward, backward = _attention_by_heads(op.attention, sharing.context, tensor)
            table[index] += (*forward, *backward * op.needs_grad)
    return table


def expert_table(graph: Graph, sharing: OpSharing) -> Table:
    """Takes the tokens to be spread evenly over the experts."""
    table, ranks = np.zeros((len(graph.ops), 6)), sharing.expert
    for index, op in enumerate(graph.ops if ranks > 1 else ()):
        if op.routed_bytes:
            one_way, trips = np.array(op.routed_bytes) * (ranks - 1) / ranks, backward_trips(graph, op)
            # The counts of tokens and the routing weights are small messages of their own.
            table[index] = 4, *2 * one_way, (trips + 2) * op.needs_grad, *trips * one_way
    return table


def _around_ring(whole: Scaled | Table, ranks: int) -> Table:
    """Returns what a rank sends in an all-gather, or in a reduce-scatter."""
    return (ranks - 1) * np.array([1, whole[0] / ranks, whole[1] / ranks])


def _attention_by_heads(attention: Attention, context: int, tensor: int) -> tuple[Table, Table]:
    """Queries, keys and values go out, and the result returns. Too few key heads are repeated first."""
    repeats = max(context * tensor / attention.key_value_heads, 1)
    whole = 2 * np.array(attention.query_bytes) + repeats * np.array(attention.key_value_bytes)
    sent = np.array([2, *whole / tensor / context * (context - 1) / context])
    return sent, sent


def _attention_by_ring(attention: Attention, context: int, tensor: int, in_fp32: bool) -> tuple[Table, Table]:
    """Keys and values visit each other rank. Their gradients, in fp32, go the whole way round."""
    own = np.array([1, *np.array(attention.key_value_bytes) / tensor / context])
    return (context - 1) * own, (context - 1) * own + context * own * (1 if in_fp32 else (1, 2, 2))
