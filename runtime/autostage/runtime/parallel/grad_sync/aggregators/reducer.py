"""An aggregator's work on one tree. It holds a few chunks at a time, whatever the model's size."""

from collections import deque
from collections.abc import Callable
from queue import Queue

import torch
import torch.distributed as dist

from autostage.runtime.parallel.grad_sync.aggregators.protocol import (
    AggregatorLinks,
    ReductionTree,
    SliceHeader,
    header_tag,
)

_WINDOW = 16
"""Chunks that may be under way at each of the three steps."""

_InFlight = tuple[torch.Tensor | None, list[dist.Work]]


class TreeReducer:
    """Receives its children's chunks, adds them up, and sends the sum to its parent or back down."""

    def __init__(self, links: AggregatorLinks, tree: ReductionTree, member: int) -> None:
        self._up, self._down, self._tag = links.up, links.down, tree.tag
        self._children, self._parent = tree.children(member), tree.parents.get(member)
        self._arriving: Queue[_InFlight] = Queue(_WINDOW)
        self._leaving: Queue[_InFlight] = Queue(_WINDOW)

    @property
    def loops(self) -> list[Callable[[], None]]:
        """The functions to run, each on its own thread. They end only by raising."""
        return [self._receive, self._add, self._send_down] if self._children else []

    def _from_children(
        self, elements: int, dtype: torch.dtype, tag: int
    ) -> tuple[torch.Tensor, list[dist.Work]]:
        rows = torch.empty(len(self._children), elements, dtype=dtype)
        pairs = zip(rows, self._children, strict=True)
        return rows, [self._up.recv([row], child, tag) for row, child in pairs]

    def _receive(self) -> None:
        while True:
            headers, transfers = self._from_children(
                len(SliceHeader._fields), torch.int64, header_tag(self._tag)
            )
            _wait(transfers)
            if (headers != headers[0]).any():
                raise ValueError(f"the replicas sent gradients of different sizes: {headers.tolist()}")
            header = SliceHeader(*headers[0].tolist())
            if self._parent is not None:
                self._arriving.put((None, [self._up.send([headers[0]], self._parent, header_tag(self._tag))]))
            for size in header.chunk_sizes:
                self._arriving.put(self._from_children(size, header.dtype, self._tag))

    def _add(self) -> None:
        while True:
            terms, transfers = self._arriving.get()
            if terms is None:
                self._leaving.put((None, transfers))
                continue
            _wait(transfers)
            total, onward = terms.sum(0), []
            if self._parent is not None:
                way = self._parent, self._tag
                onward = [self._up.send([total], *way), self._down.recv([total], *way)]
            self._leaving.put((total, onward))

    def _send_down(self) -> None:
        sent: deque[list[dist.Work]] = deque()
        while True:
            total, transfers = self._leaving.get()
            _wait(transfers)
            if total is not None:
                sent.append([self._down.send([total], child, self._tag) for child in self._children])
            if len(sent) > _WINDOW:
                _wait(sent.popleft())


def _wait(transfers: list[dist.Work]) -> None:
    for transfer in transfers:
        transfer.wait()
