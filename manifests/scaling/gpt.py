"""A GPT whose depth, width, context and data set all scale. Its text is generated, so it needs no files."""

import torch
import torch.nn.functional as F
from torch import nn

from autostage.runtime import Training

HEAD_WIDTH = 64


class Counting(torch.utils.data.Dataset):
    """Each sequence counts through the vocabulary in strides of its own."""

    def __init__(self, sequences: int, context: int, vocabulary: int) -> None:
        self.sequences, self.vocabulary, self.positions = sequences, vocabulary, torch.arange(context + 1)

    def __len__(self) -> int:
        return self.sequences

    def __getitem__(self, index: int) -> torch.Tensor:
        start, stride = divmod(index, 4)
        return (start + (stride + 1) * self.positions) % self.vocabulary


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, _ = x.shape
        normed = self.attention_norm(x)
        heads = (
            project(normed).view(batch, length, -1, HEAD_WIDTH).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, -1))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, context: int, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = self.tokens(text[:, :-1]) + self.positions.weight
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def job(layers: int, width: int, context: int, vocabulary: int, sequences: int, lr: float = 3e-4) -> Training:
    if width % HEAD_WIDTH:
        raise ValueError(f"width must be a multiple of {HEAD_WIDTH}, not {width}")
    return Training(
        model=lambda: GPT(layers, width, context, vocabulary),
        dataset=Counting(sequences, context, vocabulary),
        optimizer=lambda named: torch.optim.AdamW(named, lr=lr),
    )
