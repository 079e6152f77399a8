"""Writes the trained model as safetensors under its own `state_dict` names, stage by stage."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file

from autostage.runtime.model.hollow import is_pretrained
from autostage.runtime.model.weights import INDEX_FILE, state_names
from autostage.runtime.parallel.share import Share
from autostage.runtime.storage.folder import OutputFolder, sync
from autostage.runtime.storage.pieces import assemble, saved_names
from autostage.runtime.training import Training
from autostage.runtime.user_code import blame_user

_FILE_BYTES = 2 * 2**30


def write_model(folder: OutputFolder, model: torch.nn.Module, share: Share, training: Training) -> None:
    """Every rank calls this. `model/` appears only once it is complete."""
    partial = folder.partial(folder.root, "model")
    _write_stage(partial, model, share)
    dist.barrier(share.groups.host)
    if share.groups.rank == 0:
        _name_files(partial)
        _write_configuration(partial, model)
        if training.on_save:
            with blame_user("Training.on_save"):
                training.on_save(partial)
        for path in partial.iterdir():
            sync(path)
        folder.check_owner()
        replaced = folder.partial(folder.root, "model.old")
        if folder.model.exists():
            folder.model.rename(replaced)
        partial.rename(folder.model)
        shutil.rmtree(replaced, ignore_errors=True)


def _write_stage(partial: Path, model: torch.nn.Module, share: Share) -> None:
    keys, groups = state_names(model), share.groups
    names = [name for name in saved_names(share) if name in keys]
    pending: dict[str, torch.Tensor] = {}
    for index, name in enumerate(names):
        whole = assemble(share, name, share.tensors[name])
        if not groups.leads_stage:
            continue
        # A tied weight goes under each of its names, so that a strict load_state_dict takes the files.
        for copy, key in enumerate(keys[name]):
            pending[key] = whole.to("cpu", copy=copy > 0).contiguous()
        if name == names[-1] or sum(tensor.nbytes for tensor in pending.values()) >= _FILE_BYTES:
            partial.mkdir(exist_ok=True)
            path = partial / f"{groups.stage:05d}-{index:06d}.safetensors"
            save_file(pending, path, {"format": "pt"})
            path.chmod(0o644)  # safetensors leaves the mode of a temporary file
            pending = {}


def _name_files(folder: Path) -> None:
    """The layout that `from_pretrained` reads."""
    files = sorted(folder.glob("*.safetensors"))
    if len(files) == 1:
        files[0].rename(folder / "model.safetensors")
        return
    weight_map, total = {}, 0
    for number, file in enumerate(files, 1):
        named = file.rename(folder / f"model-{number:05d}-of-{len(files):05d}.safetensors")
        with safe_open(named, "pt") as tensors:
            weight_map.update(dict.fromkeys(tensors.keys(), named.name))
        total += named.stat().st_size
    (folder / INDEX_FILE).write_text(
        json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2)
    )


def _write_configuration(folder: Path, model: Any) -> None:
    if is_pretrained(model):
        model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
        model.config.dtype = next(model.parameters()).dtype
        model.config.save_pretrained(folder)
