"""A rank's side of aggregation: it sends each of its gradients once, and receives their sum once."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import torch
import torch.distributed as dist

from autostage.runtime.gradients.lanes import Header, Lane, Links
from autostage.runtime.gradients.summation import Wait

_CHUNKS_IN_A_BUCKET = 32
_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES = 2**16, 2**20


class ViaAggregators:
    def __init__(self, links: Links, lanes: Sequence[Lane], rank: int, bucket_bytes: int) -> None:
        self._links, self._ways = links, [(lane.parents[rank], lane.tag) for lane in lanes]
        self._chunk_bytes = min(
            max(bucket_bytes // _CHUNKS_IN_A_BUCKET, _LEAST_CHUNK_BYTES), _MOST_CHUNK_BYTES
        )
        self._sender = ThreadPoolExecutor(1)

    def begin(self, part: torch.Tensor) -> Wait:
        if not part.is_cuda:
            return self._post(part)
        staged = torch.empty_like(part, device="cpu", pin_memory=True).copy_(part, non_blocking=True)
        copied = torch.cuda.current_stream(part.device).record_event()

        def post() -> Wait:
            copied.synchronize()
            return self._post(staged)

        posted = self._sender.submit(post)

        def wait() -> None:
            posted.result()()
            part.copy_(staged, non_blocking=True)

        return wait

    def _post(self, part: torch.Tensor) -> Wait:
        """A sum lands on the chunk that went into it, which has left by then."""
        up, down = self._links.up, self._links.down
        values = torch.view_as_real(part).view(-1) if part.is_complex() else part
        transfers: list[dist.Work] = []
        chunks = []
        for lane_values, way in zip(values.tensor_split(len(self._ways)), self._ways, strict=True):
            if len(lane_values):
                header = Header.of(lane_values, self._chunk_bytes)
                transfers.append(up.send([torch.tensor(header)], *way))
                chunks.append(lane_values.split(header.chunk_elements))
        for row in zip_longest(*chunks):
            for chunk, way in zip(row, self._ways, strict=False):
                if chunk is not None:
                    transfers += [up.send([chunk], *way), down.recv([chunk], *way)]

        def wait() -> None:
            for transfer in transfers:
                transfer.wait()

        return wait
