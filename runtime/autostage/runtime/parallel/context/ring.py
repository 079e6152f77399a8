"""Attention by ring: each rank keeps its queries, and the keys and values visit all ranks in turn.

A rank attends to the keys that it has while the next ones arrive. In the backward pass they go round again,
and their gradients follow them home. torch's own ring takes neither a mask nor parts of unequal length.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from autostage.runtime.capture.export.mask_recipes import tile_of
from autostage.runtime.parallel.context.block_kernels import (
    HEAD_ALIGNMENT,
    BlockOperands,
    attend,
    attend_backward,
)
from autostage.runtime.parallel.context.blocks import (
    AttentionBlock,
    TiledMask,
    blocks_of,
    with_causality,
    without_absorbed_scores,
)
from autostage.runtime.parallel.context.call import AttentionCall
from autostage.runtime.parallel.tokens.group import TokenGroup
from autostage.runtime.parallel.tokens.parts import TokenSplit

Tensor = torch.Tensor


def attend_by_ring(group: TokenGroup, call: AttentionCall) -> Tensor:
    query, mask, width = call.query, call.mask, call.value.shape[-1]
    if isinstance(mask, Tensor):
        mask = TiledMask(partial(tile_of, mask.detach()))
    if mask and call.is_causal:
        mask = with_causality(mask, query.device)
    if mask and mask.tile(range(1), range(1)).is_floating_point():
        mask, query = without_absorbed_scores(
            mask, query, call.queries.spans[group.index], sum(call.keys.counts)
        )
    scale = query.shape[-1] ** -0.5 if call.scale is None else call.scale
    widest = max(width, query.shape[-1])
    widest += -widest % HEAD_ALIGNMENT * query.is_cuda
    ring = _Ring(group, call.queries, call.keys, mask, call.is_causal, call.dropout, scale)
    operands = (_widened(each, widest) for each in (query, call.key, call.value))
    with torch.autocast(query.device.type, enabled=False):
        result: Tensor = _RingAttention.apply(ring, *operands)
    return result if width == widest else result[..., :width]


def _widened(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.shape[-1] == width else F.pad(tensor, (0, width - tensor.shape[-1]))


@dataclass
class _Ring:
    """The order in which one attention's keys come by, and what this rank does with each rank's."""

    group: TokenGroup
    queries: TokenSplit
    keys: TokenSplit
    mask: TiledMask | None
    is_causal: bool
    dropout: float
    scale: float

    def visits(self, key: Tensor, value: Tensor) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Yields each rank with its keys and values, this rank first."""
        held, group = [_by_token(key), _by_token(value)], self.group
        for step in range(group.size):
            owner = (group.index - step) % group.size
            arrival = self.pass_on(held, owner) if step + 1 < group.size else None
            yield owner, held
            held = arrival() if arrival else []

    def blocks(
        self, owner: int, query: Tensor, held: Sequence[Tensor]
    ) -> Iterator[tuple[AttentionBlock, BlockOperands]]:
        own, theirs = self.queries.spans[self.group.index], self.keys.spans[owner]
        for block in blocks_of(own, theirs, self.is_causal, self.mask, query.device):
            key, value = (each[:, :, block.keys] for each in held)
            settings = block.mask() if block.mask else None, block.is_causal, self.dropout, self.scale
            yield block, BlockOperands(query[:, :, block.queries], key, value, *settings)

    def pass_on(self, tensors: Sequence[Tensor], owner: int) -> Callable[[], list[Tensor]]:
        """Starts to send tensors for `owner`'s tokens to the next rank, and to receive the previous one's."""
        group, tokens = self.group, self.keys.counts[owner - 1]
        arriving = [_new_by_token(each, tokens) for each in tensors]
        transfers = [
            dist.P2POp(
                verb, each.transpose(1, 2), group=group.group, group_peer=(group.index + step) % group.size
            )
            for verb, step, side in ((dist.isend, 1, tensors), (dist.irecv, -1, arriving))
            for each in side
            if each.numel()
        ]
        works = dist.batch_isend_irecv(transfers) if transfers else []

        def finish() -> list[Tensor]:
            with group.communicating():
                while works:
                    works.pop().wait()
            transfers.clear()
            return arriving

        return finish


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: _Ring, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        wide, states = torch.promote_types(query.dtype, torch.float32), []
        query, key, value = map(_by_token, (query, key, value))  # A view would keep what lies between.
        merged = _new_by_token(query, query.shape[2], wide).zero_()
        log_sum = query.new_full(query.shape[:3], -math.inf, dtype=wide)
        for owner, held in ring.visits(key, value):
            for block, operands in ring.blocks(owner, query, held):
                part, own_log_sum, state = attend(operands)
                states.append(state)
                so_far, total = merged[:, :, block.queries], log_sum[:, :, block.queries]
                weight = torch.sigmoid(own_log_sum - total).nan_to_num_(0)[..., None]
                so_far.mul_(1 - weight).addcmul_(part, weight)
                torch.logaddexp(total, own_log_sum, out=total)
                del part, operands
        result = merged.to(query.dtype).detach()
        ctx.ring, ctx.states = ring, states
        ctx.save_for_backward(query, key, value, result, log_sum.masked_fill_(log_sum == -math.inf, 0))
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ring, states, (query, key, value, result, log_sum) = ctx.ring, iter(ctx.states), ctx.saved_tensors
        gradient, wide = _by_token(gradients[0]), log_sum.dtype
        of_query, arrival = _new_by_token(query, query.shape[2], wide).zero_(), None
        for owner, held in ring.visits(key, value):
            sums = [_new_by_token(each, each.shape[2], wide).zero_() for each in held]
            for block, operands in ring.blocks(owner, query, held):
                rows = (each[:, :, block.queries] for each in (gradient, result, log_sum))
                with torch.autocast(query.device.type, enabled=False):
                    terms = attend_backward(operands, next(rows), next(rows), next(rows), next(states))
                of_query[:, :, block.queries].add_(terms[0])
                sums[0][:, :, block.keys].add_(terms[1])
                sums[1][:, :, block.keys].add_(terms[2])
                del terms, operands
            if arrival:
                sums = [own.add_(earlier) for own, earlier in zip(sums, arrival(), strict=True)]
            arrival = ring.pass_on(sums, owner)
        assert arrival
        return None, of_query.to(query.dtype), *(each.to(key.dtype) for each in arrival())


def _by_token(tensor: Tensor) -> Tensor:
    """Lays the tensor out by token and then by head, as the kernels do. Then it can be sent."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _new_by_token(like: Tensor, tokens: int, dtype: torch.dtype | None = None) -> Tensor:
    samples, heads, _, width = like.shape
    return like.new_empty(samples, tokens, heads, width, dtype=dtype).transpose(1, 2)
