"""The files of `torch.distributed.checkpoint`: `.metadata` lists chunks, each of them a `torch.save`.

torch's own writer and reader do not serve here. The writer touches CUDA from its thread and shows no
progress, and the reader loads a whole chunk, however little of it is wanted.
"""

import io
import os
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint import metadata as dcp

# Every release's `.metadata` holds this class by name, so it cannot change.
from torch.distributed.checkpoint.filesystem import _StorageInfo

from autostage.runtime.shards.files import StoredTensor, writing
from autostage.runtime.shards.pieces import Piece, narrowed

_METADATA = ".metadata"
_LOCAL_HEADER = struct.Struct("<26xHH")
"""Of a zip member: it ends with the lengths of the two fields that come before the data."""


@dataclass
class Items:
    """What one rank writes."""

    pieces: list[Piece] = field(default_factory=list)
    objects: dict[str, bytes] = field(default_factory=dict)
    """Each as `torch.save` wrote it."""


class Chunk(NamedTuple):
    key: str
    place: _StorageInfo
    dtype: torch.dtype | None = None
    """None for an object."""
    whole_shape: tuple[int, ...] = ()
    offsets: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()


def write_items(folder: Path, rank: int, items: Items, advance: Callable[[], None]) -> list[Chunk]:
    """Takes each piece out of `items`, so that a copy is freed as soon as it is written."""
    name, chunks = f"__{rank}_0.distcp", []
    items.pieces.reverse()
    with writing(folder / name, advance) as file:
        while items.pieces:
            piece, start = items.pieces.pop(), file.tell()
            values = piece.values
            if not values.is_contiguous() or values.untyped_storage().nbytes() != values.nbytes:
                values = values.clone(memory_format=torch.contiguous_format)  # A view saves all its storage.
            torch.save(values, file)
            place = _StorageInfo(name, start, file.tell() - start)
            chunks.append(
                Chunk(piece.key, place, values.dtype, piece.whole_shape, piece.offsets, tuple(values.shape))
            )
        for key, saved in items.objects.items():
            chunks.append(Chunk(key, _StorageInfo(name, file.tell(), len(saved))))
            file.write(saved)
    return chunks


def write_metadata(folder: Path, chunks: Iterable[Chunk], advance: Callable[[], None]) -> None:
    entries: dict[str, Any] = {}
    places = {}
    for key, place, dtype, whole_shape, offsets, sizes in chunks:
        if dtype is None:
            entries[key], places[dcp.MetadataIndex(key)] = dcp.BytesStorageMetadata(), place
            continue
        if key not in entries:
            entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), torch.Size(whole_shape), [])
        places[dcp.MetadataIndex(key, offsets, len(entries[key].chunks))] = place
        entries[key].chunks.append(dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
    for key, entry in entries.items():
        if hasattr(entry, "chunks") and sum(c.sizes.numel() for c in entry.chunks) != entry.size.numel():
            raise ValueError(f"the ranks disagree about the shape of {key}, or about whether it exists")
    with writing(folder / _METADATA, advance) as file:
        pickle.dump(dcp.Metadata(entries, {key: (key,) for key in entries}, places, version="1.0.0"), file)


class Entry(NamedTuple):
    dtype: torch.dtype | None
    """None for an object."""
    shape: tuple[int, ...]
    chunks: np.ndarray
    """A row for each: its file's number, its position and length there, its offsets and its sizes."""


class Reader:
    """Holds the metadata in a form that is small enough to send to every rank."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        metadata = pickle.loads((folder / _METADATA).read_bytes())
        self._files = sorted({place.relative_path for place in metadata.storage_data.values()})
        numbers = {name: number for number, name in enumerate(self._files)}

        def row(key: str, offsets: Any = None, sizes: Any = ()) -> list[int]:
            place = metadata.storage_data[dcp.MetadataIndex(key, offsets)]
            return [numbers[place.relative_path], place.offset, place.length, *(offsets or ()), *sizes]

        self.entries: dict[str, Entry] = {}
        for key, entry in metadata.state_dict_metadata.items():
            if isinstance(entry, dcp.BytesStorageMetadata):
                self.entries[key] = Entry(None, (), np.array([row(key)]))
            else:
                rows = np.array([row(key, chunk.offsets, chunk.sizes) for chunk in entry.chunks])
                self.entries[key] = Entry(entry.properties.dtype, tuple(entry.size), rows)

    def read(self, piece: Piece, advance: Callable[[], None]) -> None:
        dtype, shape, chunks = self.entries[piece.key]
        assert dtype
        if not piece.values.numel():
            return
        origins, sizes = chunks[:, 3 : 3 + len(shape)], chunks[:, 3 + len(shape) :]
        starts = np.maximum(origins, piece.offsets).astype(int)
        lengths = np.minimum(origins + sizes, np.add(piece.offsets, piece.values.shape)).astype(int) - starts
        for index in np.flatnonzero((lengths > 0).all(axis=1)):
            number, position, length = chunks[index, :3].tolist()
            stored = _find_tensor(self._folder / self._files[number], position, length, dtype)
            into = narrowed(piece.values, (starts[index] - piece.offsets).tolist(), lengths[index].tolist())
            stored.read((starts[index] - origins[index]).tolist(), into, advance)

    def read_object(self, key: str, device: torch.device) -> Any:
        """Any tensor in it that was on a GPU goes to `device`."""
        number, position, length = self.entries[key].chunks[0].tolist()
        with _Window(self._folder / self._files[number], position, length) as window:
            saved = io.BytesIO(window.read())

        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=device)

        return torch.load(saved, map_location=place, weights_only=False)


class _Window(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, path: Path, start: int, length: int) -> None:
        self._start, self._length, self._at = start, length, 0
        self._file = path.open("rb", buffering=0)

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._at, os.SEEK_END: self._length}[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer)[: max(self._length - self._at, 0)]
        count = os.preadv(self._file.fileno(), [room], self._start + self._at)
        self._at += count
        return count


class _GeometryUnpickler(pickle.Unpickler):
    """Returns the arguments that torch would rebuild a tensor from, without reading its storage."""

    def find_class(self, module: str, name: str) -> Any:
        return lambda *arguments: arguments

    def persistent_load(self, storage: Any) -> None:
        return None


def _find_tensor(path: Path, position: int, length: int, dtype: torch.dtype) -> StoredTensor:
    """`torch.save` writes a zip archive without compression, with a pickle and the storage as members."""
    with _Window(path, position, length) as window, zipfile.ZipFile(window) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        _, offset, shape, strides, *_ = _GeometryUnpickler(
            io.BytesIO(archive.read(members["data.pkl"]))
        ).load()
        window.seek(members["data/0"].header_offset)
        lengths = _LOCAL_HEADER.unpack(window.read(_LOCAL_HEADER.size))
        start = position + window.tell() + sum(lengths) + offset * dtype.itemsize
    return StoredTensor(path, start, dtype, shape, strides)
