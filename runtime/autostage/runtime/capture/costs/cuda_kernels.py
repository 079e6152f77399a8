"""The kernels that CUDA picks where the CPU picks others, in a form that runs on meta tensors.

They differ in what they keep for the backward pass. The conditions follow ATen's `sdp_utils.cpp`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autostage.runtime.capture.kernels.rms_norm import normalised_by, scaled_rms_norm
from autostage.runtime.capture.program import MAX_FLASH_HEAD_SIZE

aten = torch.ops.aten

_ALIGNMENT = 8


def kernel_for(op: Any, on_cpu: bool) -> Callable[..., Any]:
    """Returns a function that takes the op's arguments and allocates as the device's kernel does."""
    return (_ON_CPU if on_cpu else _ON_CUDA).get(op, op)


def _cuda_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    operands, bias = (query, key, value), _bias(attn_mask, query)
    dense = all(t.ndim == 4 and t.stride(-1) == 1 for t in operands) and query.element_size() <= 4
    size, is_half = query.shape[-1], query.element_size() == 2
    if dense and is_half and bias is None and key.shape == value.shape and size <= MAX_FLASH_HEAD_SIZE:
        padded = (F.pad(t, (0, -size % _ALIGNMENT)) if size % _ALIGNMENT else t for t in operands)
        output = aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal)[0]
        return output[..., :size] if size % _ALIGNMENT else output
    aligned = all(t.shape[-1] * t.element_size() % 16 == 0 for t in operands)
    if not (
        dense and aligned and query.shape[:2] == key.shape[:2] and (bias is None or bias.stride(-1) == 1)
    ):
        return _math_attention(*operands, bias, dropout_p, _cuda_dropout)
    if bias is not None:
        if any(stride % _ALIGNMENT for stride in bias.stride()[:-1]):
            bias = F.pad(bias, (0, _ALIGNMENT - bias.shape[-1] % _ALIGNMENT))[..., : bias.shape[-1]]
        bias = bias.expand(*query.shape[:-1], key.shape[-2])
    return aten._scaled_dot_product_efficient_attention(*operands, bias, True, dropout_p, is_causal)[0]


def _cpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    bias = _bias(attn_mask, query)
    if dropout_p or query.ndim != 4 or (bias is not None and bias.requires_grad):
        return _math_attention(query, key, value, bias, dropout_p, aten.dropout)
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, 0.0, is_causal, attn_mask=bias)[0]


def _bias(mask: Tensor | None, query: Tensor) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.empty_like(mask, dtype=query.dtype)


def _math_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, p: float, dropout: Callable[..., Tensor]
) -> Tensor:
    """Models the math kernel, which computes in fp32 and keeps a score for every pair of tokens."""
    dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
    query, key, value = (t.to(wide) for t in (query, key, value))
    if query.ndim > 2 and (copies := query.shape[-3] // key.shape[-3]) > 1:
        key, value = (t.repeat_interleave(copies, dim=-3) for t in (key, value))
    scores = (query * 0.5) @ (key.mT * 0.5)
    scores = (scores if bias is None else scores + bias).softmax(-1)
    return (dropout(scores, p, True) @ value).to(dtype)


def _cuda_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """Models CUDA's dropout, whose mask has a byte for each element where the CPU's has a float."""
    return aten.native_dropout(input, p, train)[0] if train and 0 < p < 1 else aten.dropout(input, p, train)


class _FusedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor | None, dimensions: int) -> Tensor:
        deviations = input.new_empty(input.shape[:-dimensions], dtype=torch.float32)
        ctx.save_for_backward(input, weight, deviations)
        return input.new_empty(input.shape)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return *(t if t is None else t.new_empty(t.shape) for t in ctx.saved_tensors[:2]), None


def _cuda_rms_norm(input: Tensor, shape: list[int], weight: Tensor | None = None, eps: Any = None) -> Tensor:
    if weight is not None and weight.dtype != input.dtype:
        return aten.rms_norm(input, shape, weight, eps)
    return _FusedRmsNorm.apply(input, weight, len(shape))


def _cuda_cross_entropy(logits: Tensor, target: Tensor, weight: Tensor | None = None, *rest: Any) -> Tensor:
    """Models cross entropy under CUDA's autocast.

    Autocast leaves the log-softmax in 16 bits, and widens its result for the loss.
    """
    if logits.element_size() > 2 or target.is_floating_point() or any(rest[2:]):
        return aten.cross_entropy_loss(logits.float(), target, weight, *rest)
    return aten.nll_loss_nd(logits.log_softmax(min(logits.ndim - 1, 1)).float(), target, weight, *rest[:2])


_ON_CPU: dict[Any, Callable[..., Any]] = {aten.scaled_dot_product_attention.default: _cpu_attention}
_ON_CUDA: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _cuda_attention,
    aten.dropout.default: _cuda_dropout,
    aten.rms_norm.default: _cuda_rms_norm,
    scaled_rms_norm: partial(normalised_by, _cuda_rms_norm),
    aten.cross_entropy_loss.default: _cuda_cross_entropy,
}
