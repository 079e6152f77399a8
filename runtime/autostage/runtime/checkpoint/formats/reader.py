"""The interface of all checkpoint formats. In each, tensors lie in rectangular chunks in several files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from autostage.runtime.tensor_io.pieces import TensorPiece, narrowed

VALUES = "values"
"""The key of what `PythonValues` dumps."""
OMITTED = "omitted"
"""The key of the `OmittedWeight`s, as lists by their names."""
LAYOUT = "layout"
"""The key of the `ModelLayout`'s fields."""


class OmittedWeight(NamedTuple):
    """A frozen weight that a checkpoint leaves out, since a file holds it."""

    checksum: int
    dtype: torch.dtype
    shape: list[int]
    path: str
    """The file or folder, where the run saw it."""
    key: str | None
    """Its key there, unless transformers converts it."""


class IndexEntry(NamedTuple):
    """Where one tensor or object is stored."""

    dtype: torch.dtype | None
    """None for an object."""
    shape: tuple[int, ...]
    chunks: np.ndarray
    """A row for each chunk: its file's number, its position and length there, its offsets and its sizes."""


class ChunkOverlap(NamedTuple):
    """The part of a chunk that lies in a piece."""

    file: Path
    position: int
    length: int
    chunk_shape: list[int]
    in_chunk: list[int]
    in_tensor: list[int]
    into: torch.Tensor


class CheckpointReader(ABC):
    """Reads pieces of a checkpoint's tensors. Its methods raise ValueError for damage.

    Rank 0 makes it and pickles it for the other ranks, so it must stay small.
    """

    files: list[Path]
    entries: dict[str, IndexEntry]

    @abstractmethod
    def read(self, piece: TensorPiece, advance: Callable[[], None]) -> None:
        """Fills the piece, and reads no other byte. Trust the values only once `damage` has found none."""

    @abstractmethod
    def read_object(self, key: str, device: torch.device) -> Any:
        """Reads a value that is not a tensor. Any tensor inside it that was on a GPU goes to `device`."""

    @abstractmethod
    def evidence(self, rank: int, ranks: int, advance: Callable[[], None]) -> torch.Tensor:
        """Returns integers that describe what this rank has read since the last call; see `damage`."""

    @abstractmethod
    def damage(self, evidence: torch.Tensor) -> str | None:
        """Describes the damage, if any, given the sum of all ranks' `evidence`."""

    def read_whole(self, key: str) -> torch.Tensor:
        whole = torch.empty(self.entries[key].shape, dtype=self.entries[key].dtype)
        self.read(TensorPiece.whole(key, whole), lambda: None)
        return whole

    def omitted(self) -> dict[str, OmittedWeight]:
        stored = self.read_object(OMITTED, torch.device("cpu")) if OMITTED in self.entries else {}
        return {name: OmittedWeight(*fields) for name, fields in stored.items()}

    def overlaps(self, piece: TensorPiece) -> Iterator[ChunkOverlap]:
        _, shape, chunks = self.entries[piece.key]
        if not piece.values.numel():
            return
        origins, sizes = chunks[:, 3 : 3 + len(shape)], chunks[:, 3 + len(shape) :]
        starts = np.maximum(origins, piece.offsets).astype(int)
        lengths = np.minimum(origins + sizes, np.add(piece.offsets, piece.values.shape)).astype(int) - starts
        for index in np.flatnonzero((lengths > 0).all(axis=1)):
            (number, position, length), start = chunks[index, :3].tolist(), starts[index]
            into = narrowed(piece.values, (start - piece.offsets).tolist(), lengths[index].tolist())
            inside = (start - origins[index]).tolist()
            yield ChunkOverlap(
                self.files[number], position, length, sizes[index].tolist(), inside, start.tolist(), into
            )
