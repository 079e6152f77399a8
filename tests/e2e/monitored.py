"""A small job that evaluates, and trains slowly enough to leave the cores to others."""

import time

import torch
from torch import nn

from autostage.runtime import Training


class Slow(list):
    def __getitem__(self, index):
        time.sleep(0.02)
        return super().__getitem__(index)


def job():
    return Training(
        lambda: nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 8)),
        Slow(torch.randn(32, 8)),
        lambda named: torch.optim.SGD(named, 0.05, 0.9),
        loss=lambda model, batch: (model(batch) - batch).square().mean(),
        eval_dataset=list(torch.randn(8, 8)),
    )
