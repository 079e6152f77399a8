"""Small jobs to compile, and an entrypoint that changes how a rank compiles another's."""

import importlib
import multiprocessing
import os
import time

import torch
from torch import nn

from autostage.runtime.compile import compiler, speedups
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


def _broken_or_slow(graph, inputs):
    if torch.distributed.get_rank():
        raise OSError("the compiler is broken")
    time.sleep(float(os.environ.pop("COMPILING_SECONDS", "0")))
    return graph.forward


def unasked(inner, faulty=False, params=None):
    """The stand-in has no Triton, so there the graphs are made as for inductor, and then run op by op."""
    if multiprocessing.parent_process():  # and not in the test's own process
        if torch.version.cuda is None:
            compiler.BACKEND, speedups.missing_tool = "aot_eager", lambda on_cpu: None
        if faulty:
            compiler.BACKEND, os.environ["COMPILING_SECONDS"] = _broken_or_slow, "12"
    module, _, function = inner.partition(":")
    return getattr(importlib.import_module(f"tests.runtime.jobs.{module}"), function)(**params or {})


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
