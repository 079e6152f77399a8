"""The collectives of ranks that divide a sample's tokens, and how gradients flow back through them.

Each rank of a context group ends with the complete loss, and their gradients are averaged, so the backward
pass of an exchange is its adjoint. In a tensor group, a value that all ranks hold has its complete gradient
on each of them, so the backward pass of a gather is a cut, and the other way round.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from autostage.runtime.cuda.nccl import all_gather, reduce_scatter
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.distributed.local_state import real_view
from autostage.runtime.parallel.tokens.parts import TokenSplit, in_order
from autostage.runtime.timing.clock import Activity

Pending = Callable[[], torch.Tensor]
"""Waits for a collective that has been started, and returns its result."""
_Map = Callable[[torch.Tensor], torch.Tensor]


class TokenGroup:
    """A rank's context group or tensor group. The methods that take a gradient say so."""

    def __init__(self, parallel: ParallelContext, is_context: bool) -> None:
        self.group = parallel.context_group if is_context else parallel.tensor_group
        self.size = parallel.dims.context if is_context else parallel.dims.tensor
        self.index = parallel.context_rank if is_context else parallel.tensor_rank
        self._clock, self._averages = parallel.clock, is_context

    def communicating(self) -> AbstractContextManager[None]:
        return self._clock.doing(Activity.COMMUNICATION)

    def gather(self, part: torch.Tensor, split: TokenSplit) -> torch.Tensor:
        """Returns all ranks' tokens, with a gradient."""
        back = self._scattered if self._averages else self._copy_of_own
        return exchanged(part, partial(self._gathered, split=split), partial(back, split=split))

    def cut(self, whole: torch.Tensor, split: TokenSplit) -> torch.Tensor:
        """Returns this rank's tokens, with a gradient."""
        if self._averages or not whole.requires_grad:
            return self.own(whole, split).contiguous()
        return exchanged(whole, partial(self._copy_of_own, split=split), partial(self._gathered, split=split))

    def scatter_sum(self, term: torch.Tensor, split: TokenSplit) -> torch.Tensor:
        """Returns this rank's tokens of the sum of all ranks' terms, with a gradient."""
        return exchanged(term, partial(self._scattered, split=split), partial(self._gathered, split=split))

    def add_up(self, term: torch.Tensor) -> torch.Tensor:
        """Returns the sum of all ranks' terms, with a gradient."""
        return exchanged(term, self.summed, self.summed if self._averages else torch.clone)

    def with_complete_gradient(self, shared: torch.Tensor) -> torch.Tensor:
        """Copies a value that all ranks hold, so that each gets what all of them add to its gradient."""
        divisor = self.size if self._averages else 1
        return exchanged(shared, torch.clone, lambda gradient: self.summed(gradient) / divisor)

    def summed(self, term: torch.Tensor) -> torch.Tensor:
        wide = torch.promote_types(term.dtype, torch.float32 if term.is_floating_point() else torch.int64)
        total = term.to(wide, memory_format=torch.contiguous_format, copy=True)
        with self.communicating():
            dist.all_reduce(total, group=self.group)
        return total.to(term.dtype)

    def own(self, whole: torch.Tensor, split: TokenSplit) -> torch.Tensor:
        runs = _runs(whole, split, self.index)
        return _flat(runs[0] if len(runs) == 1 else torch.cat(runs, split.dim + 1), split)

    def start_gather(self, part: torch.Tensor, split: TokenSplit) -> Pending:
        dim, counts = split.dim + 1, split.counts
        own = _padded(_by_token(part, split, counts[self.index]), dim, max(counts)).contiguous()
        parts = own.new_empty(self.size, *own.shape)
        sent, received = (_as_sent(each.view(-1)) for each in (own, parts))
        work = all_gather(received, sent, group=self.group, async_op=True)

        def finish() -> torch.Tensor:
            with self.communicating():
                work.wait()
            if _is_regular(split):  # With one sample, the parts already lie in order.
                return _flat(parts.movedim(0, dim).flatten(dim, dim + 1), split)
            runs = [parts[rank].narrow(dim, at.start, len(at)) for rank, at in in_order(split.spans)]
            return _flat(torch.cat(runs, dim), split)

        return finish

    def start_scatter(self, term: torch.Tensor, split: TokenSplit) -> Pending:
        dim, counts = split.dim + 1, split.counts
        if _is_regular(split):
            parts = _by_token(term, split, sum(counts)).unflatten(dim, (self.size, counts[0])).movedim(dim, 0)
        else:
            each_rank = (torch.cat(_runs(term, split, rank), dim) for rank in range(self.size))
            parts = torch.stack([_padded(part, dim, max(counts)) for part in each_rank])
        total = parts.new_empty(parts.shape[1:])
        received, sent = (real_view(each).view(-1) for each in (total, parts.resolve_conj().contiguous()))
        work = reduce_scatter(received, sent, group=self.group, async_op=True)

        def finish() -> torch.Tensor:
            with self.communicating():
                work.wait()
            return _flat(total.narrow(dim, 0, counts[self.index]), split).contiguous()

        return finish

    def _gathered(self, part: torch.Tensor, split: TokenSplit) -> torch.Tensor:
        return self.start_gather(part, split)()

    def _scattered(self, term: torch.Tensor, split: TokenSplit) -> torch.Tensor:
        return self.start_scatter(term, split)()

    def _copy_of_own(self, whole: torch.Tensor, split: TokenSplit) -> torch.Tensor:
        """A view would keep all tokens in memory."""
        return self.own(whole, split).clone(memory_format=torch.contiguous_format)


def exchanged(tensor: torch.Tensor, forward: _Map, backward: _Map) -> torch.Tensor:
    """Returns `forward(tensor)`, a new tensor whose gradient goes back through `backward`."""
    return _Exchange.apply(tensor, forward, backward)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, forward: _Map, backward: _Map) -> torch.Tensor:
        ctx.back = backward
        return forward(tensor).detach()  # Autograd would not let later ops write to a view.

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.back(gradients[0]), None, None


def _is_regular(split: TokenSplit) -> bool:
    return len(split.spans[0]) == 1 and len(set(split.counts)) == 1


def _by_token(tensor: torch.Tensor, split: TokenSplit, tokens: int) -> torch.Tensor:
    return tensor.unflatten(split.dim, (split.outer, tokens, split.inner))


def _flat(tensor: torch.Tensor, split: TokenSplit) -> torch.Tensor:
    return tensor.flatten(split.dim, split.dim + 2)


def _runs(whole: torch.Tensor, split: TokenSplit, rank: int) -> list[torch.Tensor]:
    tokens = _by_token(whole, split, sum(split.counts))
    return [tokens.narrow(split.dim + 1, span.start, len(span)) for span in split.spans[rank]]


def _padded(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    if (missing := size - tensor.shape[dim]) == 0:
        return tensor
    return torch.cat([tensor, tensor.new_zeros(*tensor.shape[:dim], missing, *tensor.shape[dim + 1 :])], dim)


def _as_sent(flat: torch.Tensor) -> torch.Tensor:
    return flat if flat.is_floating_point() else flat.view(torch.uint8)
