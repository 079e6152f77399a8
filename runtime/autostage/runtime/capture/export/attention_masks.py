"""Keeps square attention masks from crossing cuts, and from ruling out the flash kernel.

While it is traced, transformers builds one explicit mask for all layers. Here each reader builds its own
from the vectors behind it, and an attention gets none where `is_causal` says the same.
"""

from typing import Any

import sympy
import torch
from torch import fx

from autostage.runtime.capture.analysis.aliases import Aliases, written_inputs
from autostage.runtime.capture.export.mask_patterns import MaskClassifier, MaskPattern, is_square
from autostage.runtime.capture.export.mask_recipes import TRIANGLES, MaskRecipe
from autostage.runtime.capture.program import (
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
_CHEAP = {
    *("__and__", "__or__", "to", "type_as", "expand", "slice", "unsqueeze", "view", "reshape", "alias"),
    *("clone", "contiguous", "masked_fill", "where", "ones", "zeros", "full", "new_ones", *TRIANGLES),
}
"""The ops, other than pointwise ones, that are cheap enough to repeat for each reader of a mask."""


def localise_masks(graph: fx.Graph, program: Program, example: Batch, on_gpu: bool) -> None:
    """Makes each reader of a mask build its own, or use `is_causal` instead where that is equal."""
    subgraphs, facts = _mask_subgraphs(graph, program), dict[fx.Node, list[fx.Node]]()
    tests: dict[fx.Node, MaskClassifier] = {}
    masks = {
        n
        for n, ops in subgraphs.items()
        if any(value(op).dtype == torch.bool or kind(op) in TRIANGLES for op in ops)
    }
    sizes = program.sizes
    for op in [node for node in graph.nodes if node not in subgraphs and node not in sizes.expressions]:
        for mask in [source for source in op.all_input_nodes if source in masks]:
            test = None
            if _can_drop_mask(op, mask):
                test = tests[mask] = tests.get(mask) or MaskClassifier(program, mask)
            if test and test.is_quick:
                varies = test.reads_batch or _has_varying_length(mask)
                if not varies and (pattern := test(example, sizes.example_values)):
                    _set_mask(op, None, pattern == MaskPattern.CAUSAL)
                    if on_gpu:
                        _group_heads(op)
                else:
                    facts[mask] = facts.get(mask) or _fact_nodes(program, mask, test)
                    _build_if_needed(op, subgraphs[mask], *facts[mask])
            elif op.target is _ATTENTION and mask not in op.args[:3]:
                _build_if_needed(op, subgraphs[mask], True, arguments(op)["is_causal"], 0)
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


def _fact_nodes(program: Program, mask: fx.Node, test: MaskClassifier) -> list[fx.Node]:
    """Adds nodes for whether a micro-batch needs the mask, whether it is causal, and how far it reaches.

    Like sizes, they are computed on the host and are never ops.
    """
    fact, nodes = program.sizes.add_fact(test.fact), []
    for name, unknown, formula in (
        ("is_other", True, fact <= 0),
        ("is_causal", False, sympy.Eq(fact, int(MaskPattern.CAUSAL))),
        ("reach", 0, sympy.Max(-fact, 0)),
    ):
        with mask.graph.inserting_before(mask):
            node = mask.graph.create_node("call_function", type(unknown), name=name)
        node.meta["val"], program.sizes.expressions[node] = unknown, formula
        nodes.append(node)
    return nodes


def _build_if_needed(
    attention: fx.Node, subgraph: list[fx.Node], needed: Any, causal: Any, reach: Any
) -> None:
    recipe, traced = MaskRecipe(subgraph), value(subgraph[-1])
    with attention.graph.inserting_before(attention):
        mask = attention.graph.call_function(recipe.target, (needed, reach, traced.device, *recipe.operands))
    mask.meta = {**_origin(attention), "val": traced}
    _set_mask(attention, mask, causal)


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


def copies_of_heads(attention: fx.Node) -> int:
    """Returns how often the model has repeated each of the attention's key and value heads."""
    given = arguments(attention)
    key, values = (_before_repeating(given[name]) for name in ("key", "value"))
    if key is None or values is None or shape_of(key)[1] != shape_of(values)[1]:
        return 1
    return int(shape_of(given["key"])[1] // shape_of(key)[1])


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
