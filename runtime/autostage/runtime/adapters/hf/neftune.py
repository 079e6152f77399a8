"""NEFTune's noise on the embeddings. transformers' own hook reads a tensor's value, so no graph holds it."""

from functools import partial
from typing import Any

import torch
from torch import nn


def add_embedding_noise(model: Any, alpha: float) -> None:
    model.get_input_embeddings().register_forward_hook(partial(_with_noise, alpha))


def _with_noise(alpha: float, embedding: nn.Module, _inputs: Any, vectors: torch.Tensor) -> torch.Tensor:
    if not embedding.training:
        return vectors
    size = vectors.new_full((), vectors.shape[1] * vectors.shape[2], dtype=torch.float32)
    return vectors + (2 * torch.rand_like(vectors) - 1) * (alpha * size.rsqrt())
