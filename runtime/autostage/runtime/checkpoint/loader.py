"""Finds the newest checkpoint that is not damaged, and reads it on all ranks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from autostage.api.errors import UserError
from autostage.runtime.checkpoint.formats.opening import open_reader
from autostage.runtime.checkpoint.formats.reader import VALUES, CheckpointReader, OmittedWeight
from autostage.runtime.checkpoint.frozen import FrozenWatch
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.output.checkpoints import (
    CheckpointManifest,
    all_damaged,
    committed,
    read_manifest,
    step_of,
)
from autostage.runtime.output.folder import OutputFolder
from autostage.runtime.tensor_io.pieces import TensorPiece, whole_shape
from autostage.runtime.tensor_io.progress import SharedProgress
from autostage.runtime.tensor_io.replicated import ReplicatedPieces
from autostage.runtime.user_code import plain_values
from autostage.runtime.user_code.frames import summary
from autostage.runtime.weights import extra_state


class DamagedCheckpoint(Exception):
    """A checkpoint failed its checks. All ranks raise it at once, before any has used what it read."""


class _Opened(NamedTuple):
    path: Path
    checkpoint: CheckpointManifest
    reader: CheckpointReader
    values: bytes
    omitted: dict[str, OmittedWeight]


class CheckpointLoader:
    """Reads the newest checkpoint, and falls back to the one before if it proves damaged.

    Every rank must make the same calls. Only rank 0 lists the checkpoints and reads their indexes.
    """

    def __init__(
        self,
        folder: OutputFolder,
        parallel: ParallelContext,
        progress: SharedProgress,
        say: Callable[[str], None],
        step: int | None = None,
    ) -> None:
        """With `step`, it reads that checkpoint or none."""
        self._step = step
        self._folder, self._parallel, self._progress, self._say = folder, parallel, progress, say
        self._damaged: dict[Path, str] = {}
        self._damage: str | None = None
        self._opened: _Opened | None = None
        self.open_newest()

    def open_newest(self) -> bool:
        """Opens the newest checkpoint not known to be damaged. Returns whether it was not open already."""
        found: list[_Opened | UserError | None] = [None]
        with self._progress.shared():
            if self._parallel.rank == 0:
                found = [self._find()]
        dist.broadcast_object_list(found, group=self._parallel.host_group, group_src=0)
        if isinstance(found[0], UserError):
            raise found[0]
        if found[0]:
            self._opened = found[0]
            self.path, self.checkpoint, self.reader, self._values, self.omitted = found[0]
        return found[0] is not None

    @property
    def exists(self) -> bool:
        return self._opened is not None

    def skip_damaged(self, damage: DamagedCheckpoint) -> None:
        self._note_damage(self.path, str(damage))
        self.open_newest()

    def __contains__(self, name: str) -> bool:
        return f"model/{name}" in self.reader.entries or name in self.omitted

    def check_model(self, identity: str) -> None:
        if self.checkpoint.model != identity:
            kind = self.checkpoint.model_class
            raise self._mismatch(f"is of a different model (a {kind} with other layers or sizes)")

    def check_run(self, fresh: CheckpointManifest, steps: int) -> None:
        stored = self.checkpoint
        self.check_model(fresh.model)
        if stored.optimizer_class != fresh.optimizer_class:
            raise self._mismatch(
                f"holds the state of {stored.optimizer_class}, not of {fresh.optimizer_class}"
            )
        if stored.step > steps:
            raise self._mismatch(f"is already past training.steps ({steps})")

    def values(self) -> dict[str, Any]:
        """Returns what `PythonValues.dump` stored."""
        return plain_values.loads(self._values, self._parallel.device)

    def load_extra_state(self, model: nn.Module) -> None:
        extra_state.restore(model, plain_values.loads(self._values)["extra"])

    def load_weights(self, local: LocalState, frozen: FrozenWatch) -> None:
        """Loads the weights and buffers, from an older checkpoint each time that they prove damaged."""
        while True:
            try:
                self.load(self._weights_of(local))
                return frozen.restore(local, self.omitted, self.path)
            except DamagedCheckpoint as damage:
                self.skip_damaged(damage)

    def load(self, replicated: ReplicatedPieces) -> None:
        replicated.load(self._read, self._progress)
        self._verify()

    def read_objects(self, keys: Iterable[str]) -> dict[str, Any]:
        objects = {}
        with self._progress.shared(), self._reading():
            for key in keys:
                objects[key] = self.reader.read_object(key, self._parallel.device)
                self._progress.advance()
        self._verify()
        return objects

    def _weights_of(self, local: LocalState) -> ReplicatedPieces:
        replicated = ReplicatedPieces(local)
        for name, tensor in local.tensors.items():
            if f"model/{name}" not in self.reader.entries or not extra_state.is_dense(tensor):
                continue
            dtype, shape, _ = self.reader.entries[f"model/{name}"]
            # A buffer may be a cache that has grown, or a view that cannot be written to.
            if not isinstance(tensor, nn.Parameter):
                shape = tuple(tensor.shape) if shape == whole_shape(local, name) else shape
                if (shape, dtype) != (tensor.shape, tensor.dtype) or not tensor.is_contiguous():
                    tensor.data = torch.empty(shape, dtype=dtype, device=tensor.device)
            replicated.add(name, f"model/{name}", tensor)
        return replicated

    def _find(self) -> _Opened | UserError | None:
        """Returns None if there is no checkpoint, or none newer than the open one."""
        for path in reversed(committed(self._folder)):
            if path in self._damaged or self._step not in (None, step_of(path)):
                continue
            if self._opened and path == self.path:
                return None
            try:
                checkpoint = read_manifest(path)
                reader = open_reader(path, checkpoint)
                values = reader.read_object(VALUES, self._parallel.device)
                return _Opened(path, checkpoint, reader, plain_values.dumps(values), reader.omitted())
            except UserError as error:
                return error
            except (FileNotFoundError, IsADirectoryError, ValueError) as error:
                self._note_damage(path, str(error))
            except OSError as error:
                return _unreadable(path, error)
        causes = {path: self._damaged[path] for path in sorted(self._damaged, key=step_of)}
        return all_damaged(self._folder, causes) if causes else None

    def _note_damage(self, path: Path, cause: str) -> None:
        self._damaged[path] = cause
        self._say(f"Skipping the damaged checkpoint {path}: {cause}.")

    def _read(self, pieces: list[TensorPiece]) -> None:
        with self._reading():
            for piece in pieces:
                self.reader.read(piece, self._progress.advance)

    def _verify(self) -> None:
        parallel = self._parallel
        with self._progress.shared(), self._reading():
            evidence = self.reader.evidence(parallel.rank, parallel.dims.devices, self._progress.advance)
        causes: list[Any] = [None] * parallel.dims.devices
        dist.all_gather_object(causes, self._damage, parallel.host_group)
        dist.all_reduce(evidence, group=parallel.host_group)
        self._damage = None
        if cause := next(filter(None, causes), None) or self.reader.damage(evidence):
            raise DamagedCheckpoint(cause)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Records damage for `_verify`. An I/O error ends the attempt, since the checkpoint may be sound."""
        try:
            yield
        except ValueError as error:
            self._damage = str(error)
        except OSError as error:
            raise _unreadable(self.path, error) from error

    def _mismatch(self, problem: str) -> UserError:
        return UserError(
            f"the checkpoint {self.path} {problem}; choose another output folder", "CheckpointMismatch"
        )


def _unreadable(path: Path, error: OSError) -> UserError:
    return UserError(
        f"the checkpoint {path} cannot be read: {summary(error)}; if the volume is sound, "
        "move that folder away to resume from the one before",
        "CheckpointFailed",
    )
