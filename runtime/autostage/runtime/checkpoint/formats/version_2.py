"""Version 2: a file of bare values for each rank, and `index.json`, which says where each chunk lies.

The index has each key's checksum. An object is stored as the bytes of `plain_values.dumps`.
Version 3 is stored alike, but may leave out frozen weights.
"""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from autostage.runtime.checkpoint.formats.reader import CheckpointReader, IndexEntry
from autostage.runtime.tensor_io.checksum import MODULUS, checksum
from autostage.runtime.tensor_io.files import StoredTensor, writing
from autostage.runtime.tensor_io.pieces import TensorPiece
from autostage.runtime.tensor_io.replicated import as_bytes
from autostage.runtime.user_code import plain_values

_INDEX = "index.json"


@dataclass
class RankItems:
    """The tensor pieces and serialised objects that one rank writes."""

    pieces: list[TensorPiece] = field(default_factory=list)
    objects: dict[str, bytes] = field(default_factory=dict)


class StoredChunk(NamedTuple):
    """The index's record of one piece that a rank has written."""

    key: str
    dtype: str | None
    """None for an object."""
    whole_shape: tuple[int, ...]
    row: list[int]
    """See `IndexEntry.chunks`."""
    checksum: int


def write_items(folder: Path, rank: int, items: RankItems, advance: Callable[[], None]) -> list[StoredChunk]:
    """Writes one rank's file. It empties `items.pieces` as it goes, so that each copy is freed early."""
    chunks = []
    items.pieces += [TensorPiece.whole(key, _as_tensor(stored)) for key, stored in items.objects.items()]
    items.pieces.reverse()
    with writing(folder / _file_name(rank), advance) as file:
        while items.pieces:
            piece = items.pieces.pop()
            values = piece.values.resolve_conj().contiguous()
            dtype = None if piece.key in items.objects else str(values.dtype).removeprefix("torch.")
            row = [rank, file.tell(), values.nbytes, *piece.offsets, *values.shape]
            chunks.append(
                StoredChunk(piece.key, dtype, piece.whole_shape, row, checksum(values, piece.offsets))
            )
            file.write(as_bytes(values).numpy().data)
    return chunks


def write_index(folder: Path, ranks: int, chunks: Iterable[StoredChunk], advance: Callable[[], None]) -> str:
    """Writes `index.json`, and returns its SHA-256."""
    entries: dict[str, Any] = {}
    for key, dtype, shape, row, term in chunks:
        entry = entries.setdefault(key, {"dtype": dtype, "shape": shape, "checksum": 0, "chunks": []})
        entry["checksum"] = (entry["checksum"] + term) % MODULUS
        entry["chunks"].append(row)
    for key, entry in entries.items():
        shape = entry["shape"]
        if sum(math.prod(row[3 + len(shape) :]) for row in entry["chunks"]) != math.prod(shape):
            raise ValueError(f"the ranks disagree about the shape of {key}, or about whether it exists")
    text = json.dumps({"ranks": ranks, "entries": entries}, separators=(",", ":")).encode()
    with writing(folder / _INDEX, advance) as file:
        file.write(text)
    return hashlib.sha256(text).hexdigest()


class Version2Reader(CheckpointReader):
    """Reads the current format, and adds up checksums as it reads, so that no byte is read twice."""

    def __init__(self, folder: Path, index_sha256: str | None) -> None:
        text = (folder / _INDEX).read_bytes()
        if hashlib.sha256(text).hexdigest() != index_sha256:
            raise ValueError(f"{_INDEX} does not match its checksum")
        index = json.loads(text)
        self.files = [folder / _file_name(rank) for rank in range(index["ranks"])]
        self.entries, self._checksums = {}, dict[str, int]()
        for key, entry in index["entries"].items():
            dtype = entry["dtype"] and plain_values.dtype_named(entry["dtype"])
            self.entries[key] = IndexEntry(dtype, tuple(entry["shape"]), np.array(entry["chunks"]))
            self._checksums[key] = entry["checksum"]
        self._sums, self._counts = Counter[str](), Counter[str]()

    def read(self, piece: TensorPiece, advance: Callable[[], None]) -> None:
        self._sums[piece.key] += self._read(piece, advance)
        self._counts[piece.key] += piece.values.numel()

    def read_object(self, key: str, device: torch.device) -> Any:
        stored = torch.empty(self.entries[key].shape, dtype=torch.uint8)
        if self._read(TensorPiece.whole(key, stored), lambda: None) % MODULUS != self._checksums[key]:
            raise ValueError(f"{key} does not match its checksum")
        return plain_values.loads(stored.numpy().tobytes(), device)

    def evidence(self, rank: int, ranks: int, advance: Callable[[], None]) -> torch.Tensor:
        """Returns each key's checksum and element count so far.

        A checksum is split into two 32-bit halves, which cannot overflow when the ranks add them up.
        """
        sums, counts = self._sums, self._counts
        self._sums, self._counts = Counter(), Counter()
        return torch.tensor([(*divmod(sums[key] % MODULUS, 2**32), counts[key]) for key in self.entries])

    def damage(self, evidence: torch.Tensor) -> str | None:
        for (key, entry), (high, low, count) in zip(self.entries.items(), evidence.tolist(), strict=True):
            # A stage that only evaluates with a weight reads it once more.
            times, rest = divmod(count, max(math.prod(entry.shape), 1))
            assert not rest, f"only a part of {key} was read"
            if (high * 2**32 + low - times * self._checksums[key]) % MODULUS:
                return f"{key} does not match its checksum"
        return None

    def _read(self, piece: TensorPiece, advance: Callable[[], None]) -> int:
        dtype, total = self.entries[piece.key].dtype or torch.uint8, 0
        for part in self.overlaps(piece):
            into, shape = part.into, part.chunk_shape
            direct = into.is_cpu and into.is_contiguous() and into.dtype == dtype
            staged = into if direct else torch.empty(into.shape, dtype=dtype)
            strides = [math.prod(shape[dimension + 1 :]) for dimension in range(len(shape))]
            StoredTensor(part.file, part.position, dtype, shape, strides).read(part.in_chunk, staged, advance)
            total += checksum(staged, part.in_tensor)
            if not direct:
                into.copy_(staged)
        return total


def _file_name(rank: int) -> str:
    return f"rank-{rank:05d}.tensors"


def _as_tensor(stored: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(stored), dtype=torch.uint8)
