"""A model whose state divides badly between ranks."""

import torch
from torch import nn

from autostage.runtime import Training
from benchmarks.checkpoints import Block


class Uneven(nn.Module):
    """A tied weight that outweighs the rest, fewer rows than replicas, and a large random buffer."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(1001, 24), nn.Linear(24, 1001, bias=False)
        self.blocks = nn.Sequential(Block(24), Block(24))
        self.gain, self.head.weight = nn.Parameter(torch.ones(1, 24)), self.embedding.weight
        self.register_buffer("noise", torch.randn(1001, 24) / 10)
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, tokens):
        x = self.blocks(self.embedding(tokens) + self.noise[tokens])
        return nn.functional.cross_entropy(self.head(x * self.gain).transpose(1, 2), tokens.flip(1))


def uneven():
    return Training(
        Uneven,
        [(row,) for row in torch.randint(1001, (32, 4))],
        lambda named: torch.optim.SGD(named, 0.1, 0.9),
    )


def with_statistics():
    return Training(
        lambda: nn.Sequential(nn.Linear(4, 2000), nn.BatchNorm1d(2000)),
        torch.randn(16, 4),
        lambda named: torch.optim.SGD(named, 0.1),
        loss=lambda net, batch: net(batch).sin().mean(),
    )
