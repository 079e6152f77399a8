"""Divides what several ranks hold in common, so that each writes or reads only its part of it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from autostage.api.dims import Axis
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.tensor_io.pieces import TensorPiece, pieces_of
from autostage.runtime.tensor_io.progress import SharedProgress

PIECE_BYTES = 2**24
"""The most that is copied, sent or read at a time."""
_HEADER_BYTES = 1600
"""What handling a piece costs, as so many bytes of values."""


class Holders(NamedTuple):
    """The ranks that hold the same values as this one."""

    stages: tuple[int, ...]
    ranks_per_copy: int = 1
    """Among the gradient ranks, the holders are this far apart."""
    across_tensor: bool = True

    def ranks(self, parallel: ParallelContext) -> list[int]:
        axes: list[Axis] = ["stage", "replica", "context"]
        axes += ["tensor"] if self.across_tensor else []
        places = ((rank, parallel.dims.position(rank)) for rank in parallel.ranks_along(*axes))
        own, context = parallel.gradient_rank, parallel.dims.context
        return [
            rank
            for rank, at in places
            if at.stage in self.stages
            and (at.replica * context + at.context - own) % self.ranks_per_copy == 0
        ]


class ReplicatedPieces:
    """Divides the reading or writing of tensors among the ranks that hold copies of them.

    Those ranks must add the tensors in the same order.
    """

    def __init__(self, local: LocalState) -> None:
        self._local, self._parallel = local, local.parallel
        self._pieces: dict[Holders, list[TensorPiece]] = defaultdict(list)

    def add(self, name: str, key: str, tensor: torch.Tensor) -> None:
        """Adds a tensor that is sharded like `local.tensors[name]`, such as that weight or its momentum."""
        local = self._local
        holders = Holders(self._stages_of(name), local.ranks_per_copy(name), name not in local.splits)
        self._pieces[holders] += pieces_of(local, name, key, tensor)

    def add_whole(self, name: str, key: str, tensor: torch.Tensor) -> None:
        """Adds a tensor that every holder of `name` has whole, such as its count of steps."""
        self._pieces[Holders(self._stages_of(name))].append(TensorPiece.whole(key, tensor))

    def add_per_tensor_index(self, name: str, key: str, tensor: torch.Tensor) -> None:
        """Adds a tensor that only the replicas of this tensor shard share. `key` must name the shard."""
        self._pieces[Holders(self._stages_of(name), across_tensor=False)].append(
            TensorPiece.whole(key, tensor)
        )

    def _stages_of(self, name: str) -> tuple[int, ...]:
        """Returns the stages that share the reading. One that only evaluates with a weight reads it alone."""
        stages, own = self._local.stages[name], self._parallel.stage
        return tuple(stages) if own in stages else (own,)

    def pieces(self) -> list[TensorPiece]:
        return [piece for pieces in self._pieces.values() for piece in pieces]

    def own_part(self) -> list[TensorPiece]:
        return [piece for _, rank, part in self._parts() if rank == self._parallel.rank for piece in part]

    def load(self, read: Callable[[list[TensorPiece]], None], progress: SharedProgress) -> None:
        """Every rank reads its own part and gets the rest from the other holders."""
        with progress.shared():
            read(self.own_part())
        with progress.shared():
            shared = {holders for holders in self._pieces if len(holders.ranks(self._parallel)) > 1}
            for holders, source, part in self._parts():
                if holders in shared:
                    for batch in in_batches(piece.values for piece in part):
                        _broadcast(batch, source, holders, self._parallel)
                        progress.advance()

    def _parts(self) -> Iterator[tuple[Holders, int, list[TensorPiece]]]:
        """Yields each holder's part, in one order on all ranks, so that their exchanges cannot deadlock."""
        for holders in sorted(self._pieces):
            ranks = holders.ranks(self._parallel)
            for rank, part in zip(ranks, divide(self._pieces[holders], len(ranks)), strict=True):
                yield holders, rank, part


def divide(pieces: list[TensorPiece], count: int) -> list[list[TensorPiece]]:
    """Divides the pieces into `count` parts of equal size, cutting them to at most `PIECE_BYTES`."""
    parts: list[list[TensorPiece]] = [[] for _ in range(count)]
    quota = -(-sum(piece.values.nbytes + _HEADER_BYTES for piece in pieces) // count)
    passed = 0
    for piece in pieces:
        values, start = piece.values, 0
        if values.nbytes <= _HEADER_BYTES:
            parts[passed // quota].append(piece)
            start, passed = values.numel(), passed + values.nbytes
        while start < values.numel():
            room = -(-min(quota - passed % quota, PIECE_BYTES) // values.itemsize)
            row_size = values.numel() // len(values)
            if row_size * values.itemsize * 64 <= min(quota, PIECE_BYTES):  # Whole rows make fewer pieces.
                room = max(room - room % row_size, row_size)
            stop = min(start + room, values.numel())
            parts[passed // quota] += piece.cut(start, stop)
            start, passed = stop, passed + (stop - start) * values.itemsize
        passed += _HEADER_BYTES
    return parts


def in_batches(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Groups the tensors into lists of at most `PIECE_BYTES`, or of one tensor."""
    batch: list[torch.Tensor] = []
    size = 0
    for tensor in tensors:
        if batch and size + tensor.nbytes > PIECE_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(tensor)
        size += tensor.nbytes
    if batch:
        yield batch


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor's bytes, as a view if it is contiguous. NCCL lacks some dtypes, and NumPy others."""
    flat = tensor.resolve_conj().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)


def copy_from_first_replica(tensors: list[torch.Tensor], parallel: ParallelContext) -> None:
    _broadcast(tensors, parallel.peer(replica=0, context=0), Holders((parallel.stage,), 1, False), parallel)


def _broadcast(tensors: list[torch.Tensor], source: int, holders: Holders, parallel: ParallelContext) -> None:
    """Sends tensors to all holders along one mesh axis at a time, as a new group would cost GPU memory."""
    dims, sizes = parallel.dims, [tensor.nbytes for tensor in tensors]
    origin, is_source = dims.position(source), parallel.rank == source
    if is_source:
        message = torch.cat([as_bytes(tensor).to(parallel.device) for tensor in tensors])
    else:
        message = torch.empty(sum(sizes), dtype=torch.uint8, device=parallel.device)
    if is_source:
        for other in holders.stages:
            if other != origin.stage:
                dist.send(message.cpu(), parallel.peer(stage=other), parallel.host_group)
    elif parallel.peer(stage=origin.stage) == source:
        received = message if message.is_cpu else torch.empty_like(message, device="cpu")
        dist.recv(received, source, parallel.host_group)
        message.copy_(received)
    beside_origin = (parallel.replica, parallel.context_rank) == (origin.replica, origin.context)
    if holders.across_tensor and dims.tensor > 1 and beside_origin:
        dist.broadcast(message, parallel.peer(tensor=origin.tensor), parallel.tensor_group)
    if holders.ranks_per_copy < dims.gradient_ranks:
        first = parallel.peer(replica=origin.replica, context=origin.context)
        dist.broadcast(message, first, parallel.copy_group(holders.ranks_per_copy))
    for tensor, part in () if is_source else zip(tensors, message.split(sizes), strict=True):
        if tensor.numel():  # The clone aligns the bytes for their dtype.
            tensor.copy_(part.clone().view(tensor.dtype).view(tensor.shape))
