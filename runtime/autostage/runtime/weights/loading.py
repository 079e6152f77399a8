"""Reads `Training.weights` piece by piece."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autostage.api.errors import UserError
from autostage.runtime.model.deferred_init import state_tensors
from autostage.runtime.tensor_io.files import StoredTensor
from autostage.runtime.tensor_io.pieces import TensorPiece
from autostage.runtime.tensor_io.safetensors_header import read_header
from autostage.runtime.user_code import plain_values
from autostage.runtime.user_code.frames import blame_user
from autostage.runtime.weights import extra_state
from autostage.runtime.weights.extra_state import EXTRA_STATE_FILE, EXTRA_STATE_VERSION, is_dense
from autostage.runtime.weights.pretrained import (
    ConvertedTensor,
    can_convert,
    convert,
    forget_converted_values,
)

INDEX_FILE = "model.safetensors.index.json"
_PROBED_TENSORS, _PROBED_BYTES = 256, 256


def state_names(model: nn.Module) -> dict[str, list[str]]:
    """The `state_dict` keys of each dense parameter and persistent buffer, under our name for it."""
    names = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    keys, extra = dict[str, list[str]](), extra_state.modules_with_extra_state(model)
    for key, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in names and is_dense(tensor) and key not in extra:
            keys.setdefault(names[id(tensor)], []).append(key)
    return keys


def computed_keys(model: nn.Module) -> list[str]:
    """The `state_dict` keys whose values a hook or an override makes, as by casting or fusing weights."""
    own, extra = set(map(id, state_tensors(model).values())), extra_state.modules_with_extra_state(model)
    state = model.state_dict(keep_vars=True)
    return [key for key, value in state.items() if id(value) not in own and key not in extra]


def read_state_dict(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads all of a saved model, for `load_state_dict`."""
    return {key: _whole(tensor) for key, tensor in _stored(Path(path)).items()} | _other_entries(Path(path))


