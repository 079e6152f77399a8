"""Seeded models of no usual shape."""

import random

import torch
from torch import nn

from tests.runtime.jobs.regressions import WIDTH, regression


class RandomNet(nn.Module):
    """A seeded tangle of branches, shared layers, views and writes in place."""

    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))
        moves = ["linear"] * 4 + ["add", "gate", "write", "transpose", "detach", "mask", "halves", "fill"]
        self.moves = [(draw.choice(moves), draw.randrange(5), draw.randrange(i + 1)) for i in range(14)]

    def forward(self, x):
        values = [self.layers[0](x)]
        for move, index, earlier in self.moves:
            x, other = values[-1], values[earlier]
            match move:
                case "linear":
                    x = torch.tanh(self.layers[index](x))
                case "add":
                    x = x + other
                case "gate":
                    x = x * other.sigmoid()
                case "write":
                    x = x * 1.0
                    left = x[:, : WIDTH // 2]
                    bump = self.layers[index](other)[:, : WIDTH // 2]
                    left.add_(bump)
                case "transpose":
                    x = (x.reshape(-1, 4, 4).transpose(1, 2) * 2).transpose(1, 2).view(-1, WIDTH)
                case "detach":
                    x = x + other.detach()
                case "mask":
                    x = torch.where(other > 0, x, 0.5 * x)
                case "halves":
                    x = torch.cat(x.chunk(2, 1)[::-1], 1)
                case "fill":
                    filled = torch.zeros_like(x)
                    filled[:, 1:] = x[:, :-1]
                    x = filled + other
            values.append(x)
        return self.layers[4](values[-1])


def random_net(seed):
    return regression(lambda: RandomNet(seed))
