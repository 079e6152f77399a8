"""Finds and reads the safetensors files of a saved model."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch

from autostage.api.errors import UserError
from autostage.runtime.tensor_io.files import StoredTensor
from autostage.runtime.tensor_io.safetensors_header import read_header, read_metadata
from autostage.runtime.user_code import plain_values
from autostage.runtime.weights.extra_state import EXTRA_STATE_FILE, EXTRA_STATE_VERSION
from autostage.runtime.weights.peft_models import ADAPTER_CONFIG, ADAPTER_STEM
from autostage.runtime.weights.rearranging import operands, undo

INDEX_FILE = "model.safetensors.index.json"
STATE_KEYS, STATE_KEYS_VERSION = "autostage_state_keys", 1
"""The entry of a file's metadata that relates its keys to the model's `state_dict`, where they differ.

`tensors` has the expression of each such key, and `keys` and `shapes` describe the expressions' operands.
"""
_ADAPTER_FILE = f"{ADAPTER_STEM}.safetensors"


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    """Reads the headers. The keys of an adapter in a subfolder are given as `NAME/KEY`."""
    return {
        _prefix(file, path) + key: tensor for file in _files(path) for key, tensor in _header(file).items()
    }


def read_whole(stored: StoredTensor) -> torch.Tensor:
    """Reads a whole tensor. It uses no torch op, so that a deferred build takes it for a constant."""
    with stored.path.open("rb") as file:
        file.seek(stored.position)
        file.readinto(raw := bytearray(math.prod(stored.shape) * stored.dtype.itemsize))
    flat = torch.frombuffer(raw, dtype=stored.dtype) if raw else torch.empty(0, dtype=stored.dtype)
    return flat.view(tuple(stored.shape))


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Reads all tensors, under the keys that the `state_dict` of the model had when we saved it."""
    state, parts = dict[str, torch.Tensor](), dict[tuple[str, ...], list[Any]]()
    keys, shapes = dict[str, list[str]](), dict[str, list[int]]()
    for file in _files(path):
        header, relation = _header(file), _relation(file)
        keys, shapes = keys | relation["keys"], shapes | relation["shapes"]
        for key, stored in header.items():
            if (expression := relation["tensors"].get(key)) is None:
                state[_prefix(file, path) + key] = read_whole(stored)
            elif "tensor" in expression:
                state |= dict.fromkeys(keys[expression["tensor"]], read_whole(stored))
            else:
                parts.setdefault(tuple(operands(expression)), []).append((expression, stored))
    for names, stored_parts in parts.items():
        read = [(expression, read_whole(stored)) for expression, stored in stored_parts]
        for name, tensor in undo(read, {name: shapes[name] for name in names}).items():
            state |= dict.fromkeys(keys[name], tensor)
    return state


def other_entries(path: Path) -> dict[str, Any]:
    """Reads the entries that are not dense tensors."""
    beside = path.is_file() and path.name == "model.safetensors"
    file = path.with_name(EXTRA_STATE_FILE) if beside else path / EXTRA_STATE_FILE
    if not file.is_file():
        return {}
    try:
        document = json.loads(file.read_bytes())
        _check_version(document, EXTRA_STATE_VERSION)
        return {key: plain_values.from_json(value) for key, value in document["entries"].items()}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Training.weights: {file} cannot be read: {error}", "InvalidWeights") from error


def _relation(file: Path) -> dict[str, Any]:
    try:
        if (text := read_metadata(file).get(STATE_KEYS)) is None:
            return {"tensors": {}, "keys": {}, "shapes": {}}
        _check_version(document := json.loads(text), STATE_KEYS_VERSION)
        return document
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"the metadata of {file} cannot be read: {error}", "InvalidWeights") from error


def _check_version(document: Any, known: int) -> None:
    if (version := document["version"]) != known:
        raise ValueError(f"it has format version {version}, and this release reads {known}")


def _prefix(file: Path, path: Path) -> str:
    return f"{file.parent.name}/" if file.name == _ADAPTER_FILE and file.parent.parent == path else ""


def _files(path: Path) -> list[Path]:
    """Returns the files of the weights, and then those of adapters."""
    if path.is_file():
        return _complete([path], path)
    files = [file for file in sorted(path.glob("*.safetensors")) if file.name != _ADAPTER_FILE]
    if (path / INDEX_FILE).is_file():
        try:
            names = set(json.loads((path / INDEX_FILE).read_text())["weight_map"].values())
        except (ValueError, KeyError) as error:
            raise UserError(f"Training.weights: {path / INDEX_FILE} is damaged", "InvalidWeights") from error
        files = [path / name for name in sorted(names)]
    else:
        _complete(files, path)
    if (path / ADAPTER_CONFIG).is_file() or not files:
        files += sorted(path.glob(f"*/{_ADAPTER_FILE}"))
    if not (files := [*files, *path.glob(_ADAPTER_FILE)]):
        raise UserError(f"Training.weights: there is no safetensors file at {path}", "InvalidWeights")
    return files


def _complete(files: list[Path], path: Path) -> list[Path]:
    """Raises if a numbered file is missing, since its weights would pass for new layers and stay random."""
    for file in files:
        if numbered := re.fullmatch(r"(.*)-\d+-of-(\d{1,5})\.safetensors", file.name):
            stem, count = numbered.groups()
            found = sum(other.name.startswith(f"{stem}-") for other in files)
            if found < int(count):
                raise UserError(
                    f"Training.weights: {file.name} is one of {int(count)} files, and {path} gives "
                    f"{found}; name a folder that holds them all",
                    "InvalidWeights",
                )
    return files


def _header(file: Path) -> dict[str, StoredTensor]:
    try:
        return read_header(file)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Training.weights: {file} cannot be read as safetensors: {error}", "InvalidWeights"
        ) from error
