"""The job that wrote the folders under `stored/`. Its code is a part of their identity."""

import torch
from torch import nn

from autostage.runtime import Training


def stored_job():
    """It took two steps on two stages, and must not change."""

    def model():
        built = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))
        for parameter in built.parameters():
            parameter.data = torch.linspace(-1, 1, parameter.numel()).view_as(parameter)
        return built

    return Training(
        model,
        torch.linspace(-2, 2, 60).sin().view(20, 3),
        lambda named: torch.optim.SGD(named, lr=0.1, momentum=0.9),
        loss=lambda net, batch: (net(batch) - batch).square().mean(),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5),
    )
