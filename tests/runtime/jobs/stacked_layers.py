"""A model of any size for the profiler's tests. It imports little, as every child loads it."""

import os
import signal

import torch
from torch import nn

from autostage.runtime import Training


def stack(widths=(8, 8, 8, 8, 4), crash=False):
    class Crashing(torch.optim.SGD):
        def step(self):
            if any(p.numel() > 16 * 16 for p in self.param_groups[0]["params"]):  # not the tracer's stand-ins
                os.kill(os.getpid(), signal.SIGKILL)

    return Training(
        lambda: nn.Sequential(*map(nn.Linear, widths, widths[1:])),
        torch.randn(8, widths[0]),
        lambda named: (Crashing if crash else torch.optim.SGD)(named, 0.01),
        loss=lambda model, x: model(x).square().mean(),
    )
