"""Data that differs from one process to the next. A batch is an epoch, so its order changes no result."""

import os
import random
import time

import torch

from tests.runtime.jobs import optimizers

SAMPLES = list(torch.utils.data.Subset(optimizers.training(None).dataset, range(8)))


class Reshuffled:
    """Its first epochs are alike in every process."""

    def __init__(self, fixed_epochs):
        self.fixed_epochs, self.epoch = fixed_epochs, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        seed = 0 if self.epoch < self.fixed_epochs else time.time_ns()
        return iter(random.Random(seed).sample(SAMPLES, len(SAMPLES)))


class Noisy:
    """Its noise is too small to change the result."""

    def __init__(self, samples=SAMPLES):
        self.samples = samples

    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        return *self.samples[index], int.from_bytes(os.urandom(4))


def job(kind):
    data = {
        "listed": lambda: random.SystemRandom().sample(SAMPLES, len(SAMPLES)),
        "streamed": lambda: Reshuffled(fixed_epochs=1),
        "noisy": Noisy,
        "listed and noisy": lambda: Noisy(random.SystemRandom().sample(SAMPLES, len(SAMPLES))),
        "fixed": lambda: SAMPLES,
    }[kind]
    training = optimizers.training(lambda named: torch.optim.SGD(named, lr=0.1), eval_dataset=data())
    training.dataset = data()
    return training
