"""Models whose gradients are awkward to exchange, and faults of the aggregators."""

import os
import signal
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from torch import nn

from autostage.runtime import Training
from tests.runtime.jobs import faults
from tests.runtime.jobs.zoo import sgd


class Wide(nn.Module):
    """Several buckets of many chunks, of sizes that nothing divides, and a weight of one element."""

    def __init__(self, sparse):
        super().__init__()
        self.embed = nn.Embedding(10, 7, sparse=sparse)
        self.layers = nn.Sequential(nn.Linear(7, 701), nn.Tanh(), nn.Linear(701, 907), nn.Linear(907, 3))
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, ids, labels):
        return F.cross_entropy(self.scale * self.layers(self.embed(ids)), labels)


def wide(sparse=False):
    data = [(torch.tensor(index % 10), torch.tensor(index % 10 % 3)) for index in range(40)]
    return Training(lambda: Wide(sparse), data, sgd)


def losing_an_aggregator(how, mark):
    """Once, after step 3. The launcher forks the aggregators last."""

    def strike(_):
        if not Path(mark).exists():
            Path(mark).touch()
            last = max(
                psutil.Process().parent().children(), key=lambda child: (child.create_time(), child.pid)
            )
            os.kill(last.pid, getattr(signal, how))

    return faults._at_step(wide(), 3, 0, strike)
