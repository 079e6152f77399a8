"""Keeps square attention masks from crossing cuts, and from ruling out the flash kernel.

While it is traced, transformers builds one explicit mask for all layers. Here each reader builds its own
from the vectors behind it, and an attention gets none where `is_causal` says the same.
"""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx, nn

from autostage.runtime.capture.analysis.aliases import Aliases, written_inputs
from autostage.runtime.capture.export.mask_patterns import MaskClassifier, MaskPattern, is_square
from autostage.runtime.capture.program import (
    ATTENTION_MASK,
    MAX_FLASH_HEAD_SIZE,
    Program,
    arguments,
    kind,
    shape_of,
    tensors,
    value,
)
from autostage.runtime.capture.sizes import expression, symbols_in
from autostage.runtime.data.batch import Batch
from autostage.runtime.torch_private import is_aten_op

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_TRIANGLES = {"tril", "triu"}
_CHEAP = {
    *("__and__", "__or__", "to", "type_as", "expand", "slice", "unsqueeze", "view", "reshape", "alias"),
    *("clone", "contiguous", "masked_fill", "where", "ones", "zeros", "full", "new_ones", *_TRIANGLES),
}
"""The ops, other than pointwise ones, that are cheap enough to repeat for each reader of a mask."""


def localise_masks(graph: fx.Graph, program: Program, example: Batch, on_gpu: bool) -> None:
    """Makes each reader of a mask build its own, or use `is_causal` instead where that is equal."""
    subgraphs, facts = _mask_subgraphs(graph, program), dict[fx.Node, tuple[fx.Node, fx.Node]]()
    tests: dict[fx.Node, MaskClassifier] = {}
    masks = {
        n
        for n, ops in subgraphs.items()
        if any(value(op).dtype == torch.bool or kind(op) in _TRIANGLES for op in ops)
    }
    sizes = program.sizes
    for op in [node for node in graph.nodes if node not in subgraphs and node not in sizes.expressions]:
        for mask in [source for source in op.all_input_nodes if source in masks]:
            test = None
            if _can_drop_mask(op, mask):
                test = tests[mask] = tests.get(mask) or MaskClassifier(program, mask)
            if test and test.is_quick and (test.reads_batch or _has_varying_length(mask)):
                facts[mask] = facts.get(mask) or _fact_nodes(program, mask, test)
                _build_if_needed(op, subgraphs[mask], *facts[mask])
            elif test and test.is_quick and (pattern := test(example, sizes.example_values)):
                _set_mask(op, None, pattern == MaskPattern.CAUSAL)
                if on_gpu:
                    _group_heads(op)
            else:
                _rebuild_for(op, subgraphs[mask])


def _mask_subgraphs(graph: fx.Graph, program: Program) -> dict[fx.Node, list[fx.Node]]:
    """Maps each square tensor that cheap ops make from the batch's vectors to those ops, itself last."""
    aliases, sizes = Aliases(graph.nodes), program.sizes
    written = {aliases.group(target) for node in graph.nodes for target in written_inputs(node)}
    plain: set[fx.Node] = set()
    subgraphs: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        is_literal = node in program.constants and node not in program.attribute_paths
        tags = getattr(node.target, "tags", ())
        is_computed = (
            is_aten_op(node.target)
            and getattr(node.target, "namespace", "") == "aten"
            and torch.Tag.nondeterministic_seeded not in tags
            and plain.issuperset(node.all_input_nodes)
            and all(sizes.is_known(size) for tensor in tensors(node) for size in tensor.shape)
        )
        is_unwritten = aliases.group(node) not in written and bool(tensors(node))
        if node in sizes.expressions or (
            is_unwritten and (is_literal or is_computed or node in program.inputs[:-1])
        ):
            plain.add(node)
            if is_computed and is_square(node) and (kind(node) in _CHEAP or torch.Tag.pointwise in tags):
                squares = list(filter(is_square, node.all_input_nodes))
                if subgraphs.keys() >= set(squares):
                    subgraphs[node] = [
                        *dict.fromkeys(op for square in squares for op in subgraphs[square]),
                        node,
                    ]
    return subgraphs


def _can_drop_mask(op: fx.Node, mask: fx.Node) -> bool:
    if op.target is not _ATTENTION:
        return False
    given = arguments(op)
    for_all_heads = value(mask).ndim < 3 or expression(value(mask).shape[-3]) == 1
    return given["attn_mask"] is mask and not given["is_causal"] and for_all_heads


def _has_varying_length(mask: fx.Node) -> bool:
    return any(symbols_in(size) for size in value(mask).shape[-2:])


