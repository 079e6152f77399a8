"""Version 1, which is only read: the files of `torch.distributed.checkpoint`.

`.metadata` is a pickle that lists chunks, each of them a `torch.save`: a zip archive without compression,
whose members are a pickle and the storages. No pickle is run; see `inert_pickle`.
"""

import io
import os
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from autostage.runtime.checkpoint.formats import inert_pickle
from autostage.runtime.checkpoint.formats.inert_pickle import PickledCall
from autostage.runtime.checkpoint.formats.lr_scheduler import NESTED, plain_scheduler_state
from autostage.runtime.checkpoint.formats.reader import VALUES, CheckpointReader, IndexEntry
from autostage.runtime.tensor_io.files import StoredTensor
from autostage.runtime.tensor_io.pieces import TensorPiece
from autostage.runtime.user_code.plain_values import dtype_named
from autostage.runtime.weights.extra_state import extra_state_key

_METADATA = ".metadata"
_LOCAL_HEADER = struct.Struct("<26xHH")
"""A zip member's header. It ends with the lengths of the two fields that come before the data."""


class Version1Reader(CheckpointReader):
    """Reads a checkpoint that `torch.distributed.checkpoint` wrote, without running its pickles."""

    def __init__(self, folder: Path) -> None:
        self.entries, self._checked = {}, False
        with _as_damage(_METADATA):
            metadata = inert_pickle.read(io.BytesIO((folder / _METADATA).read_bytes())).state
            places = {
                (index.state["fqn"], _size(index.state.get("offset"))): place.state
                for index, place in metadata["storage_data"].items()
            }
            names = sorted({place["relative_path"] for place in places.values()})
            self.files = [folder / Path(name).name for name in names]
            numbers = {name: number for number, name in enumerate(names)}

            def row(key: str, offsets: tuple[int, ...] = (), sizes: tuple[int, ...] = ()) -> list[int]:
                place = places[key, offsets]
                return [numbers[place["relative_path"]], place["offset"], place["length"], *offsets, *sizes]

            for key, entry in metadata["state_dict_metadata"].items():
                if entry.name == "BytesStorageMetadata":
                    self.entries[key] = IndexEntry(None, (), np.array([row(key)], int))
                    continue
                chunks = [chunk.state for chunk in entry.state["chunks"]]
                rows = np.array([row(key, _size(c["offsets"]), _size(c["sizes"])) for c in chunks], int)
                dtype = dtype_named(entry.state["properties"].state[0].name)
                self.entries[key] = IndexEntry(dtype, _size(entry.state["size"]), rows)

    def read(self, piece: TensorPiece, advance: Callable[[], None]) -> None:
        dtype = self.entries[piece.key].dtype
        assert dtype
        for part in self.overlaps(piece):
            with _as_damage(piece.key):
                stored = _find_tensor(part.file, part.position, part.length, dtype)
                stored.read(part.in_chunk, part.into, advance)

    def read_object(self, key: str, device: torch.device) -> Any:
        number, position, length = self.entries[key].chunks[0, :3].tolist()
        with _as_damage(key), _archive(self.files[number], position, length) as (archive, members, _):
            read = inert_pickle.read(io.BytesIO(archive.read(members["data.pkl"])))
            value = inert_pickle.to_value(
                read, lambda held: archive.read(members[f"data/{held[2]}"]), device, _refuse
            )
            return _values(value.numpy().tobytes(), device) if key == VALUES else value[0]

    def evidence(self, rank: int, ranks: int, advance: Callable[[], None]) -> torch.Tensor:
        """Counts each file's chunks that fail their CRC.

        A CRC needs the whole chunk, so the ranks divide the chunks among them and read them once more.
        """
        failures = torch.zeros(len(self.files), dtype=torch.int64)
        chunks = [row for entry in self.entries.values() for row in entry.chunks[:, :3].tolist()]
        for number, position, length in () if self._checked else chunks[rank::ranks]:
            try:
                with _as_damage("a chunk"), _archive(self.files[number], position, length) as (archive, *_):
                    failures[number] += archive.testzip() is not None
            except ValueError:
                failures[number] += 1
            advance()
        self._checked = True
        return failures

    def damage(self, evidence: torch.Tensor) -> str | None:
        damaged = [file for file, failures in zip(self.files, evidence.tolist(), strict=True) if failures]
        return f"{damaged[0].name} does not match its checksums" if damaged else None


def _values(pickled: bytes, device: torch.device) -> dict[str, Any]:
    """Converts version 1's Python values to the form that `PythonValues` loads."""

    def load(stored: bytes, unknown: Callable[[PickledCall], Any] = _refuse) -> Any:
        return inert_pickle.to_value(inert_pickle.read(io.BytesIO(stored)), _refuse, device, unknown)

    def in_schedule(call: PickledCall) -> Any:
        """The entrypoint makes functions and the like again. Of an inner scheduler only the state counts."""
        if isinstance(call.state, dict) and "last_epoch" in call.state:
            state = {key: item for key, item in call.state.items() if key != "optimizer"}
            return {NESTED: inert_pickle.to_value(state, _refuse, device, in_schedule)}
        return _refuse

    initial, schedule, changed = load(pickled)
    return {
        "initial_schedule": plain_scheduler_state(load(initial, in_schedule)),
        "schedule": plain_scheduler_state(load(schedule, in_schedule)),
        "changed": {key: load(value) for key, value in changed.items() if key[1] is not None},
        "extra": {extra_state_key(key[0]): load(value) for key, value in changed.items() if key[1] is None},
    }


def _refuse(call: Any) -> Any:
    raise ValueError(f"a pickle in it would run {call.module}.{call.name}")


def _size(call: PickledCall | None) -> tuple[int, ...]:
    return tuple(map(int, call.arguments[0])) if call else ()


@contextmanager
def _as_damage(what: str) -> Iterator[None]:
    """Turns any error from a damaged or foreign pickle into the ValueError that reports damage."""
    try:
        yield
    except (OSError, ValueError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{what} is not what a checkpoint holds") from error


class _Window(io.RawIOBase):
    """A byte range of a file, presented as a file of its own."""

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
        room = memoryview(buffer)[: max(self._length - self._at, 0) if self._at >= 0 else 0]
        count = os.preadv(self._file.fileno(), [room], self._start + max(self._at, 0))
        self._at += count
        return count


@contextmanager
def _archive(
    path: Path, position: int, length: int
) -> Iterator[tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo], _Window]]:
    with _Window(path, position, length) as window, zipfile.ZipFile(window) as archive:
        yield archive, {info.filename.partition("/")[2]: info for info in archive.infolist()}, window


def _find_tensor(path: Path, position: int, length: int, dtype: torch.dtype) -> StoredTensor:
    with _archive(path, position, length) as (archive, members, window):
        rebuild = inert_pickle.read(io.BytesIO(archive.read(members["data.pkl"])))
        _, offset, shape, strides, *_ = rebuild.arguments
        window.seek(members["data/0"].header_offset)
        lengths = _LOCAL_HEADER.unpack(window.read(_LOCAL_HEADER.size))
        start = position + window.tell() + sum(lengths) + offset * dtype.itemsize
    return StoredTensor(path, start, dtype, shape, strides)
