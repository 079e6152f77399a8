"""Entrypoints in which one thing takes `DELAY` seconds a step, and all else next to nothing."""

import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

from tests.runtime.jobs import regressions

DELAY = 0.4
BATCH_SIZE = 8
HEAVY_BYTES = 2**27


def quick(layers=2):
    return regressions.regression(lambda: nn.Sequential(*(regressions.layer() for _ in range(layers))))


class _SlowPairs(torch.utils.data.Dataset):
    """One sample of each batch is slow, and falls to each of two replicas in turn."""

    def __init__(self):
        self._pairs = regressions.pairs()

    def __len__(self):
        return len(self._pairs)

    def __getitem__(self, index):
        time.sleep(DELAY * (dist.get_pg_count() > 0 and index % (2 * BATCH_SIZE) in (0, 2 * BATCH_SIZE - 1)))
        return self._pairs[index]


def slow_data():
    return replace(quick(), dataset=_SlowPairs())


def slow_evaluation():
    return replace(quick(), eval_dataset=torch.utils.data.Subset(_SlowPairs(), range(BATCH_SIZE)))


def heavy_passes(rank):
    from autostage.runtime.parallel.chunks.chunk import ChunkModule

    _delay(ChunkModule, "forward", lambda *_, **__: dist.get_rank() == rank and len(b"x" * HEAVY_BYTES))
    return quick()


def slow_saves():
    from autostage.runtime.checkpoint.state import TrainingState

    _delay(TrainingState, "to_save")
    return quick()


def slow_sends():
    send = dist.isend

    def late(*arguments):
        thread = threading.Timer(DELAY, lambda: send(*arguments).wait())
        thread.start()
        return SimpleNamespace(wait=thread.join)

    dist.isend = lambda *arguments: late(*arguments) if dist.get_rank() == 0 else send(*arguments)
    return quick()


def slow_all_reduce():
    from autostage.runtime.parallel.grad_sync import ddp

    def late(group, bucket):
        done = torch.futures.Future()
        threading.Timer(DELAY, done.set_result, [bucket.buffer()]).start()
        return done

    ddp.attach = lambda module, *_: module.register_comm_hook(None, late)
    return quick()


def slow_reduce_scatter():
    _delay(_fsdp_param_group, "foreach_reduce")
    return quick(layers=1)


def slow_tensor_sums():
    _delay(dist, "all_reduce", lambda tensor, *_, **__: tensor.dtype == torch.float32)
    width = regressions.WIDTH
    return regressions.regression(
        lambda: nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, width))
    )


def _delay(owner, name, when=lambda *_, **__: True):
    original = getattr(owner, name)

    def delayed(*arguments, **keywords):
        time.sleep(DELAY * bool(dist.is_initialized() and when(*arguments, **keywords)))
        return original(*arguments, **keywords)

    setattr(owner, name, delayed)
