"""Writes a model's safetensors files from the ranks that hold its tensors, each rank some of the files."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import timedelta
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from autostage.runtime.checkpoint.models.layout import ModelLayout, is_adapter
from autostage.runtime.checkpoint.models.shards import Bundle, Shards, bundles_of
from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.tensor_io.pieces import TensorPiece, narrowed, pieces_of
from autostage.runtime.tensor_io.replicated import as_bytes

_SMALLEST_FILE_BYTES = 2**18
_LONGEST_WAIT = timedelta(days=1)
"""How long to wait for a rank that is still writing. The watchdog ends the gang if it hangs."""

_Region = tuple[tuple[int, ...], tuple[int, ...]]
"""A piece's offsets and sizes."""


class _Tensor(NamedTuple):
    """One tensor of the model, and the ranks that hold each region of it."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    holders: dict[_Region, list[int]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def senders(self, writer: int) -> list[tuple[_Region, int]]:
        """Returns each region with the rank that sends it to `writer`, which is itself where possible."""
        # Ranks with close numbers tend to share a node. Any holder would give the same values.
        return [(region, min(ranks, key=lambda r: abs(r - writer))) for region, ranks in self.holders.items()]


class GatheringWriter:
    """Writes the safetensors files in parallel. Every rank must make the same calls.

    A tensor cannot span files and nodes cannot safely share a file, so one rank writes each whole tensor.
    """

    def __init__(self, layout: ModelLayout, extra: dict[str, torch.Tensor], local: LocalState) -> None:
        """`extra` has the layout's tensors that are no weights or buffers. Only rank 0 has them."""
        self._parallel, names = local.parallel, layout.names
        self._pieces = {
            (name, (piece.offsets, tuple(piece.values.shape))): piece
            for name, tensor in local.tensors.items()
            if name in names and _is_source_of(local, name)
            for piece in pieces_of(local, name, name, tensor)
        }
        for key, tensor in extra.items():
            self._pieces[key, ((0,) * tensor.ndim, tuple(tensor.shape))] = TensorPiece.whole(key, tensor)
        self._tensors = self._gather_holders()
        like = {n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in self._tensors.items()}
        self._shards = [
            Shards(layout, stem, self._assign(bundles_of(layout, stem, like), local, is_adapter(stem)))
            for stem in layout.tensors
        ]
        sends = any(
            sender != writer
            for shards in self._shards
            for writer, queue in enumerate(self._queues(shards))
            for tensor in queue
            for _, sender in tensor.senders(writer)
        )
        self._group = self._parallel.new_host_group(_LONGEST_WAIT) if sends else None

    def write(self, folder: Path, advance: Callable[[], None]) -> None:
        for shards in self._shards:
            shards.write(folder, self._parallel.rank, self._collected(shards, advance), advance)

    def _queues(self, shards: Shards) -> list[list[_Tensor]]:
        return [
            [self._tensors[name] for bundle in queue for name in bundle.operands] for queue in shards.queues
        ]

    def _collected(self, shards: Shards, advance: Callable[[], None]) -> Iterator[torch.Tensor]:
        """In each turn every rank collects one tensor. It must go on to the end, to send to the others."""
        for turn in zip_longest(*self._queues(shards)):
            whole = self._collect(turn)
            advance()
            if whole is not None:
                yield whole
            del whole

    def _gather_holders(self) -> dict[str, _Tensor]:
        held: list[Any] = [None] * self._parallel.dims.devices
        own = [(*place, piece.whole_shape, piece.values.dtype) for place, piece in self._pieces.items()]
        dist.all_gather_object(held, own, self._parallel.host_group)
        tensors: dict[str, _Tensor] = {}
        for rank, pieces in enumerate(held):
            for name, region, shape, dtype in pieces:
                tensor = tensors.setdefault(name, _Tensor(name, shape, dtype, defaultdict(list)))
                tensor.holders[region].append(rank)
        return tensors

    def _assign(self, bundles: list[Bundle], local: LocalState, one_file: bool) -> list[list[Bundle]]:
        """Returns the bundles that each rank writes.

        They are taken largest first, and each goes to the least loaded rank of the stages that hold it.
        """
        plan = self._parallel.plan
        queues: list[list[Bundle]] = [[] for _ in range(plan.devices)]
        loads, stages = [0] * plan.devices, [plan.dims.position(rank).stage for rank in range(plan.devices)]
        for bundle in sorted(bundles, key=lambda bundle: -bundle.nbytes):
            holding = local.stages.get(next(iter(bundle.operands)), [0])
            ranks = [0] if one_file else [rank for rank, stage in enumerate(stages) if stage in holding]
            writer = min(ranks, key=lambda rank: loads[rank] if loads[rank] >= _SMALLEST_FILE_BYTES else 0)
            queues[writer].append(bundle)
            loads[writer] += bundle.nbytes
        return queues

    def _collect(self, turn: tuple[_Tensor | None, ...]) -> torch.Tensor | None:
        """Gathers this turn's tensors on their writers, and returns this rank's.

        Receives are posted before any send, so no two ranks wait for each other.
        """
        rank, whole, arriving = self._parallel.rank, None, []
        if own := turn[rank]:
            whole = torch.empty(own.shape, dtype=own.dtype)
            for tag, (region, sender) in enumerate(own.senders(rank)):
                part = narrowed(whole, *region)
                if sender == rank:
                    part.copy_(self._pieces[own.name, region].values)
                elif part.numel():
                    staged = part if part.is_contiguous() else torch.empty(part.shape, dtype=part.dtype)
                    arriving.append((dist.irecv(as_bytes(staged), sender, self._group, tag), staged, part))
        for writer in [*range(rank + 1, len(turn)), *range(rank)]:
            if (tensor := turn[writer]) and tensor.nbytes:
                for tag, (region, sender) in enumerate(tensor.senders(writer)):
                    if sender == rank:
                        values = self._pieces[tensor.name, region].values
                        dist.send(as_bytes(values.cpu()), writer, self._group, tag)
        for work, staged, part in arriving:
            assert work
            work.wait()
            if staged is not part:
                part.copy_(staged)
        return whole


def _is_source_of(local: LocalState, name: str) -> bool:
    """Whether this rank's copy may be saved. Any copy of a weight may, but only replica 0's of a buffer."""
    parallel, stages = local.parallel, local.stages.get(name, [0])
    if isinstance(local.tensors[name], nn.Parameter):
        return parallel.stage in stages
    return (parallel.stage, parallel.gradient_rank) == (stages[0], 0)
