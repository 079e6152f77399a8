"""An all-reduce in levels, such as nodes and racks, that overlaps the backward pass.

Every rank must issue a group's collectives in the same order. On CPUs each direction has a thread and groups
of its own. NCCL needs one order over all groups, so on GPUs the caller issues them, on a side stream.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Protocol

import torch
import torch.distributed as dist

from autostage.runtime.parallel.grad_sync.levels import DomainGroup

Wait = Callable[[], object]
_SMALL_BYTES = 2**18


class TopLevelReduce(Protocol):
    """Sums the parts that the highest level leaves: by a process group, or by aggregators."""

    def begin(self, part: torch.Tensor) -> Wait:
        """Starts the sum. Once the returned function has run, `part` holds the sum over all domains."""


class GroupAllReduce:
    """A `TopLevelReduce` by an ordinary all-reduce."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def begin(self, part: torch.Tensor) -> Wait:
        wait: Wait = dist.all_reduce(part, group=self._group, async_op=True).wait
        return wait


class HierarchicalAllReduce:
    """Reduce-scatters up through the levels, sums at the top, and broadcasts back down."""

    def __init__(
        self,
        levels: Sequence[DomainGroup],
        top: TopLevelReduce | None,
        via_host: bool,
        piece_bytes: int,
        device: torch.device,
    ) -> None:
        """A rank that owns no part at one level has no higher `levels`, and no `top`."""
        self._levels, self._top, self._piece_bytes = levels, top, piece_bytes
        self._via_host = via_host
        self._stream = torch.Stream(device) if device.type != "cpu" else None
        self._up, self._down = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._pending: list[Wait] = []

    def start(self, gradients: torch.Tensor) -> None:
        """Starts summing a flat tensor in place. The caller must keep it until `finish`."""
        for piece in gradients.tensor_split(max(round(gradients.nbytes / self._piece_bytes), 1)):
            if self._stream is None:
                reduced = self._up.submit(self._reduce_up, piece)
                self._pending.append(self._down.submit(_call_result, reduced).result)
                continue
            self._stream.wait_stream(torch.accelerator.current_stream(piece.device))
            with self._stream:
                broadcast_down = self._reduce_up(piece)
                if self._via_host:  # The wait would stop the backward pass.
                    self._pending.append(broadcast_down)
                else:
                    broadcast_down()

    def finish(self) -> None:
        pending, self._pending = self._pending, []
        with self._stream or nullcontext():
            for wait in pending:
                wait()
        if self._stream is not None:
            torch.accelerator.current_stream(self._stream.device).wait_stream(self._stream)

    def sum_now(self, gradients: Sequence[torch.Tensor]) -> None:
        """Sums contiguous tensors that are in no DDP bucket, and waits. Small ones are sent together."""
        small: dict[torch.dtype, list[torch.Tensor]] = {}
        for gradient in gradients:
            if gradient.nbytes < _SMALL_BYTES:
                small.setdefault(gradient.dtype, []).append(gradient.view(-1))
            else:
                self.start(gradient.view(-1))
        bundles = [(torch.cat(parts), parts) for parts in small.values()]
        for bundle, _ in bundles:
            self.start(bundle)
        self.finish()
        for bundle, parts in bundles:
            torch.split_with_sizes_copy(bundle, [len(part) for part in parts], out=parts)

    def _reduce_up(self, piece: torch.Tensor) -> Wait:
        """Reduces a piece through the levels, and returns the function that broadcasts its sum back."""
        parts = [piece]
        for level in self._levels:
            if len(parts[-1]):
                parts.append(level.reduce_scatter(parts[-1]))
        wait = self._top.begin(parts[-1]) if self._top and len(parts[-1]) else None
        return partial(self._broadcast_down, parts[:-1], wait)

    def _broadcast_down(self, wholes: list[torch.Tensor], wait: Wait | None) -> None:
        if wait:
            wait()
        for level, whole in reversed(list(zip(self._levels, wholes, strict=False))):
            level.broadcast(whole)


def _call_result(future: Future[Wait]) -> None:
    future.result()()
