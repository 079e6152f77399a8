"""Data sets and collate functions that keep state of their own."""

import os
import random
from itertools import count

import numpy as np
import torch
from torch import nn
from torch.distributed import get_rank, get_world_size, is_initialized
from torch.utils.data import IterableDataset, get_worker_info

from autostage.runtime import Training

GLOBAL = np.random.default_rng(0)


class Calls:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 12

    def __getitem__(self, _):
        return torch.tensor(float(self.draw()))


class Lazy(Calls):
    def __getitem__(self, index):
        self.draw = self.draw or np.random.RandomState(3).rand
        return super().__getitem__(index)


class Cursor(Calls):
    def __getitem__(self, _):
        self.draw += 1
        return torch.tensor(float(self.draw))


class Reshuffled(IterableDataset):
    def __init__(self):
        self.order, self.generator = np.arange(12.0).astype(int), random.Random(5)

    def __iter__(self):
        self.generator.shuffle(self.order)
        return (torch.tensor(float(index)) for index in self.order)


def from_torch():
    generator = torch.Generator().manual_seed(4)
    return Calls(lambda: torch.rand((), generator=generator))


def from_global():
    GLOBAL.bit_generator.state = np.random.default_rng(0).bit_generator.state
    return Calls(lambda: GLOBAL.random())


def from_iterator():
    numbers = count()
    return Calls(lambda: next(numbers))


DATA_SETS = {
    "numpy": lambda: Calls(np.random.default_rng(1).random),
    "python, nested": lambda: torch.utils.data.Subset(Calls(random.Random(2).random), range(12)),
    "torch, in a closure": from_torch,
    "global": from_global,
    "made on first use": lambda: Lazy(None),
    "a cursor": lambda: Cursor(0),
    "an iterator": from_iterator,
    "shuffled in place": Reshuffled,
}


class Jitter:
    def __init__(self):
        self.generator = np.random.default_rng(6)

    def __call__(self, samples):
        return torch.stack(samples) + torch.tensor(self.generator.random(len(samples)), dtype=torch.float32)


class ShardsItself(IterableDataset):
    def __iter__(self):
        rank, ranks = (get_rank(), get_world_size()) if is_initialized() else (0, 1)
        ranks *= int(os.environ.get("WORLD_SIZE", 1))
        shift = 100 * bool(get_worker_info())
        return (torch.tensor(float(index + shift)) for index in range(rank, 12, ranks))


def _job(dataset, **fields):
    return Training(
        lambda: nn.Linear(1, 1),
        dataset,
        lambda named: torch.optim.SGD(named, lr=0.01),
        lambda model, batch: (model(batch[:, None]) - 1).square().mean(),
        **fields,
    )


def shards_itself():
    return _job(ShardsItself(), collate_fn=Jitter())


def unseeded():
    """The order of a set follows the hash seed, and this generator the system's entropy."""
    offset = [*{str(number) for number in range(100)}].index("7") / 100
    generator = np.random.default_rng()
    return _job(Calls(lambda: generator.random() + offset))


def curriculum():
    data = Calls(None)
    data.level, data.draw = 0, lambda: data.level
    training = _job(data)
    plain_optimizer = training.optimizer

    def harder(*_):
        data.level += 1

    def optimizer(named):
        built = plain_optimizer(named)
        built.register_step_post_hook(harder)
        return built

    training.optimizer = optimizer
    return training