def probe_files(path: str | os.PathLike[str]) -> str:
    """A digest of the stored tensors' names and shapes, and of the first bytes of a few."""
    stored = sorted(_stored(Path(path)).items())
    digest = hashlib.sha256(repr([(key, list(tensor.shape)) for key, tensor in stored]).encode())
    for _, tensor in stored[:: len(stored) // _PROBED_TENSORS + 1]:
        with tensor.path.open("rb", buffering=0) as file:
            size = min(math.prod(tensor.shape) * tensor.dtype.itemsize, _PROBED_BYTES)
            digest.update(os.pread(file.fileno(), size, tensor.position))
    return digest.hexdigest()[:32]


def with_stored_state(
    factory: Callable[[], nn.Module], path: str | os.PathLike[str]
) -> Callable[[], nn.Module]:
    """Wraps a factory so that it loads what `Training.weights` holds beside plain weights and buffers.

    Those are filled in piece by piece later. The rest can change what a model computes, and so its trace.
    """

    def build() -> nn.Module:
        model = factory()
        if not isinstance(model, nn.Module) or any(map(nn.parameter.is_lazy, model.parameters())):
            return model
        if computed_keys(model):  # Only the model's own hooks can undo what they did in saving.
            with blame_user("loading Training.weights"):
                model.load_state_dict(read_state_dict(path), strict=False)
        elif wanted := [*extra_state.modules_with_extra_state(model), *extra_state.sparse_buffers(model)]:
            stored, others, entries = _stored(Path(path)), _other_entries(Path(path)), {}
            for key in wanted:
                spellings = _spellings(key, getattr(model, "base_model_prefix", ""))
                if found := next((spelt for spelt in spellings if spelt in stored or spelt in others), None):
                    entries[key] = _whole(stored[found]) if found in stored else others[found]
            extra_state.restore(model, entries)
        return model

    return build


def model_identity(model: nn.Module) -> str:
    """Returns a digest of the model's names, shapes and layer types. Take it before the model is sharded."""
    shapes = [
        (key, tuple(value.shape)) for key, value in model.state_dict().items() if torch.is_tensor(value)
    ]
    layers = [(name, type(module).__name__) for name, module in model.named_modules()]
    return hashlib.sha256(repr((shapes, layers)).encode()).hexdigest()[:32]


class WeightFiles:
    """Matches the tensors in safetensors files to a model's, reading only the headers."""

    def __init__(
        self, path: str | os.PathLike[str], model: nn.Module, advance: Callable[[], None] = lambda: None
    ) -> None:
        self._advance = advance
        stored = _stored(Path(path))
        tensors, prefix = state_tensors(model), getattr(model, "base_model_prefix", "")
        self._sources: dict[str, StoredTensor | ConvertedTensor] = {}
        self.missing: list[str] = []
        # `with_stored_state` has loaded these.
        loaded = *extra_state.modules_with_extra_state(model), *extra_state.sparse_buffers(model)
        matched = stored.keys() & {*loaded, *computed_keys(model)}
        for name, keys in state_names(model).items():
            found = [spelt for key in keys for spelt in _spellings(key, prefix) if spelt in stored]
            if not found:
                self.missing.append(name)
                continue
            file, shape = stored[found[0]].path, stored[found[0]].shape
            if shape != list(tensors[name].shape):
                raise UserError(
                    f"Training.weights: {found[0]} has shape {shape} in {file.name}, but the model's "
                    f"is {list(tensors[name].shape)}; build the model with the sizes it was saved with",
                    "InvalidWeights",
                )
            self._sources[name] = stored[found[0]]
            matched.update(found)
        self.unused = sorted(stored.keys() - matched)
        if self.missing and self.unused and can_convert(Path(path), model):
            with blame_user("reading Training.weights"):
                converted = convert(stored, model)
            found = [n for n in self.missing if n in converted and converted[n].shape == tensors[n].shape]
            self._sources.update((name, converted[name]) for name in found)
            self.missing = [name for name in self.missing if name not in found]
            if found:
                self.unused = []
                return
        # A new head is usual. A large part that is both missing and left over has another name.
        lacking = sum(tensors[name].numel() for name in self.missing)
        left_over = sum(math.prod(stored[key].shape) for key in self.unused)
        if not matched or min(lacking, left_over) > sum(t.numel() for t in tensors.values()) / 4:
            raise UserError(
                f"Training.weights: {path} holds {_some(self.unused)}, where the model's state_dict has "
                f"{_some(self.missing)}; rename them, or load the weights inside Training.model",
                "InvalidWeights",
            )

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def read_into(self, pieces: list[TensorPiece]) -> None:
        """Fills the pieces from the files. The pieces' keys are the model's names."""
        try:
            for piece in pieces:
                if piece.key in self._sources:
                    self._sources[piece.key].read(piece.offsets, piece.values, self._advance)
        except OSError as error:
            raise UserError(f"Training.weights cannot be read: {error}", "InvalidWeights") from error
        forget_converted_values()

    def notes(self) -> list[str]:
        notes = []
        if self.missing:
            notes.append(
                f"Not in Training.weights, so left as the model initialises them: {_some(self.missing)}."
            )
        if self.missing and self.unused:
            notes.append(f"In Training.weights but not in the model: {_some(self.unused)}.")
        return notes


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _spellings(key: str, prefix: str) -> list[str]:
    """Returns the keys under which a file may hold this tensor.

    Hugging Face files may lack the base model's prefix, or predate a rename; PEFT wraps modules.
    """
    plain = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
    old = plain.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    forms = [
        form for name in (plain, old) for form in (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}")
    ]
    return [key, *forms]


def _stored(path: Path) -> dict[str, StoredTensor]:
    return {key: tensor for file in _files(path) for key, tensor in _header(file).items()}


def _whole(stored: StoredTensor) -> torch.Tensor:
    """Reads a whole tensor. It uses no torch op, so that a deferred build takes it for a constant."""
    with stored.path.open("rb") as file:
        file.seek(stored.position)
        file.readinto(raw := bytearray(math.prod(stored.shape) * stored.dtype.itemsize))
    flat = torch.frombuffer(raw, dtype=stored.dtype) if raw else torch.empty(0, dtype=stored.dtype)
    return flat.view(tuple(stored.shape))


def _other_entries(path: Path) -> dict[str, Any]:
    beside = path.is_file() and path.name == "model.safetensors"
    file = path.with_name(EXTRA_STATE_FILE) if beside else path / EXTRA_STATE_FILE
    if not file.is_file():
        return {}
    try:
        document = json.loads(file.read_bytes())
        if (version := document["version"]) != EXTRA_STATE_VERSION:
            raise ValueError(f"it has format version {version}, and this release reads {EXTRA_STATE_VERSION}")
        return {key: plain_values.from_json(value) for key, value in document["entries"].items()}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Training.weights: {file} cannot be read: {error}", "InvalidWeights") from error


def _files(path: Path) -> list[Path]:
    if (path / INDEX_FILE).is_file():
        try:
            names = set(json.loads((path / INDEX_FILE).read_text())["weight_map"].values())
        except (ValueError, KeyError) as error:
            raise UserError(f"Training.weights: {path / INDEX_FILE} is damaged", "InvalidWeights") from error
        return [path / name for name in sorted(names)]
    files = [path] if path.is_file() else sorted(path.glob("*.safetensors"))
    if not files:
        raise UserError(f"Training.weights: there is no safetensors file at {path}", "InvalidWeights")
    # The weights of a missing file would pass for new layers, and stay random.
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
