"""Small jobs to compile, and an entrypoint that changes how a rank compiles another's."""

import importlib
import os
import time

import torch
from torch import nn

from autostage.runtime.compile import compiler
from tests.runtime.jobs.regressions import WIDTH, regression


def _slow(graph, inputs):
    """Leaves the times of its first call in the test's folder."""
    folder, rank = os.environ.pop("COMPILING_LOG", None), torch.distributed.get_rank()
    if folder:
        began = time.time()
        time.sleep(float(os.environ["COMPILING_SECONDS"].split()[rank]))
        with open(f"{folder}/compiling-{rank}", "w") as file:  # noqa: PTH123
            file.write(f"{began} {time.time()}")
    return graph.forward


def job(inner, backend, environment):
    compiler.BACKEND = _slow if backend == "slow" else backend
    os.environ.update(environment)
    module, _, function = inner.partition(":")
    return getattr(importlib.import_module(module), function)()


def noisy():
    return regression(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(0.3)))


def normalised():
    def block():
        return nn.Sequential(
            nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True)
        )

    return regression(lambda: nn.Sequential(block(), block()))


class Branches(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, width), nn.Linear(3 * width, WIDTH)
        self.branches = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cat([branch(x) for branch in self.branches], 1))


def branches(width):
    return regression(lambda: Branches(width))
