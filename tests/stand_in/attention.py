"""The flash and the memory-efficient attention kernels.

They save for backward what CUDA's do. The scores exist only on the host, so they take no device memory.
"""

import math

import torch


class _Attention:
    def __init__(self, query, key, value, bias, dropout, causal, scale, seed) -> None:
        self._inputs = query, key, value, bias
        self._scale = query.size(-1) ** -0.5 if scale is None else scale
        self._group = query.size(1) // key.size(1)
        self._query = _on_host(query)
        self._key, self._value = (_on_host(each).repeat_interleave(self._group, 1) for each in (key, value))
        scores = self._query @ self._key.mT * self._scale
        if bias is not None:
            scores += _on_host(bias)
        if causal:
            scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
        self._log_sum = scores.logsumexp(-1)
        self._weights = torch.ops.aten._safe_softmax(scores, -1)
        self._kept = 1.0
        if dropout:
            generator = torch.Generator().manual_seed(int(torch.ops.stand_in.host_alias(seed).view(-1)[0]))
            self._kept = torch.empty_like(scores).bernoulli_(1 - dropout, generator=generator) / (1 - dropout)

    def forward(self) -> tuple[torch.Tensor, torch.Tensor]:
        query = self._inputs[0]
        output = _on_device((self._weights * self._kept @ self._value).transpose(1, 2), query)
        return output.transpose(1, 2), _on_device(self._log_sum, query, torch.float32)

    def backward(self, grad: torch.Tensor, bias_learns: bool = False) -> tuple[torch.Tensor | None, ...]:
        grad = _on_host(grad)
        weights_grad = grad @ self._value.mT * self._kept
        scores_grad = self._weights * (weights_grad - (weights_grad * self._weights).sum(-1, keepdim=True))
        query, key, value, bias = self._inputs
        grads = (
            (scores_grad @ self._key * self._scale, query),
            (self._by_group(scores_grad.mT @ self._query * self._scale), key),
            (self._by_group((self._weights * self._kept).mT @ grad), value),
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
    output, log_sum = _Attention(query, key, value, None, dropout, causal, scale, seed).forward()
    return output, log_sum, None, None, query.size(2), key.size(2), seed, seed[0], query.new_empty(0)


def _flash_backward(grad, query, key, value, *rest, scale=None):
    dropout, causal, seed, _ = rest[-4:]
    return _Attention(query, key, value, None, dropout, causal, scale, seed).backward(grad)[:3]


def _efficient(query, key, value, bias, with_log_sum, dropout=0.0, causal=False, *, scale=None):
    if bias is not None and (bias.dtype, bias.device) != (query.dtype, query.device):
        raise RuntimeError("invalid dtype or device for bias - should match query's")
    seed = _seed(query, dropout, ())
    return *_Attention(query, key, value, bias, dropout, causal, scale, seed).forward(), seed, seed.clone()


def _efficient_backward(
    grad,
    query,
    key,
    value,
    bias,
    _output,
    _log_sum,
    seed,
    _offset,
    dropout,
    wanted,
    causal=False,
    *,
    scale=None,
):
    return _Attention(query, key, value, bias, dropout, causal, scale, seed).backward(grad, wanted[3])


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
