"""The communication hook that gives DDP the plan's exchange and compression."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.parallel.grad_sync import power_sgd
from autostage.runtime.parallel.grad_sync.exchange import GradSync
from autostage.runtime.parallel.grad_sync.hierarchical import HierarchicalAllReduce
from autostage.runtime.timing.clock import Activity


class _AllReduceHook:
    """Averages each bucket by a plain all-reduce. Subclasses replace that."""

    def __init__(self, parallel: ParallelContext) -> None:
        self.parallel = parallel

    def average(self, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        return default_hooks.allreduce_hook(self.parallel.gradient_group, bucket)

    def finish(self) -> None:
        """Runs after a pass's last bucket."""


class _HierarchicalHook(_AllReduceHook):
    def __init__(self, parallel: ParallelContext, hierarchical: HierarchicalAllReduce) -> None:
        super().__init__(parallel)
        self._hierarchical = hierarchical
        self._promises: list[Callable[[], None]] = []

    def average(self, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        gradients = bucket.buffer().div_(self.parallel.dims.gradient_ranks)
        self._hierarchical.start(gradients)
        future = _future_for(gradients)
        self._promises.append(partial(future.set_result, gradients))
        return future

    def finish(self) -> None:
        """Waits for all buckets. DDP would wait now anyway, and an error from here is not wrapped."""
        with self.parallel.clock.doing(Activity.COMMUNICATION):
            self._hierarchical.finish()
        while self._promises:
            self._promises.pop()()


class _PowerSgdHook(_AllReduceHook):
    def __init__(self, parallel: ParallelContext, state: power_sgd.PowerSgdState) -> None:
        super().__init__(parallel)
        self._state = state
        self._started: list[tuple[power_sgd.PowerSgdBucket, Callable[[], None]]] = []

    def average(self, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        if self._state.sends_exactly:
            return super().average(bucket)
        gradients = bucket.buffer()
        future = _future_for(gradients)
        exchange = power_sgd.PowerSgdBucket(
            self._state, self.parallel, bucket.parameters(), bucket.gradients()
        )
        self._started.append((exchange, partial(future.set_result, gradients)))
        return future

    def finish(self) -> None:
        started, self._started = self._started, []
        with self.parallel.clock.doing(Activity.COMMUNICATION):
            for exchange, _ in started:
                exchange.send_right_factors()
            for exchange, promise in started:
                exchange.finish()
                promise()


def _future_for(gradients: torch.Tensor) -> Future[torch.Tensor]:
    return Future(devices=None if gradients.is_cpu else [gradients.device])


def attach(module: DistributedDataParallel, parallel: ParallelContext, grad_sync: GradSync) -> None:
    """Registers the hook that the plan's exchange needs, if any."""
    exchange = parallel.plan.exchange
    if exchange.compression == "powersgd":
        hook: _AllReduceHook = _PowerSgdHook(parallel, grad_sync.power_sgd)
    elif grad_sync.hierarchical:
        hook = _HierarchicalHook(parallel, grad_sync.hierarchical)
    elif exchange.compression == "bf16":
        hook = _AllReduceHook(parallel)
    else:
        return  # DDP's own hook does the same without Python.

    def dense(_: object, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        return hook.average(bucket)

    real = default_hooks.bf16_compress_wrapper(dense) if exchange.compression == "bf16" else dense

    def exchange_bucket(_: object, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        future = real(None, bucket)
        if bucket.is_last():
            hook.finish()
        return future

    module.register_comm_hook(None, exchange_bucket)
