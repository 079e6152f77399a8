"""Tiny models that map one vector to another, and the data that they share."""

import torch
import torch.nn.functional as F
from torch import nn

from autostage.runtime import Training
from tests.runtime.jobs.zoo import sgd

WIDTH = 16


def pairs():
    generator = torch.Generator().manual_seed(3)
    return list(zip(*(torch.randn(40, WIDTH, generator=generator) for _ in range(2)), strict=True))


def regression(model, **more):
    return Training(model, pairs(), sgd, loss=lambda net, batch: F.mse_loss(net(batch[0]), batch[1]), **more)


def layer():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


def causal_encoder():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 2)

        def forward(self, x):
            return self.body(x.view(-1, 4, 4), nn.Transformer.generate_square_subsequent_mask(4)).flatten(1)

    return regression(Encoder)


class Wide(nn.Module):
    """Large enough for its weights to be deferred on the ranks that do not hold them."""

    def __init__(self, init="default"):
        super().__init__()
        sizes = [WIDTH, 160, 160, 160, 160, WIDTH]
        self.layers = nn.ModuleList(map(nn.Linear, sizes, sizes[1:]))
        self.register_buffer("table", torch.linspace(0.5, 1.5, 160), persistent=False)
        for linear in self.layers:
            if init == "truncated":
                nn.init.trunc_normal_(linear.weight, std=0.1, a=-0.15, b=0.15)
                linear.weight.data.mul_(0.9)
        if init == "copied":
            self.layers[3].weight.data.copy_(self.layers[1].weight.data.T)

    def forward(self, x):
        for linear in self.layers[:-1]:
            x = torch.tanh(linear(x)) * self.table
        return self.layers[-1](x)


def wide(init="default", weights=None):
    return regression(lambda: Wide(init), weights=weights)


class Positions(nn.Module):
    """For one sample, the gradients of `positions` and of the layer before it are views of one tensor."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.positions = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        x = self.layers[1](self.layers[0](x).tanh())
        return self.layers[2]((x.view(-1, 4, 4) + self.positions.unsqueeze(0)).flatten(1))


def positions():
    return regression(Positions)


def written_views():
    """On three dimensions a linear layer returns a view, which the ReLU then writes to."""

    def model():
        layers = (module for _ in range(3) for module in (nn.Linear(4, 4), nn.ReLU(inplace=True)))
        return nn.Sequential(nn.Unflatten(1, (4, 4)), *layers, nn.Flatten())

    return regression(model)
