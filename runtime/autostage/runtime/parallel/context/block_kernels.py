"""Attention over one block of keys, on the fused kernel that takes it.

The forward pass also gives each query's log-sum-exp, by which blocks are merged. The backward pass takes the
merged result and log-sum-exp, and so gives the block's terms of the true gradients.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from autostage.runtime.capture.program import MAX_FLASH_HEAD_SIZE
from autostage.runtime.cuda import gpus
from autostage.runtime.torch_private import cpu_flash_kernels, efficient_kernels, flash_kernels

HEAD_ALIGNMENT = 8
"""CUDA's kernels take heads whose width is a multiple of this."""
_BIAS_ALIGNMENT, _LOG_SUM_ALIGNMENT = 16, 32  # of the efficient kernel's rows

Tensor = torch.Tensor


class BlockOperands(NamedTuple):
    """What a kernel reads, in both passes. Heads are equally wide."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    is_causal: bool
    dropout: float
    scale: float


def attend(given: BlockOperands) -> tuple[Tensor, Tensor, Any]:
    """Returns the result, its log-sum-exp, and what `attend_backward` needs to repeat the dropout."""
    query, _, _, _, is_causal, dropout, scale = given
    if _takes_flash(given):
        result, log_sum, *state, _ = flash_kernels[0](*given[:3], dropout, is_causal, scale=scale)
        return result, log_sum, state
    (key, value), bias, state = _ungrouped(given), _bias(given), []
    if _takes_efficient(query):
        result, log_sum, *state = efficient_kernels[0](
            query, key, value, _expanded(bias, query), True, dropout, is_causal, scale=scale
        )
        log_sum = log_sum[..., : query.shape[2]]
    elif query.is_cpu and not dropout:
        result, log_sum = cpu_flash_kernels[0](query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale)
    else:
        state = [int(torch.randint(2**62, (), device="cpu")) if dropout else 0]
        scores = _scores(given, key, bias)
        log_sum = scores.logsumexp(-1)
        weights = (scores - log_sum.nan_to_num(neginf=0)[..., None]).exp() * _kept(scores, dropout, state[0])
        result = weights @ value.to(weights.dtype)
    if bias is not None:  # The kernels differ in what they give a query that sees no key.
        log_sum = log_sum.masked_fill(bias.amax(-1) == -math.inf, -math.inf)
    return result, log_sum, state


def attend_backward(
    given: BlockOperands, gradient: Tensor, result: Tensor, log_sum: Tensor, state: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the query, the key and the value."""
    query, _, _, _, is_causal, dropout, scale = given
    if _takes_flash(given):
        layout, seeds = state[:4], state[4:]
        found = flash_kernels[1](
            gradient,
            *given[:3],
            result,
            log_sum.contiguous(),
            *layout,
            dropout,
            is_causal,
            *seeds,
            scale=scale,
        )
        return found[0], found[1], found[2]
    (key, value), bias = _ungrouped(given), _bias(given)
    if _takes_efficient(query):
        padded = F.pad(log_sum, (0, -query.shape[2] % _LOG_SUM_ALIGNMENT), value=math.inf).contiguous()
        operands = query, key, value, _expanded(bias, query), result, padded
        wanted = [True, True, True, False]
        found = efficient_kernels[1](gradient, *operands, *state, dropout, wanted, is_causal, scale=scale)
    elif query.is_cpu and not dropout:
        found = cpu_flash_kernels[1](
            gradient, query, key, value, result, log_sum, 0.0, is_causal, attn_mask=bias, scale=scale
        )
    else:
        weights = (_scores(given, key, bias) - log_sum[..., None]).exp()
        kept = _kept(weights, dropout, state[0])
        gradient, query, key, value, result = (
            t.to(weights.dtype) for t in (gradient, query, key, value, result)
        )
        of_scores = weights * (gradient @ value.mT * kept - (gradient * result).sum(-1, True)) * scale
        found = of_scores @ key, of_scores.mT @ query, (weights * kept).mT @ gradient
    heads = given.key.shape[1]
    if heads == query.shape[1]:
        return found[0], found[1], found[2]
    of_key, of_value = (each.unflatten(1, (heads, -1)).sum(2, dtype=log_sum.dtype) for each in found[1:3])
    return found[0], of_key, of_value


def _takes_flash(given: BlockOperands) -> bool:
    query = given.query
    return (
        query.is_cuda
        and given.mask is None
        and query.element_size() == 2
        and query.shape[-1] <= _widest_flash_head(query.device.index)
    )


@cache
def _widest_flash_head(device: int) -> int:
    """Only the data centre's cards have the shared memory for the backward pass of the widest heads."""
    capability = gpus.compute_capability(device)
    return (
        0 if capability < (8, 0) else MAX_FLASH_HEAD_SIZE if capability in ((8, 0), (9, 0), (10, 0)) else 192
    )


def _takes_efficient(query: Tensor) -> bool:
    return query.is_cuda and query.element_size() <= 4


def _ungrouped(given: BlockOperands) -> tuple[Tensor, Tensor]:
    if (copies := given.query.shape[1] // given.key.shape[1]) == 1:
        return given.key, given.value
    return given.key.repeat_interleave(copies, 1), given.value.repeat_interleave(copies, 1)


def _bias(given: BlockOperands) -> Tensor | None:
    """Returns the mask as numbers to add, in four dimensions and with aligned rows."""
    if (mask := given.mask) is None:
        return None
    rows, columns = given.query.shape[2], given.key.shape[2]
    leading = (1, 1, *mask.shape[:-2])[-2:]
    bias = given.query.new_zeros(*leading, rows, columns + -columns % _BIAS_ALIGNMENT)[..., :columns]
    return bias.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else bias.copy_(mask)


def _expanded(bias: Tensor | None, query: Tensor) -> Tensor | None:
    return None if bias is None else bias.expand(*query.shape[:3], -1)


def _scores(given: BlockOperands, key: Tensor, bias: Tensor | None) -> Tensor:
    wide = torch.promote_types(key.dtype, torch.float32)
    scores = given.query.to(wide) @ key.to(wide).mT * given.scale
    if given.is_causal:
        scores.masked_fill_(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return scores if bias is None else scores + bias


def _kept(like: Tensor, dropout: float, seed: int) -> Tensor | float:
    """Returns what dropout multiplies the weights by."""
    if dropout in (0, 1):
        return 1 - dropout
    generator = torch.Generator(like.device).manual_seed(seed)
    return like.new_empty(like.shape).bernoulli_(1 - dropout, generator=generator) / (1 - dropout)
