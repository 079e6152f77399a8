"""Adds to a `Graph` what the planner must know of how a program divides by its tokens."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import fx

from autostage.api.documents.graph import Attention, Graph, Scaled, TokenWork
from autostage.api.resources.job import MAX_DEVICES
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.tensor_blocks import find_tensor_blocks
from autostage.runtime.capture.costs.op_costs import CostCounter
from autostage.runtime.capture.export.attention_masks import copies_of_heads
from autostage.runtime.capture.export.mask_recipes import recipe_of
from autostage.runtime.capture.program import arguments, shape_of, source_of, tensors, value
from autostage.runtime.capture.sizes import expression
from autostage.runtime.division.tokens.dim_links import operands_of
from autostage.runtime.division.tokens.flow import (
    Level,
    TokenFlow,
    divide_between_blocks,
    follow_tokens,
    gathering_columns,
)

Measure = Callable[[Callable[[CostCounter], int]], Scaled]


def describe_tokens(graph: Graph, dataflow: Dataflow, scaled: Measure) -> None:
    """`scaled` measures an amount at several batch sizes. The graph's ops are in the program's order."""
    program = dataflow.program
    blocks = find_tensor_blocks(program) if graph.tensor_blocks else []
    coupled = {op for op, described in zip(program.ops, graph.ops, strict=True) if described.exchanges}
    flow = follow_tokens(dataflow, blocks, coupled)
    if flow.obstacle or not flow.divided:
        graph.context_reason = (flow.obstacle or "the model's attention reads all samples at once")[:2000]
        return
    divide_between_blocks(dataflow, flow, blocks)
    columns, seen = gathering_columns(dataflow, flow, blocks), set[tuple[fx.Node, Level]]()

    def bytes_of(nodes: Iterable[fx.Node], dtype: torch.dtype | None = None) -> Scaled:
        held = [value(node) for node in nodes]
        return (
            scaled(lambda c: sum(math.prod(c.shape(t)) * (dtype or t.dtype).itemsize for t in held))
            if held
            else (0, 0)
        )

    def work(op: fx.Node, level: Level) -> TokenWork | None:
        exchanged = [n for n in _exchanged(dataflow, flow, op, level) if (n, level) not in seen]
        seen.update((node, level) for node in exchanged)
        is_divided = max(flow.level_of_op(op), flow.level_of_value(op)) >= level
        return (
            TokenWork(is_divided=is_divided, gathered_bytes=bytes_of(exchanged))
            if is_divided or exchanged
            else None
        )

    for op, described in zip(program.ops, graph.ops, strict=True):
        described.in_context = work(op, Level.CONTEXT)
        described.in_sequence = work(op, Level.SEQUENCE) if blocks and op not in columns else None
        if op in columns:  # It gathers its input by itself, so no bytes are listed.
            described.in_sequence = TokenWork(is_divided=False)
        if (recipe := recipe_of(op)) and recipe.has_tiles and not flow.attentions.isdisjoint(op.users):
            described.in_context = TokenWork()  # Only a ring divides it.
        if op in flow.attentions:
            given, dtype, copies = arguments(op), value(op).dtype, copies_of_heads(op)
            fixed, per_sample = bytes_of([given["key"], given["value"]], dtype)
            described.attention = Attention(
                query_bytes=bytes_of([given["query"]], dtype),
                key_value_bytes=(fixed // copies, per_sample // copies),
                heads=shape_of(given["query"])[1],
                key_value_heads=shape_of(given["key"])[1] // copies,
            )
    size = graph.fixed_micro_batch_size or 1
    sequences = {
        axis.length: (node, axis.dim)
        for node in flow.divided
        if (axis := flow.axis(node)) and expression(tensors(node)[0].shape[axis.dim]) == axis.length
    }
    # It is the fixed part of the measure, or the other part if the model fixes its batch size.
    fixed, per_sample = scaled(
        lambda c: max((c.shape(tensors(n)[0])[dim] for n, dim in sequences.values()), default=1) * size
    )
    graph.tokens_per_sample = (fixed + per_sample * size) // size
    graph.context_limit = max(1, min(graph.tokens_per_sample, MAX_DEVICES))
    masks = (arguments(op)["attn_mask"] for op in program.ops if op in flow.attentions)
    learnt = next((mask for mask in masks if mask in dataflow.needs_grad), None)
    graph.context_exchanges = ["all-to-all"] if learnt else ["all-to-all", "ring"]
    if learnt:
        graph.context_reason = f"a ring gives no gradient to an attention's bias{source_of(learnt)}"[:2000]


def _exchanged(dataflow: Dataflow, flow: TokenFlow, op: fx.Node, level: Level) -> Sequence[fx.Node]:
    """Returns the values that a group gathers or adds up for the op."""
    found = [op] if op in flow.divided and not flow.axis(op) and flow.level_of_op(op) >= level else []
    for source in operands_of(op):
        start, lowest, end = flow.route(op, source)
        # A tensor group gathers the gradient of what it cuts.
        is_cut = level == Level.SEQUENCE == end and lowest < level and source in dataflow.needs_grad
        if lowest < level <= start or is_cut:
            found.append(source)
    return found
