"""A small job that has every kind of metric, and trains slowly enough to leave the cores to others."""

import time

import torch
from torch import nn

from autostage.runtime import Training


class Slow(list):
    def __getitem__(self, index):
        time.sleep(0.02)
        return super().__getitem__(index)


def loss(model, batch):
    target = batch["input_ids"].float()
    error = model(target) - target
    return {"loss": error.square().mean(), "distance": error.abs().mean()}


def job(named=False):
    return Training(
        lambda: nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 8)),
        Slow({"input_ids": ids} for ids in torch.randint(2, (32, 8))),
        lambda named: torch.optim.SGD(named, 0.05, 0.9),
        loss=loss if named else lambda model, batch: loss(model, batch)["loss"],
        eval_dataset=[{"input_ids": ids} for ids in torch.randint(2, (8, 8))],
    )
