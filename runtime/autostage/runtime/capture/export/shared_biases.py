"""Keeps one attention bias for all samples, where the mask that is merged into it is the same for all.

While it is traced, transformers expands its mask over the batch even if no sample has padding. A model with
position biases, such as T5, would then keep a score for each sample, head and pair of tokens.
"""

import torch
from torch import fx

from autostage.runtime.capture.program import arguments, kind, shape_of, value

aten = torch.ops.aten


def share_biases(graph: fx.Graph) -> None:
    for attention in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        bias = merged = arguments(attention)["attn_mask"]
        if bias is not None and kind(bias) == "contiguous":
            merged = bias.all_input_nodes[0]
        if merged is None or kind(merged) != "where" or value(merged).ndim != 4:
            continue
        mask, *others = merged.all_input_nodes
        if kind(mask) != "expand" or len(others) != 1 or len(merged.users) > 1 or len(bias.users) > 1:
            continue
        unexpanded, shared = mask.all_input_nodes[0], [1, *shape_of(merged)[1:]]
        if shape_of(others[0]) != shared or shape_of(unexpanded)[:-3] not in ([], [1]):
            continue
        merged.replace_input_with(mask, unexpanded)
        with graph.inserting_before(attention):  # The fused kernels need its rows to be dense.
            dense = graph.call_function(aten.contiguous.default, (merged,))
        merged.meta["val"] = value(merged).new_empty(value(others[0]).shape)
        dense.meta = dict(merged.meta)
        attention.replace_input_with(bias, dense)
