"""Where the values that a rank holds lie in the model's whole tensors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch.distributed.tensor import DTensor, Shard

from autostage.runtime.capture.analysis.tensor_blocks import ShardedDim
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.distributed.local_state import LocalState


@dataclass(frozen=True, eq=False)
class TensorPiece:
    """A rectangular part of a whole tensor."""

    key: str
    whole_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    values: torch.Tensor
    """A view of the rank's own tensor, so writing to it changes that tensor."""

    @classmethod
    def whole(cls, key: str, tensor: torch.Tensor) -> "TensorPiece":
        return cls(key, tuple(tensor.shape), (0,) * tensor.ndim, tensor.detach())

    def within(self, whole: torch.Tensor) -> torch.Tensor:
        return narrowed(whole, self.offsets, self.values.shape)

    def narrow(self, dimension: int, start: int, length: int) -> "TensorPiece":
        offsets = _with(self.offsets, dimension, self.offsets[dimension] + start)
        return replace(self, offsets=offsets, values=self.values.narrow(dimension, start, length))

    def cut(self, start: int, stop: int, dimension: int = 0) -> Iterator["TensorPiece"]:
        """The pieces that cover a range of this one's elements, counted in row-major order."""
        if (start, stop) == (0, self.values.numel()):
            yield self
            return
        row_size = math.prod(self.values.shape[dimension + 1 :])
        while start < stop:
            row, column = divmod(start, row_size)
            if not column and (rows := (stop - start) // row_size):
                yield self.narrow(dimension, row, rows)
                start += rows * row_size
            else:
                length = min(row_size - column, stop - start)
                yield from self.narrow(dimension, row, 1).cut(column, column + length, dimension + 1)
                start += length


def narrowed(tensor: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    return tensor[tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))]


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def tensor_parallel_slice(whole: torch.Tensor, split: ShardedDim, index: int, degree: int) -> torch.Tensor:
    dimension = split.dimension
    runs = whole.unflatten(dimension, (split.groups, degree, -1)).select(dimension + 1, index)
    return runs.clone(memory_format=torch.contiguous_format).flatten(dimension, dimension + 1)


def expert_slice(whole: torch.Tensor, parallel: ParallelContext) -> torch.Tensor:
    runs = whole.unflatten(0, (parallel.plan.expert, -1))
    return runs[parallel.gradient_rank % len(runs)].clone(memory_format=torch.contiguous_format)


def whole_shape(local: LocalState, name: str) -> tuple[int, ...]:
    shape = tuple(local.tensors[name].shape)
    if split := local.splits.get(name):
        shape = _with(shape, split.dimension, shape[split.dimension] * local.parallel.dims.tensor)
    return _with(shape, 0, shape[0] * local.parallel.plan.expert) if name in local.experts else shape


def pieces_of(local: LocalState, name: str, key: str, tensor: torch.Tensor) -> list[TensorPiece]:
    """Returns this rank's pieces of `tensor`, which is sharded like `local.tensors[name]`."""
    held, offsets = local.tensors[name], [0] * tensor.ndim
    if isinstance(held, DTensor):
        mesh = held.device_mesh
        for axis, placement in enumerate(held.placements):
            if isinstance(placement, Shard):
                size = held.shape[placement.dim]
                offsets[placement.dim] = min(mesh.get_local_rank(axis) * -(-size // mesh.size(axis)), size)
    if name in local.experts:
        offsets[0] += local.parallel.gradient_rank % local.parallel.plan.expert * len(held)
    piece = TensorPiece(key, whole_shape(local, name), tuple(offsets), local_tensor(tensor))
    if not piece.values.numel():
        return [] if held.numel() else [piece]
    if name not in local.splits:
        return [piece]
    # FSDP's shard is a part of the tensor shard, which has one run in each group of the whole.
    (dimension, runs), pieces = local.splits[name], []
    length, first = held.shape[dimension] // runs, offsets[dimension]
    for run in range(runs):
        start, stop = max(run * length, first), min((run + 1) * length, first + piece.values.shape[dimension])
        if start < stop:
            offset = (
                (run * local.parallel.dims.tensor + local.parallel.tensor_rank) * length
                + start
                - run * length
            )
            part = piece.narrow(dimension, start - first, stop - start)
            pieces.append(replace(part, offsets=_with(part.offsets, dimension, offset)))
    return pieces


def _with(numbers: tuple[int, ...], index: int, number: int) -> tuple[int, ...]:
    return tuple(number if at == index % len(numbers) else old for at, old in enumerate(numbers))
