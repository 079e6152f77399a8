"""Entrypoints with a bottleneck so large that a loaded machine cannot hide it."""

import time
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import nn

from tests.runtime.jobs import regressions


class _SlowPairs(list):
    def __getitem__(self, index):
        time.sleep(0.05 * bool(dist.get_pg_count()))
        return super().__getitem__(index)


def slow_data():
    training = regressions.regression(lambda: nn.Sequential(regressions.layer(), regressions.layer()))
    return replace(training, dataset=_SlowPairs(training.dataset))


class _Lopsided(nn.Module):
    """Nearly all of its work is one convolution, which no cut can divide."""

    def __init__(self):
        super().__init__()
        self.wide, self.head = nn.Conv1d(regressions.WIDTH, 64, 1024), nn.Linear(64, regressions.WIDTH)

    def forward(self, x):
        return self.head(self.wide(x[:, :, None] * torch.linspace(0, 0.1, 1536)).mean(2))


def lopsided():
    return regressions.regression(_Lopsided)
