"""Attention by heads: the ranks trade some tokens of all heads for all tokens of some heads, and back.

In between, the model's own attention runs as it is, with any mask and on the same kernel.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from autostage.api.errors import UserError
from autostage.runtime.parallel.context.call import AttentionCall
from autostage.runtime.parallel.tokens.group import Pending, TokenGroup

_Start = Callable[[TokenGroup, torch.Tensor, list[int]], Pending]


def attend_by_heads(group: TokenGroup, call: AttentionCall) -> torch.Tensor:
    query, key, value, mask = call.query, call.key, call.value, call.mask
    if query.shape[1] % group.size:
        raise UserError(
            f"an attention has {query.shape[1]} heads on each device, which {group.size} cannot divide; "
            "set parallelism.contextExchange to ring, or lower parallelism.context",
            "CannotSplit",
        )
    key, value = (_repeated(each, math.lcm(each.shape[1], group.size)) for each in (key, value))
    counts = [call.queries.counts, call.keys.counts, call.keys.counts]
    query, key, value = _Trade.apply(group, (_to_heads, _to_tokens), counts, query, key, value)
    heads = query.shape[1]
    if mask is not None and mask.ndim > 2 and mask.shape[-3] > 1:
        mask = mask.narrow(-3, group.index * heads, heads)
    # CUDA's only fused kernel for grouped heads is flash.
    groups = call.enable_gqa and (not query.is_cuda or (mask is None and query.element_size() == 2))
    if not groups:
        key, value = _repeated(key, heads), _repeated(value, heads)
    result = F.scaled_dot_product_attention(
        query, key, value, mask, call.dropout, call.is_causal, scale=call.scale, enable_gqa=groups
    )
    own: torch.Tensor = _Trade.apply(group, (_to_tokens, _to_heads), counts[:1], result)[0]
    return own


def _repeated(tensor: torch.Tensor, heads: int) -> torch.Tensor:
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], 1)


class _Trade(torch.autograd.Function):
    """Trades several tensors at once, so that one is packed while another is sent."""

    @staticmethod
    def forward(
        ctx: Any,
        group: TokenGroup,
        ways: tuple[_Start, _Start],
        counts: list[list[int]],
        *tensors: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        ctx.trade = group, ways[1], counts
        return _traded(group, ways[0], counts, tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        group, start, counts = ctx.trade
        return None, None, None, *_traded(group, start, counts, gradients)


def _traded(
    group: TokenGroup, start: _Start, counts: list[list[int]], tensors: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    pending = [start(group, tensor, own) for tensor, own in zip(tensors, counts, strict=True)][::-1]
    return tuple(pending.pop()().detach() for _ in tensors)


def _to_heads(group: TokenGroup, tensor: torch.Tensor, counts: list[int]) -> Pending:
    """Tokens go first on the wire, so that the parts join up as they arrive."""
    samples, heads, tokens, width = tensor.shape
    sent = tensor.unflatten(1, (group.size, heads // group.size)).permute(1, 3, 0, 2, 4).contiguous()
    received = tensor.new_empty(sum(counts), samples, heads // group.size, width)
    work = dist.all_to_all_single(
        received, sent.flatten(0, 1), counts, [tokens] * group.size, group.group, async_op=True
    )

    def finish() -> torch.Tensor:
        with group.communicating():
            work.wait()
        return received.permute(1, 2, 0, 3)

    return finish


def _to_tokens(group: TokenGroup, tensor: torch.Tensor, counts: list[int]) -> Pending:
    """The result lies in memory by token and then by head, as the kernels' own does."""
    (samples, heads, _, width), tokens = tensor.shape, counts[group.index]
    sent = tensor.permute(2, 0, 1, 3).contiguous()
    received = tensor.new_empty(group.size, tokens, samples, heads, width)
    work = dist.all_to_all_single(
        received.flatten(0, 1), sent, [tokens] * group.size, counts, group.group, async_op=True
    )

    def finish() -> torch.Tensor:
        with group.communicating():
            work.wait()
        return received.permute(2, 1, 0, 3, 4).contiguous().flatten(2, 3).transpose(1, 2)

    return finish
