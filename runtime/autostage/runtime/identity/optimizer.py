"""Finds an optimizer's settings before there is a model, by giving its factory two small weights."""

import multiprocessing
import os
import signal
import warnings
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from autostage.runtime.training import Training
from autostage.runtime.user_code.seeding import seed_host

_CHOICES_OF_KERNEL = ("foreach", "fused", "capturable")
_TIMEOUT_SECONDS = 60


@dataclass
class OptimizerSettings:
    """An optimizer's class and numeric settings. It is empty where the factories need the real model."""

    values: dict[str, str] = field(default_factory=dict)
    watches_plateaus: bool = False


def optimizer_settings(training: Training) -> OptimizerSettings:
    """Reads the settings in a fork, since a factory may keep its arguments or register global hooks."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with warnings.catch_warnings(action="ignore"):
        if not (child := os.fork()):
            try:
                for descriptor in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
                theirs.send(_read_settings(training))
            finally:
                os._exit(0)
    theirs.close()
    try:
        with ours, suppress(EOFError):
            if ours.poll(_TIMEOUT_SECONDS):
                return ours.recv()
        return OptimizerSettings()
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _read_settings(training: Training) -> OptimizerSettings:
    found = OptimizerSettings()
    seed_host(0)
    with suppress(Exception):
        weights = {"layer.weight": torch.arange(4.0).view(2, 2), "layer.bias": torch.arange(2.0)}
        optimizer = training.optimizer([(name, nn.Parameter(values)) for name, values in weights.items()])
        found.values["class"] = type(optimizer).__name__
        for name, value in optimizer.param_groups[0].items():
            numbers = value if isinstance(value, tuple) else (value,)
            if name not in _CHOICES_OF_KERNEL and all(isinstance(number, int | float) for number in numbers):
                found.values[name] = ", ".join(f"{number:.6g}" for number in numbers)
        if training.scheduler:
            found.watches_plateaus = isinstance(training.scheduler(optimizer), ReduceLROnPlateau)
    return found
