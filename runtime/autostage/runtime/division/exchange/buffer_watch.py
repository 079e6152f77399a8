"""Stops a model without a graph whose passes write something that the trial did not show."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.division.exchange.lockstep import cannot_divide
from autostage.runtime.division.exchange.running_statistics import statistics_of
from autostage.runtime.timing.clock import Activity
from autostage.runtime.torch_private import saved_buffers


class BufferWatch:
    """Checks that each saved buffer has the same value after every pass of a step, on every replica."""

    def __init__(self, model: nn.Module, parallel: ParallelContext, in_groups: bool) -> None:
        """`in_groups` says that a replica's passes follow each other as they would in plain PyTorch."""
        self._parallel, self._in_groups = parallel, in_groups
        statistics = statistics_of(model)
        self._places = {name: place for name, place in saved_buffers(model).items() if name not in statistics}
        self._checksums: list[torch.Tensor] = []

    def after_pass(self) -> None:
        if self._places:
            self._checksums.append(self._buffer_checksums())

    @contextmanager
    def step(self) -> Iterator[None]:
        self._checksums = [self._buffer_checksums()] if self._places and self._in_groups else []
        yield
        if not self._checksums:
            return
        own = torch.stack(self._checksums).cpu()
        bounds = torch.stack([own.amax(0), -own.amin(0)])
        if self._parallel.plan.replicas > 1:
            with self._parallel.clock.doing(Activity.IDLE):
                dist.all_reduce(bounds, dist.ReduceOp.MAX, self._parallel.host_group)
        for name, is_steady in zip(
            self._places, bounds[0].isclose(-bounds[1], 1e-6, 0).tolist(), strict=True
        ):
            if not is_steady:
                raise cannot_divide(f"its passes leave different values in {name}")

    def _buffer_checksums(self) -> torch.Tensor:
        buffers = [getattr(*place).detach().to_dense().flatten() for place in self._places.values()]
        device = self._parallel.device
        halves = [
            half.to(device).abs().sum(dtype=torch.float64) for b in buffers for half in b.tensor_split(2)
        ]
        return torch.stack(halves).view(-1, 2).nan_to_num().cumsum(1).sum(1)
