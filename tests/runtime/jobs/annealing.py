"""Jobs that count their steps outside the model."""

import io
from enum import Enum
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from tests.runtime.jobs import drawing_data, optimizers

PASSES = 0


class Ramp:
    calls = 0

    def __init__(self):
        self.history = []

    def __call__(self):
        Ramp.calls += 1
        self.history.append(1.0)
        return 1 / Ramp.calls + 1 / len(self.history)


class Ramped(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.ramp = Ramp()

    def forward(self, inputs):
        return super().forward(inputs) * self.ramp()


def in_the_pass():
    global PASSES
    PASSES = Ramp.calls = 0
    seen, settings = 0, SimpleNamespace(decay=torch.ones(3))

    def loss(model, batch):
        global PASSES
        nonlocal seen
        PASSES, seen = PASSES + 1, seen + 2
        settings.decay.mul_(0.9)
        return F.mse_loss(model(batch[0]) * settings.decay.clone(), batch[1]) * (1 / PASSES + 1 / seen)

    training = optimizers.training(lambda named: torch.optim.SGD(named, lr=0.05), model=Ramped)
    training.loss = loss
    return training


def in_the_update():
    shared = {"by hook": 1.0, "by scheduler": 1.0}

    log, is_open = None, False

    def write(*_):
        nonlocal log, is_open
        if not is_open:
            log, is_open = io.StringIO(), True
        log.write("step")

    def optimizer(named):
        built = torch.optim.SGD(named, lr=0.1)
        built.register_step_post_hook(write)
        built.register_step_post_hook(lambda *_: shared.update({"by hook": shared["by hook"] * 0.8}))
        return built

    def factor(step):
        shared["by scheduler"] = 1 / (1 + step)
        return 1.0

    training = optimizers.training(optimizer, lambda built: LambdaLR(built, factor))
    training.loss = lambda model, batch: F.mse_loss(model(batch[0]), batch[1]) * sum(shared.values())
    return training


def beside_a_cursor():
    """The hook reaches a data set whose own counter is restored by reading it again."""
    data, training = drawing_data.Cursor(0), drawing_data.curriculum()

    def optimizer(named):
        built = torch.optim.SGD(named, lr=1e-4)
        built.register_step_post_hook(lambda *_: len(data))
        return built

    training.dataset, training.optimizer = data, optimizer
    return training


class Phase(Enum):
    EARLY, LATE = 1.0, 0.5


def in_phases():
    """One flag guards what each process must do; the others, and the enum, are state."""
    steps, is_late, is_odd, phase = 0, False, False, Phase.EARLY
    log, is_open = None, False

    def advance(*_):
        nonlocal steps, is_late, is_odd, phase, log, is_open
        if not is_open:
            log, is_open = io.StringIO(), True
        log.write("step")
        steps, is_odd = steps + 1, not is_odd
        if steps == 4:
            is_late, phase = True, Phase.LATE

    def optimizer(named):
        built = torch.optim.SGD(named, lr=0.1)
        built.register_step_post_hook(advance)
        built.register_step_pre_hook(
            lambda *_: built.param_groups[0].update(lr=0.1 * phase.value / (1 + is_late + is_odd))
        )
        return built

    return optimizers.training(optimizer)
