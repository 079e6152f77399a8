"""A job whose data set is as slow as its params say. It leaves a mark of whatever a trial must not do."""

import time
from pathlib import Path

import torch
from torch import nn

from autostage.runtime import Training


class Points(torch.utils.data.Dataset):
    def __init__(self, delay):
        self.delay = delay

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if self.delay:
            time.sleep(self.delay)
        return torch.ones(8)


class Net(nn.Module):
    """Much arithmetic for few ops, weights and inputs."""

    def __init__(self, width, rows):
        super().__init__()
        self.rows, self.first, self.second = rows, nn.Linear(8, width), nn.Linear(width, width)

    def forward(self, x):
        return self.second(self.first(x[:, None].repeat(1, self.rows, 1))).square().mean()


def job(width=256, rows=2048, delay=0, lr=1e-3):
    return Training(
        lambda: Net(width, rows),
        Points(delay),
        lambda named: torch.optim.SGD(named, lr),
        on_save=lambda folder: Path("published").touch(),
    )


class Rigid(Net):
    def forward(self, x):
        return sum(Net.forward(self, row[None]) for row in x) / len(x)


def rigid():
    return Training(lambda: Rigid(8, 1), Points(0), lambda named: torch.optim.SGD(named, 1e-3))
