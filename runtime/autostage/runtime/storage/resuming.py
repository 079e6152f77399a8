"""The checkpoint that a gang goes on from."""

import pickle
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from autostage.api.errors import UserError
from autostage.api.job import TrainingSettings
from autostage.runtime.parallel.groups import Groups
from autostage.runtime.parallel.share import Share
from autostage.runtime.shards.copies import Holdings
from autostage.runtime.shards.pieces import Piece, whole_shape
from autostage.runtime.shards.progress import SharedProgress
from autostage.runtime.storage.checkpoints import Checkpoint
from autostage.runtime.storage.dcp_format import Reader
from autostage.runtime.user_code import summary


@dataclass
class SavedRun:
    """Every rank makes the same calls."""

    path: Path
    checkpoint: Checkpoint
    reader: Reader
    groups: Groups
    progress: SharedProgress

    @classmethod
    def open(
        cls, find: Callable[[], tuple[Path, Checkpoint] | None], groups: Groups, progress: SharedProgress
    ) -> "SavedRun | None":
        """Only rank 0 calls `find` and reads the metadata."""
        opened: list[tuple[Path, Checkpoint, Reader] | None] = [None]
        with progress.shared():
            if groups.rank == 0 and (found := find()):
                with _reading(found[0]):
                    opened = [(*found, Reader(found[0]))]
        dist.broadcast_object_list(opened, group=groups.host, group_src=0)
        return cls(*opened[0], groups, progress) if opened[0] else None

    def __contains__(self, name: str) -> bool:
        return f"model/{name}" in self.reader.entries

    def check_model(self, identity: str) -> None:
        if self.checkpoint.model != identity:
            kind = self.checkpoint.model_class
            raise self._mismatch(f"is of a different model (a {kind} with other layers or sizes)")

    def check_run(self, fresh: Checkpoint, settings: TrainingSettings) -> None:
        stored = self.checkpoint
        self.check_model(fresh.model)
        if stored.optimizer_class != fresh.optimizer_class:
            raise self._mismatch(
                f"holds the state of {stored.optimizer_class}, not of {fresh.optimizer_class}"
            )
        if stored.seed != fresh.seed:
            raise self._mismatch(f"was trained with seed {stored.seed}, not {fresh.seed}")
        if stored.step > settings.steps:
            raise self._mismatch(f"is already past training.steps ({settings.steps})")

    def load_weights(self, share: Share) -> None:
        holdings = Holdings(share)
        for name, tensor in share.tensors.items():
            if name not in self:
                continue
            dtype, shape, _ = self.reader.entries[f"model/{name}"]
            # A buffer may be a cache that has grown, or a view that cannot be written to.
            if not isinstance(tensor, nn.Parameter):
                shape = tuple(tensor.shape) if shape == whole_shape(share, name) else shape
                if (shape, dtype) != (tensor.shape, tensor.dtype) or not tensor.is_contiguous():
                    tensor.data = torch.empty(shape, dtype=dtype, device=tensor.device)
            holdings.add(name, f"model/{name}", tensor)
        self.load(holdings)

    def load(self, holdings: Holdings) -> None:
        holdings.load(self._read, self.progress)

    def read_objects(self, keys: Iterable[str]) -> dict[str, Any]:
        objects = {}
        with self.progress.shared(), _reading(self.path):
            for key in keys:
                objects[key] = self.reader.read_object(key, self.groups.device)
                self.progress.advance()
        return objects

    def read_everywhere(self, key: str) -> torch.Tensor:
        dtype, shape, _ = self.reader.entries[key]
        tensor = torch.empty(shape, dtype=dtype)
        with self.progress.shared():
            self._read([] if self.groups.rank else [Piece.whole(key, tensor)])
        dist.broadcast(tensor, group=self.groups.host, group_src=0)
        return tensor

    def _read(self, pieces: list[Piece]) -> None:
        with _reading(self.path):
            for piece in pieces:
                self.reader.read(piece, self.progress.advance)

    def _mismatch(self, problem: str) -> UserError:
        return UserError(
            f"the checkpoint {self.path} {problem}; choose another output folder", "CheckpointMismatch"
        )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
        raise UserError(
            f"the checkpoint {path} cannot be read: {summary(error)}; if the volume is sound, "
            "remove that folder to resume from the one before",
            "CheckpointFailed",
        ) from error
