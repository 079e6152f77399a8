"""Opens a checkpoint of any released version."""

import os
from pathlib import Path
from typing import Any

import torch

from autostage.api.errors import UserError
from autostage.runtime.checkpoint.formats.reader import CheckpointReader
from autostage.runtime.checkpoint.formats.version_1 import Version1Reader
from autostage.runtime.checkpoint.formats.version_2 import Version2Reader
from autostage.runtime.output.checkpoints import CheckpointManifest, read_manifest
from autostage.runtime.tensor_io.pieces import TensorPiece


def open_reader(path: Path, checkpoint: CheckpointManifest) -> CheckpointReader:
    return Version1Reader(path) if checkpoint.version == 1 else Version2Reader(path, checkpoint.index_sha256)


def read_checkpoint(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns everything in a checkpoint, as whole tensors on the host, for use outside a run."""
    path, state = Path(folder), dict[str, Any]()
    try:
        reader = open_reader(path, read_manifest(path))
        for key, (dtype, shape, _) in reader.entries.items():
            if dtype is None:
                state[key] = reader.read_object(key, torch.device("cpu"))
            else:
                state[key] = torch.empty(shape, dtype=dtype)
                reader.read(TensorPiece.whole(key, state[key]), lambda: None)
        if damage := reader.damage(reader.evidence(0, 1, lambda: None)):
            raise ValueError(damage)
    except (OSError, ValueError) as error:
        raise UserError(f"the checkpoint {path} cannot be read: {error}", "CheckpointDamaged") from error
    return state
