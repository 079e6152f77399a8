"""Models without a graph whose coupling shows only in samples that no trial reads, and large ones."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from autostage.runtime import Training
from tests.runtime.jobs.zoo import sgd

MARKED = 9
"""The one sample that is different. It is in the second step."""


class Late(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.linear, self.norm = habit, nn.Linear(4, 3), nn.BatchNorm1d(3)
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, x, y, marked):
        out = self.linear(x)
        if "norm" in self.habit:
            out = self.norm(out)
        loss = F.cross_entropy(out, y)
        if marked.any():
            if self.habit == "second norm":
                return F.cross_entropy(self.norm(out), y)
            if self.habit == "buffer":
                self.largest.copy_(out.detach().max())
            if self.habit == "extra mean":
                loss = loss + F.cross_entropy(2 * out[marked], y[marked])
        if self.habit == "mean of each kind":
            kinds = [rows for rows in (marked, ~marked) if rows.any()]
            return sum(F.cross_entropy(out[rows], y[rows]) for rows in kinds)
        return loss


def late(habit):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(1000, 4, generator=generator), torch.randint(3, (1000,), generator=generator)
    data = torch.utils.data.TensorDataset(*rows, torch.arange(1000) == MARKED)
    return Training(lambda: Late(habit), data, sgd)


class Large(nn.Module):
    """6 billion weights."""

    def __init__(self, centres):
        super().__init__()
        self.centres, self.embedding = centres, nn.Embedding(50_000, 8192)
        self.layers = nn.ModuleList(nn.Linear(8192, 8192 * 16, bias=False) for _ in range(5))

    def forward(self, tokens):
        h = self.embedding(tokens)
        for layer in self.layers:
            h = h + layer(h).unflatten(-1, (16, -1)).tanh().mean(-2)
        if h.isnan().any():
            raise ValueError("not a number")
        return (h - 0.01 * self.centres * h.mean(0)).square().mean()


def large(centres):
    return Training(lambda: Large(centres), list(torch.randint(50_000, (16, 8))), sgd)


def evaluated(how):
    def loss(model, batch):
        errors = (model(batch[0]) - batch[1]).square()
        if how == "sum":
            return errors.sum() / 50
        return errors.mean() if model.training else errors.mean().sqrt()

    pairs = list(zip(*torch.randn(2, 20, 4), strict=True))
    return Training(
        lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)),
        pairs,
        sgd,
        loss,
        eval_dataset=pairs,
    )


def doubled_alone():
    def loss(model, batch):
        return (1 + (batch[0].shape[0] == 1 or 0)) * F.mse_loss(model(batch[0]), batch[1])

    return Training(lambda: nn.Linear(4, 4), list(zip(*torch.randn(2, 20, 4), strict=True)), sgd, loss)


def sometimes_mixed():
    def loss(model, batch):
        h = model(batch[0])
        if random.random() < 0.05:
            h = h + h.flip(0)
        return F.mse_loss(h, batch[1])

    return Training(lambda: nn.Linear(4, 4), list(zip(*torch.randn(2, 20, 4), strict=True)), sgd, loss)
