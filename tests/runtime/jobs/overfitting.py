"""A job whose evaluation loss falls and then rises, since its labels are half of the training labels."""

import json
import os
import signal
from pathlib import Path

import torch
from torch import nn

from autostage.runtime import Training


def job(calls=None, stop_at=None, kill_at=None, samples=20):
    """`on_metrics` appends to the file `calls`. It kills its rank at `kill_at`, the first time only."""
    points = torch.randn(samples, 16, generator=torch.Generator().manual_seed(1))

    def on_metrics(step, values):
        if step == kill_at and not (marker := Path(f"{calls}.killed")).exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        with Path(calls).open("a") as file:
            written = file.write(json.dumps({"step": step, **values}) + "\n")
        return torch.tensor(True) if step == stop_at else written

    return Training(
        model=lambda: nn.Sequential(
            *(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)), *(nn.Tanh(), nn.Linear(16, 16))
        ),
        dataset=[(point, point.flip(0) + 1) for point in points],
        eval_dataset=[(point, (point.flip(0) + 1) / 2) for point in points[:7]],
        optimizer=lambda named: torch.optim.SGD(named, lr=0.2, momentum=0.5),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97),
        loss=lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
        on_metrics=on_metrics if calls else None,
    )
