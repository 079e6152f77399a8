"""Real modules for the policy to practise on, once they are traced. Each returns its own loss."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

Example = tuple[Callable[[], nn.Module], tuple[torch.Tensor, ...]]
"""A model's factory, and one sample."""


def _encoder(width: int, layers: int) -> nn.Module:
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, batch_first=True) for _ in range(layers))
    )


def _convolution(before: int, after: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2), nn.GroupNorm(8, after), nn.SiLU())


class _LanguageModel(nn.Module):
    def __init__(self, width: int, layers: int, words: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Embedding(words, width), _encoder(width, layers), nn.Linear(width, words)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self.body(tokens).flatten(0, 1), tokens.flatten())


class _Translator(nn.Module):
    def __init__(self, width: int, layers: int, words: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Embedding(words, width), _encoder(width, layers))
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.decoder = nn.ModuleList(
            nn.TransformerDecoderLayer(width, 8, 4 * width, 0.0, batch_first=True) for _ in range(layers)
        )

    def forward(self, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        memory, hidden = self.encoder(source), self.embed(target)
        for layer in self.decoder:
            hidden = layer(hidden, memory)
        return functional.cross_entropy(self.head(hidden).flatten(0, 1), target.flatten())


class _Captioned(nn.Module):
    """A tower for the picture and one for the words."""

    def __init__(self) -> None:
        super().__init__()
        widths = (64, 128, 128, 256, 256, 512, 512)
        stages = (_convolution(a, b, stride=1 + (b > a)) for a, b in pairwise(widths))
        self.picture = nn.Sequential(_convolution(3, 64, 7, 2), *stages)
        self.words = nn.Sequential(nn.Embedding(20_000, 512), _encoder(512, 4))

    def forward(self, picture: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return functional.mse_loss(self.picture(picture).mean((2, 3)), self.words(tokens).mean(1))


class _Hourglass(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = list(pairwise((32, 64, 128, 256, 512)))
        self.stem = _convolution(3, 32)
        self.down = nn.ModuleList(
            nn.Sequential(_convolution(a, b, stride=2), _convolution(b, b)) for a, b in widths
        )
        self.up = nn.ModuleList(
            nn.Sequential(_convolution(a + b, a), _convolution(a, a)) for a, b in widths[::-1]
        )

    def forward(self, picture: torch.Tensor) -> torch.Tensor:
        skips = [self.stem(picture)]
        for down in self.down:
            skips.append(down(skips[-1]))
        hidden = skips.pop()
        for up in self.up:
            hidden = up(torch.cat([functional.interpolate(hidden, scale_factor=2.0), skips.pop()], 1))
        return functional.mse_loss(hidden[:, :3], picture)


class _Branches(nn.Module):
    """Convolutions of several sizes side by side."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _convolution(3, 192, 7, 4)
        self.blocks = nn.ModuleList(
            nn.ModuleList(
                nn.Sequential(_convolution(192, 64, 1), _convolution(64, 64, size)) for size in (3, 5, 7)
            )
            for _ in range(6)
        )

    def forward(self, picture: torch.Tensor) -> torch.Tensor:
        hidden = self.stem(picture)
        for block in self.blocks:
            hidden = torch.cat([branch(hidden) for branch in block.children()], 1)
        return hidden.square().mean()


def examples() -> dict[str, Example]:
    tokens, picture = torch.arange(1024), torch.ones(3, 448, 448)
    return {
        "language model": (lambda: _LanguageModel(1024, 8, 30_000), (tokens,)),
        "translator": (lambda: _Translator(1024, 3, 16_000), (tokens, tokens + 1)),
        "two towers": (_Captioned, (picture, tokens)),
        "hourglass": (_Hourglass, (picture,)),
        "branches": (_Branches, (picture,)),
    }
