"""The flash and the memory-efficient attention kernels.

They save for backward what CUDA's do, and their backward passes rely on the output and the log-sum-exp that
they are given, which may be those of more keys than they see. The scores exist only on the host, so they take
no device memory.
"""

import math

import torch
from torch.nn import functional

_LOG_SUM_ROWS = 32
"""The efficient kernel pads its log-sum-exp to a multiple of this many queries."""


class _Attention:
    def __init__(self, query, key, value, bias, dropout, diagonal, scale, seed) -> None:
        """Query i sees the keys up to i + `diagonal`, or all if that is None."""
        if any(each.stride(-1) != 1 for each in (query, key, value)):
            raise RuntimeError("Input tensor must have contiguous last dimension")
        if not query.dtype == key.dtype == value.dtype:
            raise RuntimeError("query, key and value must have the same dtype")
        self._inputs = query, key, value, bias
        self._scale = query.size(-1) ** -0.5 if scale is None else scale
        self._group = query.size(1) // key.size(1)
        self._query = _on_host(query)
        self._key, self._value = (_on_host(each).repeat_interleave(self._group, 1) for each in (key, value))
        scores = self._query @ self._key.mT * self._scale
        if bias is not None:
            scores += _on_host(bias)
        if diagonal is not None:
            scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(diagonal + 1), -math.inf)
        self._scores, self._kept = scores, 1.0
        if dropout:
            generator = torch.Generator().manual_seed(int(torch.ops.stand_in.host_alias(seed).view(-1)[0]))
            self._kept = torch.empty_like(scores).bernoulli_(1 - dropout, generator=generator) / (1 - dropout)

    def forward(self, without_keys: float, rows: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
        """`without_keys` is the log-sum-exp of a query that sees no key. It is padded to whole `rows`."""
        query, weights = self._inputs[0], torch.ops.aten._safe_softmax(self._scores, -1)
        output = _on_device((weights * self._kept @ self._value).transpose(1, 2), query)
        log_sum = self._scores.logsumexp(-1).nan_to_num(math.nan, math.inf, without_keys)
        log_sum = functional.pad(log_sum, (0, -query.size(2) % rows), value=math.inf)
        return output.transpose(1, 2), _on_device(log_sum, query, torch.float32)

    def backward(self, grad, output, log_sum, bias_learns: bool = False) -> tuple[torch.Tensor | None, ...]:
        if not grad.dtype == output.dtype == self._inputs[0].dtype or log_sum.dtype != torch.float32:
            raise RuntimeError("the output and its gradient must have the query's dtype, and logsumexp fp32")
        grad = _on_host(grad)
        weights = (self._scores - _on_host(log_sum)[..., : grad.size(2), None]).exp()
        weights_grad = grad @ self._value.mT * self._kept
        scores_grad = weights * (weights_grad - (grad * _on_host(output)).sum(-1, keepdim=True))
        query, key, value, bias = self._inputs
        grads = (
            (scores_grad @ self._key * self._scale, query),
            (self._by_group(scores_grad.mT @ self._query * self._scale), key),
            (self._by_group((weights * self._kept).mT @ grad), value),
        )
        return (
            *(_on_device(each.transpose(1, 2), like).transpose(1, 2) for each, like in grads),
            _on_device(scores_grad, bias) if bias_learns else None,
        )

    def _by_group(self, grad: torch.Tensor) -> torch.Tensor:
        return grad.unflatten(1, (-1, self._group)).sum(2)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return torch.ops.stand_in.host_alias(tensor).float()


def _on_device(values: torch.Tensor, like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    result = like.new_empty(values.shape, dtype=dtype)
    torch.ops.stand_in.host_alias(result).copy_(values)
    return result


def _seed(like: torch.Tensor, dropout: float, shape: tuple[int, ...]) -> torch.Tensor:
    seed = like.new_empty(shape, dtype=torch.int64)
    return seed.random_() if dropout else seed


def _flash(query, key, value, dropout=0.0, causal=False, debug=False, *, scale=None):
    if query.element_size() != 2:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    seed = _seed(query, dropout, (2,))
    output, log_sum = _as_flash(query, key, value, dropout, causal, scale, seed).forward(math.inf)
    return output, log_sum, None, None, query.size(2), key.size(2), seed, seed[0], query.new_empty(0)


def _flash_backward(grad, query, key, value, output, log_sum, *rest, scale=None):
    if log_sum.shape != query.shape[:3] or not log_sum.is_contiguous():
        raise RuntimeError("the kernel reads logsumexp as a contiguous (batch, heads, queries)")
    dropout, causal, seed, _ = rest[-4:]
    return _as_flash(query, key, value, dropout, causal, scale, seed).backward(grad, output, log_sum)[:3]


def _as_flash(query, key, value, dropout, causal, scale, seed) -> _Attention:
    """Its causal mask ends at the last key, whereas the efficient kernel's starts at the first."""
    diagonal = key.size(2) - query.size(2) if causal else None
    return _Attention(query, key, value, None, dropout, diagonal, scale, seed)


def _efficient(query, key, value, bias, with_log_sum, dropout=0.0, causal=False, *, scale=None):
    seed = _seed(query, dropout, ())
    attention = _as_efficient(query, key, value, bias, dropout, causal, scale, seed)
    output, log_sum = attention.forward(0.0, _LOG_SUM_ROWS)
    return output, log_sum if with_log_sum else log_sum.new_empty(*query.shape[:2], 0), seed, seed.clone()


def _efficient_backward(
    grad,
    query,
    key,
    value,
    bias,
    output,
    log_sum,
    seed,
    _offset,
    dropout,
    wanted,
    causal=False,
    *,
    scale=None,
):
    if log_sum.size(2) < query.size(2) or log_sum.stride(2) != 1 or not _is_aligned(log_sum, 8):
        raise RuntimeError("LSE is not correctly aligned")
    attention = _as_efficient(query, key, value, bias, dropout, causal, scale, seed)
    return attention.backward(grad, output, log_sum, wanted[3])


def _as_efficient(query, key, value, bias, dropout, causal, scale, seed) -> _Attention:
    if query.size(1) != key.size(1):
        raise RuntimeError("the efficient kernel needs as many key heads as query heads")
    if bias is not None:
        if (bias.dtype, bias.device) != (query.dtype, query.device):
            raise RuntimeError("invalid dtype or device for bias - should match query's")
        if bias.shape != (*query.shape[:3], key.size(2)):
            raise RuntimeError("attn_bias: wrong shape; expected (batch, heads, queries, keys)")
        if not _is_aligned(bias, 16 // bias.element_size()):
            raise RuntimeError("attn_bias is not correctly aligned")
    return _Attention(query, key, value, bias, dropout, 0 if causal else None, scale, seed)


def _is_aligned(tensor: torch.Tensor, elements: int) -> bool:
    outer = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return all(size == 1 or stride % elements == 0 for size, stride in outer)


def _without_autocast(kernel):
    def call(*arguments, **options):
        with torch._C._DisableAutocast(), torch.no_grad():
            return kernel(*arguments, **options)

    return call


KERNELS = {
    "_scaled_dot_product_flash_attention": _without_autocast(_flash),
    "_scaled_dot_product_flash_attention_backward": _without_autocast(_flash_backward),
    "_scaled_dot_product_efficient_attention": _without_autocast(_efficient),
    "_scaled_dot_product_efficient_attention_backward": _without_autocast(_efficient_backward),
}
