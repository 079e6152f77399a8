"""Rewrites a program's attention ops to reach the tokens of the other ranks of a context group."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import fx

from autostage.api.resources.job import ContextExchange
from autostage.runtime.capture.export.attention_masks import copies_of_heads
from autostage.runtime.capture.export.mask_recipes import MaskRecipe, recipe_of
from autostage.runtime.capture.program import arguments, value
from autostage.runtime.cuda.communicators import connect_all_pairs
from autostage.runtime.division.tokens.flow import Level
from autostage.runtime.parallel.context.all_to_all import attend_by_heads
from autostage.runtime.parallel.context.blocks import TiledMask
from autostage.runtime.parallel.context.call import AttentionCall
from autostage.runtime.parallel.context.ring import attend_by_ring
from autostage.runtime.parallel.tokens.group import TokenGroup
from autostage.runtime.parallel.tokens.layout import TokenLayout

_EXCHANGES = {"all-to-all": attend_by_heads, "ring": attend_by_ring}


class ContextAttention:
    """A `Rewrite` that puts an exchange in the place of each attention whose tokens are divided."""

    def __init__(self, layout: TokenLayout, exchange: ContextExchange, device: torch.device) -> None:
        self._layout, self._attend = layout, _EXCHANGES[exchange]
        if device.type == "cuda":
            _connect(layout.context, exchange, device)
        masks = [arguments(op)["attn_mask"] for op in layout.flow.attentions] if exchange == "ring" else []
        self._tiled = {mask: recipe for mask in masks if (recipe := recipe_of(mask)) and recipe.has_tiles}

    def __call__(self, op: fx.Node, copied: fx.Node) -> fx.Node:
        if op in self._tiled:
            copied.target = _in_tiles(self._tiled[op])
        elif op in self._layout.flow.attentions:
            self._exchange(op, copied)
        return copied

    def _exchange(self, op: fx.Node, copied: fx.Node) -> None:
        layout, traced, dtype, copies = self._layout, arguments(op), value(op).dtype, copies_of_heads(op)
        reads = layout.flow.divided[op].reads
        splits = [
            layout.split_node(copied.graph, node, reads[node], Level.CONTEXT)
            for node in (traced["query"], traced["key"])
        ]

        def attention(
            query: torch.Tensor, key: torch.Tensor, values: torch.Tensor, *rest: Any
        ) -> torch.Tensor:
            if copies > 1:  # Of the heads that the model has repeated, one is enough to send.
                key, values = key[:, ::copies], values[:, ::copies]
            call = AttentionCall(query.to(dtype), key.to(dtype), values.to(dtype), *rest)
            return self._attend(layout.context, call)

        copied.args, copied.kwargs = (*arguments(copied).values(), *splits), {}
        copied.target = attention


def _connect(group: TokenGroup, exchange: ContextExchange, device: torch.device) -> None:
    """NCCL allocates memory for two ranks when they first trade, by when torch may hold all of the GPU."""
    if exchange == "all-to-all":
        connect_all_pairs(group.group, device)
        return
    sent, received = torch.zeros(2, group.size, device=device)
    transfers = [
        dist.P2POp(verb, tensor, group=group.group, group_peer=(group.index + step) % group.size)
        for verb, step, tensor in ((dist.isend, 1, sent), (dist.irecv, -1, received))
    ]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()


def _in_tiles(recipe: MaskRecipe) -> Any:
    def tiled_mask(needed: bool, reach: int, device: torch.device, *inputs: Any) -> TiledMask | None:
        return TiledMask(partial(recipe.tile, device, inputs), reach) if needed else None

    return tiled_mask
