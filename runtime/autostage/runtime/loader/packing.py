"""Carries one step's micro-batches from a loader's process to its rank in one block of memory.

Sent one by one, each of their tensors would take a file descriptor, a connection and a pinned block.
"""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from autostage.runtime.data.batch import Batch

_ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class _Place:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset_bytes: int

    def within(self, block: torch.Tensor) -> torch.Tensor:
        return block[self.offset_bytes :].view(self.dtype).as_strided(self.shape, self.strides)


@dataclass(frozen=True)
class PackedBatches:
    """A step's micro-batches, with their tensors in one block of shared memory."""

    block: torch.Tensor
    rest: bytes
    """All but the tensors' values. Pickled here, since the loader's queue would only print a failure."""
    pinned: bool = False

    @classmethod
    def of(cls, batches: Sequence[Batch]) -> "PackedBatches":
        placed, size_bytes = list[tuple[_Place, torch.Tensor]](), 0

        def place(tensor: torch.Tensor) -> Any:
            nonlocal size_bytes
            if not _is_plain(tensor):
                return tensor
            strides = torch.empty_like(tensor, device="meta").stride()  # Dense, in the same order.
            placed.append((_Place(tensor.dtype, tuple(tensor.shape), strides, size_bytes), tensor))
            size_bytes += -(-tensor.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
            return placed[-1][0]

        rest = pickle.dumps([batch.with_tensors(list(map(place, batch.tensors))) for batch in batches])
        block = torch.empty(size_bytes, dtype=torch.uint8).share_memory_()
        for where, tensor in placed:
            where.within(block).copy_(tensor)
        return cls(block, rest)

    def pin_memory(self) -> "PackedBatches":
        """Pins the block. The DataLoader's pinning thread calls this."""
        return self if self.pinned else replace(self, block=self.block.pin_memory(), pinned=True)

    def unpack(self) -> list[Batch]:
        return [
            batch.with_tensors([t.within(self.block) if isinstance(t, _Place) else t for t in batch.tensors])
            for batch in pickle.loads(self.rest)
        ]


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.is_nested or tensor.is_quantized or tensor.requires_grad or not tensor.numel()
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not special
