"""Sends each pair to the rank that holds its expert, in rounds that bound what a rank receives at once.

A rank's share is the mean of the group's pairs. In each round it takes at most that many, so a rank with
popular experts needs more rounds, but no more memory for each, and no pair is dropped.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from autostage.runtime.capture.kernels.experts_dispatch import Dispatcher, Round
from autostage.runtime.capture.kernels.experts_products import ExpertRuns
from autostage.runtime.cuda.devices import send_to
from autostage.runtime.timing.clock import Activity, ActivityClock

Counts = NDArray[np.int64]
"""Pairs by the rank that holds the expert, that rank's expert, and the rank that holds the token."""


class AllToAllDispatcher(Dispatcher):
    """Rank i of the group has the i-th run of experts."""

    def __init__(self, group: dist.ProcessGroup, clock: ActivityClock) -> None:
        self._group, self._clock, self.ranks = group, clock, group.size()

    def count(self, ends: Tensor) -> Tensor:
        """Returns all ranks' `ends` on the host, from which each works out the same rounds."""
        gathered = ends.new_empty(self.ranks, len(ends))
        with self._clock.doing(Activity.COMMUNICATION):
            dist.all_gather(list(gathered), ends, self._group)
        return gathered.cpu()

    def rounds(self, pairs: Tensor, counts: Tensor) -> Iterator[Round]:
        ranks, rank, device = self.ranks, self._group.rank(), pairs.device
        whole = np.diff(counts.numpy(), prepend=0).T.reshape(ranks, -1, ranks).astype(np.int64)
        share, most = max(-(-int(whole.sum()) // ranks), 1), int(whole.sum((1, 2)).max())
        own_starts = _starts(whole[:, :, rank])
        for first in range(0, max(most, 1), share):
            done = _earliest(whole, first)
            now = _earliest(whole, first + share) - done
            leaving, arriving = now[:, :, rank], now[rank]
            busy = np.flatnonzero(arriving.sum(1))
            experts = slice(busy[0], busy[-1] + 1) if first and len(busy) else slice(0, 1 if first else None)
            ends = arriving[experts].sum(1).cumsum()
            yield _Exchange(
                pairs.index_select(0, _ranges(own_starts + done[:, :, rank], leaving, device)),
                experts,
                ExpertRuns(send_to(torch.from_numpy(ends).int(), device), ends.tolist()),
                leaving.sum(1).tolist(),
                arriving,
                self._group,
                self._clock,
            )


@dataclass
class _Exchange(Round):
    """A round between ranks. Rows arrive sorted by their rank, and the products need them by expert."""

    sent: list[int]
    """The rows for each rank."""
    arriving: NDArray[np.int64]
    """The rows for each of this rank's experts from each rank."""
    group: dist.ProcessGroup
    clock: ActivityClock

    def dispatch(self, rows: Tensor) -> Tensor:
        rows = self._all_to_all(rows, self.sent, self._received)
        return rows.index_select(0, self._by_expert)

    def combine(self, rows: Tensor) -> Tensor:
        rows = rows.index_select(0, self._by_rank)
        return self._all_to_all(rows, self._received, self.sent)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = rows.new_empty(sum(received), rows.size(1))
        with self.clock.doing(Activity.COMMUNICATION):
            dist.all_to_all_single(result, rows, received, sent, self.group)
        return result

    @cached_property
    def _received(self) -> list[int]:
        return list(map(int, self.arriving.sum(0)))

    @cached_property
    def _by_expert(self) -> Tensor:
        return _ranges(_starts(self.arriving.T).T, self.arriving, self.pairs.device)

    @cached_property
    def _by_rank(self) -> Tensor:
        return _ranges(_starts(self.arriving).T, self.arriving.T, self.pairs.device)


def _earliest(counts: Counts, limit: int) -> Counts:
    """Returns the counts of the first `limit` pairs that each rank receives, in the order of its experts."""
    starts = np.stack([_starts(arriving) for arriving in counts])
    return np.asarray(np.clip(limit - starts, 0, counts))


def _starts(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Returns where each run starts, if they follow each other row by row."""
    return lengths.cumsum().reshape(lengths.shape) - lengths


def _ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64], device: torch.device) -> Tensor:
    """Returns the runs of numbers with these starts and lengths, one after the other, without a host sync."""
    table = np.stack([(starts - _starts(lengths)).ravel(), lengths.ravel()])
    (shifts, repeats), total = send_to(torch.from_numpy(table), device), int(lengths.sum())
    return shifts.repeat_interleave(repeats, output_size=total) + torch.arange(total, device=device)
