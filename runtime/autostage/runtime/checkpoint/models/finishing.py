"""Completes a model's folder in one process, once the tensors are in it."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autostage.runtime.checkpoint.models.adapters import adapter_tensors
from autostage.runtime.checkpoint.models.layout import MODEL_STEM, UNFINISHED_STEM, ModelLayout, whole_tensors
from autostage.runtime.checkpoint.models.shards import write_alone
from autostage.runtime.model.deferred_init import state_tensors
from autostage.runtime.model.with_reference import saved_part
from autostage.runtime.tensor_io.safetensors_header import read_header
from autostage.runtime.user_code import plain_values
from autostage.runtime.user_code.frames import blame_user
from autostage.runtime.weights import extra_state
from autostage.runtime.weights.extra_state import EXTRA_STATE_FILE, EXTRA_STATE_VERSION, is_dense
from autostage.runtime.weights.loading import computed_keys
from autostage.runtime.weights.random_init import build_exact_deferred
from autostage.runtime.weights.stored_files import read_whole


def run_model_code(
    folder: Path,
    layout: ModelLayout,
    factory: Callable[[], nn.Module],
    seed: int,
    entries: dict[str, Any],
    advance: Callable[[], None],
) -> dict[str, Any]:
    """Replaces the unfinished files with what the model's hooks, or peft, make of their tensors.

    Those are all in host memory at once. It takes and returns the entries for `write_other_files`.
    """
    whole = build_exact_deferred(factory, seed, advance).model
    model, tensors, read = saved_part(whole), state_tensors(whole), {}
    for file in folder.glob(f"{UNFINISHED_STEM}*.safetensors*"):
        for name, stored in read_header(file).items() if file.suffix == ".safetensors" else ():
            read[name] = read_whole(stored)
            advance()
        file.unlink()
    for name, values in read.items():
        if name in tensors:
            tensors[name].data = values
        else:
            path, _, leaf = name.rpartition(".")
            whole.get_submodule(path).register_buffer(leaf, values)
    extra_state.restore(model, plain_values.loads(plain_values.dumps(entries)))
    with blame_user("the model's state_dict"), torch.no_grad():
        state = model.state_dict()
        if computed_keys(model):
            entries = {key: value for key, value in state.items() if not is_dense(value)}
            stems = {MODEL_STEM: {key: value for key, value in state.items() if is_dense(value)}}
        else:
            carried = {key: read[name] for name, keys in layout.base_keys.items() for key in keys}
            stems = {stem: carried | saved for stem, saved in adapter_tensors(model.eval(), state).items()}
    for stem, saved in stems.items():
        plain = replace(
            layout, tensors={stem: whole_tensors({key: [key] for key in saved})}, state_keys={}, dtypes={}
        )
        like = {key: torch.empty_like(tensor, device="meta") for key, tensor in saved.items()}
        write_alone(folder, plain, like, lambda key, saved=saved: saved[key].detach().cpu(), advance)  # type: ignore[misc]
    return entries


def write_other_files(folder: Path, files: dict[str, bytes], entries: dict[str, Any]) -> None:
    """Writes a layout's files, and the `state_dict` entries that safetensors files do not take."""
    if entries:
        others = {key: plain_values.to_json(value) for key, value in entries.items()}
        (folder / EXTRA_STATE_FILE).write_text(
            json.dumps({"version": EXTRA_STATE_VERSION, "entries": others})
        )
    for name, content in files.items():
        if not (file := folder / name).resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"{name} lies outside the model's folder")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
