"""Follows a chunk's passes from segment to segment, to gather weights before each and reduce after it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.parallel.chunks.deferred_gradients import DeferredGradients
from autostage.runtime.parallel.sharding.gathering import Gathering, SegmentGather
from autostage.runtime.parallel.sharding.reduction import GradientReduction
from autostage.runtime.parallel.sharding.whole_weights import GatheredWeight

_Deferred = list[tuple[DeferredGradients, list[GatheredWeight]]]
"""What each segment has left for the W pass, with the sharded weights that it is for."""


class ShardedChunk:
    """The `WeightSource` of a chunk whose weights are sharded.

    Autograd runs the newest ready node first. So when it reaches the border after a segment, it has finished
    all later segments, and has not begun that one.
    """

    def __init__(
        self,
        segments: Sequence[SegmentGather],
        gathering: Gathering,
        reduction: GradientReduction,
        parallel: ParallelContext,
    ) -> None:
        self.segments, self._gathering, self._reduction = segments, gathering, reduction
        self._parallel = parallel
        self._running = -1
        """The segment that the backward pass is in."""
        self._take_deferred: Callable[[], DeferredGradients] = DeferredGradients
        self._deferred: _Deferred = []

    def enter(self, index: int) -> Mapping[str, torch.Tensor]:
        self._reduction.finish()
        return self._gathering.enter(self.segments[index])

    def border(self, index: int, values: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return _Border.apply(lambda: self._go_back_to(index), *values)

    def accumulating(self) -> Iterator[tuple[str, torch.Tensor]]:
        return (
            (name, weight.tensor) for segment in self.segments for name, weight in segment.gathered.items()
        )

    @contextmanager
    def backward(self, take_deferred: Callable[[], DeferredGradients]) -> Iterator[Callable[[], None]]:
        """Wraps a backward pass, and yields its W pass, which is to be called later."""
        deferred: _Deferred = []
        self._take_deferred, self._deferred, self._running = take_deferred, deferred, len(self.segments)
        self._reduction.finish()
        self._go_back_to(len(self.segments) - 1)
        yield lambda: self._run_deferred(deferred)
        self._go_back_to(-1)

    def _go_back_to(self, index: int) -> None:
        while self._running > index:
            if self._running < len(self.segments) and self.segments[self._running].has_backward:
                self._leave(self.segments[self._running])
            self._running -= 1
            if self._running >= 0 and self.segments[self._running].has_backward:
                self._gathering.enter(self.segments[self._running])

    def _leave(self, segment: SegmentGather) -> None:
        if self._parallel.plan.streams:  # Autograd joins the other streams only at the end of the pass.
            torch.accelerator.synchronize(self._parallel.device)
        work = self._take_deferred()
        later = [weight for weight in segment.trained if weight.tensor in work.weights]
        self._reduction.add([weight for weight in segment.trained if weight not in later])
        for weight in later if self._reduction.each_pass else ():
            if weight.tensor.grad is not None:  # See `ChunkModule.unshare_gradients`.
                weight.tensor.grad = weight.tensor.grad.clone()
        if work.weights:
            self._deferred.append((work, later))

    def _run_deferred(self, deferred: _Deferred) -> None:
        if deferred:
            self._reduction.finish()
        for work, weights in deferred:
            work.run()
            self._reduction.add(weights)


class _Border(torch.autograd.Function):
    """Passes values on unchanged, and calls a function when their gradients have all arrived."""

    @staticmethod
    def forward(ctx: Any, reached: Callable[[], None], *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.reached = reached
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.reached()
        return None, *gradients
