"""Keeps grouped-query attention off CUDA's math kernel, which stores a score for every two tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

_OPERANDS = ("query", "key", "value", "attn_mask")


def lacks_grouped_kernel(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether no fused kernel takes grouped heads here. Only flash does, in 16 bits and without a mask."""
    given = dict(zip(_OPERANDS, args, strict=False)) | kwargs
    is_wide = given["query"].element_size() > 2 and not torch.is_autocast_enabled("cuda")
    return is_wide or given.get("attn_mask") is not None


def attend_ungrouped(*args: Any, enable_gqa: bool = False, **kwargs: Any) -> torch.Tensor:
    given = dict(zip(_OPERANDS[:3], args, strict=False)) | kwargs
    query, key, value = (given.pop(name) for name in _OPERANDS[:3])
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], dim=-3) for t in (key, value))
    return F.scaled_dot_product_attention(query, key, value, *args[3:], **given)


class FusedAttention(TorchFunctionMode):
    """Repeats the key and value heads wherever that lets attention use a fused kernel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and lacks_grouped_kernel(args, kwargs):
            return attend_ungrouped(*args, **kwargs)
        return func(*args, **kwargs)
