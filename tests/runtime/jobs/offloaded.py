"""Entrypoints whose small weights are offloaded in several batches, as a large model's are."""

import importlib
import multiprocessing

from torch import optim

from autostage.runtime.optim import local_update
from tests.runtime.jobs import optimizers


def in_small_batches(inner, params=None, batch_bytes=4096):
    if multiprocessing.parent_process():  # and not in the test's own process
        local_update.BATCH_BYTES = batch_bytes
    module, _, function = inner.partition(":")
    return getattr(importlib.import_module(f"tests.runtime.jobs.{module}"), function)(**params or {})


def adam():
    return optimizers.training(lambda named: optim.AdamW(named, lr=0.01, eps=1e-3))


def adagrad():
    return optimizers.training(lambda named: optim.Adagrad(named, lr=0.05, initial_accumulator_value=0.1))
