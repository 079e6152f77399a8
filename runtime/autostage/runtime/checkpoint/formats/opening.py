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


def open_reader(path: Path, checkpoint: CheckpointManifest) -> CheckpointReader:
    return Version1Reader(path) if checkpoint.version == 1 else Version2Reader(path, checkpoint.index_sha256)


def read_checkpoint(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns everything in a checkpoint, as whole tensors on the host, for use outside a run.

    Frozen weights that it leaves out are only listed, under `omitted`.
    """
    path, state = Path(folder), dict[str, Any]()
    try:
        reader = open_reader(path, read_manifest(path))
        for key, entry in reader.entries.items():
            state[key] = (
                reader.read_whole(key) if entry.dtype else reader.read_object(key, torch.device("cpu"))
            )
        if damage := reader.damage(reader.evidence(0, 1, lambda: None)):
            raise ValueError(damage)
    except (OSError, ValueError) as error:
        raise UserError(f"the checkpoint {path} cannot be read: {error}", "CheckpointDamaged") from error
    return state
