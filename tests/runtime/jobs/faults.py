"""Entrypoints that break something on purpose, inside the ranks."""

import os
import resource
import signal
import time
from dataclasses import replace
from pathlib import Path

import psutil
import torch.distributed as dist

from autostage.runtime.checkpoint.formats import version_2
from autostage.runtime.optim.update import WeightUpdate
from tests.runtime.jobs import language_models, zoo


def gpt2_without_tied_sums():
    from autostage.runtime.parallel.grad_sync.post_backward import PostBackwardAllReduce

    PostBackwardAllReduce.run = lambda self: None
    return zoo.gpt2()


def _at_step(training, step, rank, act):
    """Calls `act(optimizer)` on one rank just after its optimizer's given step in this process.

    It is no hook of the optimizer's, since that would keep the model on one stage.
    """
    apply, steps = WeightUpdate.apply, []

    def applying(update, *arguments):
        apply(update, *arguments)
        steps.append(None)
        if len(steps) == step:
            act(update.optimizer)

    def optimizer(named):
        if dist.is_initialized() and dist.get_rank() == rank:
            WeightUpdate.apply = applying
        return training.optimizer(named)

    return replace(training, optimizer=optimizer)


def misbehaving(how, step=2, rank=1, **params):
    def raise_error(_):
        raise KeyError("no such shard")

    def poison(optimizer):
        optimizer.param_groups[0]["params"][0].data.fill_(float("nan"))

    acts = {
        "raise": raise_error,
        "die": lambda _: os.kill(os.getpid(), signal.SIGKILL),
        "freeze": lambda _: os.kill(os.getpid(), signal.SIGSTOP),
        "hang": lambda _: time.sleep(600),
        "terminate": lambda _: os.kill(os.getpid(), signal.SIGTERM),
        "poison": poison,
        "fill the disk": lambda _: _limit_file_size(),
    }
    return _at_step(language_models.language_model(**params), step, rank, acts[how])


def _limit_file_size():
    """Writes past this size fail as they do on a full disk, with an OSError."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))


def hanging_while_saving(rank):
    def hang(_):
        os.fsync = lambda descriptor: time.sleep(600)

    return _at_step(language_models.language_model(), 1, rank, hang)


def killed_while_saving(moment):
    """Dies at one of the file operations of the save of step 4."""
    owner, name, rank = {
        "data half written": (version_2, "checksum", 1),
        "before the manifest": (Path, "iterdir", 0),
        "before the rename": (Path, "rename", 0),
    }[moment]
    original = getattr(owner, name)

    def dying(*args, **kwargs):
        if name == "checksum":
            paths = [file.path for file in psutil.Process().open_files()]
        else:
            paths = [str(args[0])]
        if any("step-00000004" in path for path in paths):
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    return _at_step(language_models.language_model(), 1, rank, lambda _: setattr(owner, name, dying))


def slow_on_rank(rank):
    apply = WeightUpdate.apply

    def slowly(*arguments):
        apply(*arguments)
        time.sleep(0.2)

    def slow_down(_):
        WeightUpdate.apply = slowly
        time.sleep(0.2)

    return _at_step(language_models.language_model(), 1, rank, slow_down)
