"""A rank's side of aggregation: it sends each of its gradients once, and receives their sum once."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from queue import SimpleQueue
from threading import Semaphore

import torch
import torch.distributed as dist

from autostage.runtime.parallel.grad_sync.aggregators.protocol import (
    AggregatorLinks,
    ReductionTree,
    SliceHeader,
    header_tag,
)
from autostage.runtime.parallel.grad_sync.hierarchical import Wait

_CHUNKS_IN_A_BUCKET = 16
_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES = 2**16, 2**20
_ROWS_UNDER_WAY = 4
"""A row is a chunk for each tree. Without a limit some connections run ahead, and sums wait for the rest."""

_Message = tuple[list[torch.Tensor], int, int]


class AggregatorClient:
    """A `TopLevelReduce` that streams chunks to the aggregators, through host memory."""

    def __init__(
        self, links: AggregatorLinks, trees: Sequence[ReductionTree], rank: int, bucket_bytes: int
    ) -> None:
        self._links, self._destinations = links, [(tree.parents[rank], tree.tag) for tree in trees]
        self._chunk_bytes = min(
            max(bucket_bytes // _CHUNKS_IN_A_BUCKET, _LEAST_CHUNK_BYTES), _MOST_CHUNK_BYTES
        )
        self._stager, self._sender, self._receiver = (ThreadPoolExecutor(1) for _ in range(3))
        self._credits = Semaphore(_ROWS_UNDER_WAY * max(tree.depth for tree in trees))

    def begin(self, part: torch.Tensor) -> Wait:
        if part.is_cpu:
            return self._post(part)
        staged = torch.empty_like(part, device="cpu", pin_memory=True).copy_(part, non_blocking=True)
        copied = torch.accelerator.current_stream(part.device).record_event()

        def post() -> Wait:
            copied.synchronize()
            return self._post(staged)

        posted = self._stager.submit(post)

        def wait() -> None:
            posted.result()()
            part.copy_(staged, non_blocking=True)

        return wait

    def _post(self, part: torch.Tensor) -> Wait:
        """Starts the transfers. Each sum overwrites the chunk that went into it, which is sent by then."""
        values = torch.view_as_real(part).view(-1) if part.is_complex() else part
        announced: list[dist.Work] = []
        columns = []
        for tree_values, (parent, tag) in zip(
            values.tensor_split(len(self._destinations)), self._destinations, strict=True
        ):
            if len(tree_values):
                header = SliceHeader.of(tree_values, self._chunk_bytes)
                announced.append(self._links.up.send([torch.tensor(header)], parent, header_tag(tag)))
                columns.append([([chunk], parent, tag) for chunk in tree_values.split(header.chunk_elements)])
        rows = [list(filter(None, row)) for row in zip_longest(*columns)]
        expected = [[self._links.down.recv(*message) for message in row] for row in rows]
        expected[0] += announced
        sent: SimpleQueue[list[dist.Work] | Exception] = SimpleQueue()
        self._sender.submit(self._send, rows, sent)
        return self._receiver.submit(self._receive, expected, sent).result

    def _send(self, rows: list[list[_Message]], sent: SimpleQueue[list[dist.Work] | Exception]) -> None:
        for row in rows:
            self._credits.acquire()
            try:
                sent.put([self._links.up.send(*message) for message in row])
            except Exception as error:
                sent.put(error)

    def _receive(
        self, expected: list[list[dist.Work]], sent: SimpleQueue[list[dist.Work] | Exception]
    ) -> None:
        for sums in expected:
            if isinstance(sends := sent.get(), Exception):
                raise sends
            for transfer in sums + sends:
                transfer.wait()
            self._credits.release()
