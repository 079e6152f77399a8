"""Rounds a value to bf16 once, where autocast would make and keep a copy for each of its readers."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from autostage.runtime.capture.analysis.precision import operand_dtype, reads_in_bf16
from autostage.runtime.capture.export.lowering import needed_ops
from autostage.runtime.capture.fused_op import AUTOCAST, traits_of
from autostage.runtime.capture.fusion.patterns import FusionRules, is_float, uncast
from autostage.runtime.capture.program import ATTENTION_MASK, Program, arguments, kind, tensors, value
from autostage.runtime.capture.sizes import expression
from autostage.runtime.torch_private import tree_map_only


def share_casts(program: Program) -> None:
    """Changes the graph in place. The program's `ops` must then be listed again."""
    named = (*program.named.values(), *program.named_rows.values())
    roots = [node for node in named if isinstance(node, fx.Node)]
    ops = needed_ops(program.loss.graph, program, [program.loss, *roots], effects=True)
    rules = FusionRules(replace(program, ops=program.inputs + ops))
    rounded = partial(_in_bf16, {})
    _round_results(rules, {program.loss, *roots}, rounded)
    readers: dict[fx.Node, list[tuple[fx.Node, fx.Node]]] = defaultdict(list)
    for op in ops:
        for source in filter(_is_fp32, op.all_input_nodes if tensors(op) else ()):
            if uncast(source) in program.index and operand_dtype(op, source) == torch.bfloat16:
                readers[uncast(source)].append((op, source))
    for root, reads in readers.items():
        sources, first = {root, *(source for _, source in reads)}, reads[0][0]
        is_bf16 = value(root).dtype == torch.bfloat16
        may_be_none = kind(root) == ATTENTION_MASK
        if not (is_bf16 or len(reads) > 1) or may_be_none or any(map(rules.is_written, sources)):
            continue
        cast = root
        if not is_bf16:
            with root.graph.inserting_before(first):
                cast = root.graph.call_function(torch.ops.aten.to.dtype, (root, torch.bfloat16))
            cast.meta = {key: first.meta.get(key) for key in ("nn_module_stack", "stack_trace")}
            cast.meta["val"] = rounded(value(root))
        for op, source in reads:
            op.replace_input_with(source, cast)


def _round_results(rules: FusionRules, returned: set[fx.Node], rounded: Any) -> None:
    """Has a fused op give bf16 itself if its readers all take that."""
    only_rounded: set[fx.Node] = set()
    for op in reversed(rules.program.ops):
        readers = rules.readers(op)
        if not readers or op in returned or rules.is_written(op):
            continue
        if not all(reads_in_bf16(reader, op, only_rounded) for reader in readers):
            continue
        only_rounded.add(op)
        if not (traits := traits_of(op.target)) or not traits.result_dtype:
            continue
        op.update_arg(list(arguments(op)).index(traits.result_dtype), torch.bfloat16)
        op.meta[AUTOCAST], pending = True, [op]
        while pending:
            node = pending.pop()
            views = (reader for reader in rules.readers(node) if reader in only_rounded)
            pending += [view for view in views if operand_dtype(view, node) == torch.float32]
            node.meta["val"] = tree_map_only(torch.Tensor, rounded, value(node))


def _is_fp32(node: fx.Node) -> bool:
    return is_float(node) and value(node).dtype == torch.float32


def _in_bf16(made: dict[Any, torch.Tensor], traced: torch.Tensor) -> torch.Tensor:
    """Layers repeat their shapes, and a fake tensor with symbolic sizes is slow to make."""
    key = tuple(map(expression, (*traced.shape, *traced.stride())))
    if key not in made:
        made[key] = traced.new_empty_strided(traced.shape, traced.stride(), dtype=torch.bfloat16)
    return made[key]
