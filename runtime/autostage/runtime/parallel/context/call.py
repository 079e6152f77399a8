"""`AttentionCall`: one attention's operands on one rank of a context group."""

from typing import Any, NamedTuple

import torch

from autostage.runtime.parallel.tokens.parts import TokenSplit


class AttentionCall(NamedTuple):
    """The tensors are samples x heads x own tokens x width. There may be fewer key heads than query heads."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: Any
    """For all tokens: None, a tensor, or under a ring a `TiledMask`."""
    dropout: float
    is_causal: bool
    scale: float | None
    enable_gqa: bool
    queries: TokenSplit
    keys: TokenSplit