def _set_mask(attention: fx.Node, mask: fx.Node | None, is_causal: fx.Node | bool) -> None:
    given = arguments(attention)
    attention.args = (given["query"], given["key"], given["value"], mask, given["dropout_p"], is_causal)
    attention.kwargs = {name: given[name] for name in ("scale", "enable_gqa")}


def _fact_nodes(program: Program, mask: fx.Node, test: MaskClassifier) -> tuple[fx.Node, fx.Node]:
    """Adds nodes for whether a micro-batch needs the mask, and whether it is causal.

    Like sizes, they are computed on the host and are never ops.
    """
    symbol, nodes = program.sizes.add_fact(test), []
    for pattern in (MaskPattern.OTHER, MaskPattern.CAUSAL):
        with mask.graph.inserting_before(mask):
            node = mask.graph.create_node("call_function", bool, name=f"is_{pattern.name.lower()}")
        node.meta["val"] = pattern == MaskPattern.OTHER
        program.sizes.expressions[node] = sympy.Eq(symbol, int(pattern))
        nodes.append(node)
    return nodes[0], nodes[1]


def _build_if_needed(attention: fx.Node, subgraph: list[fx.Node], needed: fx.Node, causal: fx.Node) -> None:
    operands = list(dict.fromkeys(n for op in subgraph for n in op.all_input_nodes if n not in subgraph))
    with attention.graph.inserting_before(attention):
        mask = attention.graph.call_function(
            _builder(subgraph, operands), (needed, value(subgraph[-1]).device, *operands)
        )
    mask.meta = {**_origin(attention), "val": value(subgraph[-1])}
    _set_mask(attention, mask, causal)


def _builder(subgraph: list[fx.Node], operands: list[fx.Node]) -> Callable[..., torch.Tensor | None]:
    graph = fx.Graph()
    device = graph.placeholder("target_device")
    copies = {node: graph.placeholder(node.name) for node in operands}
    for op in subgraph:
        copies[op] = copied = graph.node_copy(op, copies.__getitem__)
        copied.meta = {}
        copied.args, copied.kwargs = fx.node.map_aggregate(
            (copied.args, copied.kwargs), lambda a: device if isinstance(a, torch.device) else a
        )
    graph.output(copies[subgraph[-1]])
    build = fx.GraphModule(nn.Module(), graph).forward

    def if_needed(needed: bool, *inputs: Any) -> torch.Tensor | None:
        return build(*inputs) if needed else None

    if_needed.__name__ = if_needed.__qualname__ = ATTENTION_MASK
    return if_needed


def _rebuild_for(reader: fx.Node, subgraph: list[fx.Node]) -> None:
    copies: dict[fx.Node, fx.Node] = {}
    with reader.graph.inserting_before(reader):
        for op in subgraph:
            copies[op] = reader.graph.node_copy(op, lambda node: copies.get(node, node))
            copies[op].meta |= _origin(reader)
    reader.replace_input_with(subgraph[-1], copies[subgraph[-1]])


def _origin(op: fx.Node) -> dict[str, Any]:
    return {key: op.meta[key] for key in ("nn_module_stack", "stack_trace") if key in op.meta}


def _group_heads(attention: fx.Node) -> None:
    """Switches an attention without a mask to `enable_gqa`, so that keys and values are not repeated."""
    given = arguments(attention)
    key, values = (_before_repeating(given[name]) for name in ("key", "value"))
    if key is None or values is None or value(attention).element_size() > 2:
        return
    key_shape, value_shape = shape_of(key), shape_of(values)
    if key_shape == value_shape and key_shape[-1] <= MAX_FLASH_HEAD_SIZE:
        attention.args = (given["query"], key, values, *attention.args[3:])
        attention.update_kwarg("enable_gqa", True)


def _before_repeating(heads: fx.Node) -> fx.Node | None:
    """Returns `x` if `heads` is `x[:, :, None].expand(...).reshape(...)`, which repeats each head."""
    chain = [heads]
    for name in ("reshape", "expand", "unsqueeze"):
        while kind(chain[-1]) == "slice" and shape_of(chain[-1]) == shape_of(chain[-1].all_input_nodes[0]):
            chain[-1] = chain[-1].all_input_nodes[0]
        if kind(chain[-1]) != name:
            return None
        chain.append(chain[-1].all_input_nodes[0])
    repeated, expanded, unsqueezed, source = map(shape_of, chain)
    if len(source) != 4 or len(expanded) != 5:
        return None
    (samples, groups, *rest), copies = source, expanded[2]
    expected = (
        [samples, groups, 1, *rest],
        [samples, groups, copies, *rest],
        [samples, groups * copies, *rest],
    )
    return chain[-1] if (unsqueezed, expanded, repeated) == expected else None
