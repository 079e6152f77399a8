"""Reads `Training.weights` piece by piece."""

import hashlib
import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autostage.api.errors import UserError
from autostage.runtime.model.deferred_init import state_tensors
from autostage.runtime.model.with_reference import saved_part
from autostage.runtime.tensor_io.files import StoredTensor
from autostage.runtime.tensor_io.pieces import TensorPiece
from autostage.runtime.user_code.frames import blame_user
from autostage.runtime.weights import extra_state, peft_models
from autostage.runtime.weights.extra_state import is_dense
from autostage.runtime.weights.peft_models import base_key, base_of
from autostage.runtime.weights.pretrained import (
    ConvertedTensor,
    can_convert,
    convert,
    forget_converted_values,
    lazily,
)
from autostage.runtime.weights.stored_files import other_entries, read_tensors, read_whole, stored_tensors

Source = StoredTensor | ConvertedTensor
_PROBED_TENSORS, _PROBED_BYTES = 256, 256
_PRELOADED = "_autostage_preloaded"
"""A base's attribute, with the keys that were read inside the factory; see `_preload`."""


def state_names(model: nn.Module) -> dict[str, list[str]]:
    """The `state_dict` keys of each dense parameter and persistent buffer, under our name for it."""
    names = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    keys, extra = dict[str, list[str]](), extra_state.modules_with_extra_state(model)
    for key, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in names and is_dense(tensor) and key not in extra:
            keys.setdefault(names[id(tensor)], []).append(key)
    return keys


def names_within(model: nn.Module, part: nn.Module) -> dict[str, str]:
    """Maps the names of a submodule's tensors to those that the whole model has for them."""
    names = {id(tensor): name for name, tensor in state_tensors(model).items()}
    return {name: names[id(tensor)] for name, tensor in state_tensors(part).items()}


def computed_keys(model: nn.Module) -> list[str]:
    """The `state_dict` keys whose values a hook or an override makes, as by casting or fusing weights."""
    own, extra = set(map(id, state_tensors(model).values())), extra_state.modules_with_extra_state(model)
    state = model.state_dict(keep_vars=True)
    return [key for key, value in state.items() if id(value) not in own and key not in extra]


def read_state_dict(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads all of a saved model, for `load_state_dict`."""
    return read_tensors(Path(path)) | other_entries(Path(path))


def probe_files(path: str | os.PathLike[str]) -> str:
    """A digest of the stored tensors' names and shapes, and of the first bytes of a few."""
    stored = sorted(stored_tensors(Path(path)).items())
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
        with peft_models.before_base_is_needed(partial(_preload, Path(path))):
            model = factory()
        if isinstance(model, nn.Module) and not any(map(nn.parameter.is_lazy, model.parameters())):
            for part in _loaded_parts(model):
                _load_other_state(Path(path), part)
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
        self,
        path: str | os.PathLike[str],
        model: nn.Module,
        advance: Callable[[], None] = lambda: None,
        to_compare: bool = False,
    ) -> None:
        """With `to_compare`, it only finds the tensors that the files hold too, and refuses no mismatch."""
        self.path, self._advance, self._to_compare = Path(path), advance, to_compare
        self.stored = stored_tensors(self.path)
        self.sources: dict[str, Source] = {}
        self.missing: list[str] = []
        self.unused = sorted(self.stored)
        for part in _loaded_parts(model):
            (sources, missing), names = self._match(part), names_within(model, part)
            self.sources |= {names[name]: source for name, source in sources.items()}
            self.missing += [names[name] for name in missing]
        by_identity = {id(tensor): key for key, tensor in self.stored.items()}
        self.keys = {name: by_identity[id(s)] for name, s in self.sources.items() if id(s) in by_identity}
        """The stored key of each tensor that needs no conversion."""

    def __contains__(self, name: str) -> bool:
        return name in self.sources

    def read_into(self, pieces: list[TensorPiece]) -> None:
        """Fills the pieces from the files. The pieces' keys are the model's names."""
        read_pieces(self.sources, pieces, self._advance)

    def notes(self) -> list[str]:
        notes = []
        if self.missing:
            notes.append(
                f"Not in Training.weights, so left as the model initialises them: {_some(self.missing)}."
            )
        if self.missing and self.unused:
            notes.append(f"In Training.weights but not in the model: {_some(self.unused)}.")
        return notes

    def _match(self, model: nn.Module) -> tuple[dict[str, Source], list[str]]:
        """Returns the sources of the model's tensors, and the names of those that lack one."""
        stored, tensors, keys = self.stored, state_tensors(model), state_names(model)
        in_base = {name: [key for k in own if (key := base_key(model, k))] for name, own in keys.items()}
        prefix, sources, own_keys = getattr(model, "base_model_prefix", ""), dict[str, Source](), set()
        # `with_stored_state` has loaded these.
        loaded = *extra_state.modules_with_extra_state(model), *extra_state.sparse_buffers(model)
        matched = stored.keys() & {*loaded, *computed_keys(model)}
        for name, own in keys.items():
            exact = [*own, *(spelt for key in own for spelt in peft_models.adapter_file_keys(model, key))]
            spellings = [*exact, *(spelt for key in in_base[name] for spelt in _spellings(key, prefix))]
            found = [spelt for spelt in spellings if spelt in stored]
            if found and self._fits(found[0], tensors[name]):
                sources[name] = stored[found[0]]
                matched.update(found)
                own_keys |= {name} if found[0] in exact else set()
            elif found:
                stored = {key: tensor for key, tensor in stored.items() if key not in found}
        missing, unused = (
            [n for n in keys if in_base[n] and n not in sources],
            sorted(stored.keys() - matched),
        )
        if missing and unused and can_convert(self.path, base_of(model)):
            with blame_user("reading Training.weights"):
                converted = convert(stored, base_of(model))
            for name in missing:
                result = next((converted[key] for key in in_base[name] if key in converted), None)
                if result is not None and result.shape == tensors[name].shape:
                    sources[name], unused = result, []
            missing = [name for name in missing if name not in sources]
        self.unused = sorted(set(self.unused).intersection(unused))
        if self._to_compare:
            return sources, missing
        # A new head is usual. A large part that is both missing and left over has another name.
        lacking = sum(tensors[name].numel() for name in missing)
        left_over = sum(math.prod(stored[key].shape) for key in unused)
        if not (matched or sources) or min(lacking, left_over) > sum(t.numel() for t in tensors.values()) / 4:
            raise UserError(
                f"Training.weights: {self.path} holds {_some(unused)}, where the model's state_dict has "
                f"{_some(missing)}; rename them, or load the weights inside Training.model",
                "InvalidWeights",
            )
        _follow_base(model, sources, {name: in_base[name] for name in sources.keys() - own_keys})
        return sources, missing

    def _fits(self, key: str, tensor: torch.Tensor) -> bool:
        file, shape = self.stored[key].path, self.stored[key].shape
        if shape != list(tensor.shape) and not self._to_compare:
            raise UserError(
                f"Training.weights: {key} has shape {shape} in {file.name}, but the model's "
                f"is {list(tensor.shape)}; build the model with the sizes it was saved with",
                "InvalidWeights",
            )
        return shape == list(tensor.shape)


def read_pieces(sources: dict[str, Source], pieces: list[TensorPiece], advance: Callable[[], None]) -> None:
    """Fills those of the pieces whose keys have a source."""
    try:
        for piece in pieces:
            if piece.key in sources:
                sources[piece.key].read(piece.offsets, piece.values, advance)
    except OSError as error:
        raise UserError(f"the model's first weights cannot be read: {error}", "InvalidWeights") from error
    forget_converted_values()


def _loaded_parts(model: Any) -> list[nn.Module]:
    """Returns the modules that each take all of `Training.weights`."""
    return [model] if saved_part(model) is model else [model.model, model.reference]


def _load_other_state(path: Path, model: nn.Module) -> None:
    if computed_keys(model):  # Only the model's own hooks can undo what they did in saving.
        with blame_user("loading Training.weights"):
            model.load_state_dict(read_state_dict(path), strict=False)
    elif wanted := [*extra_state.modules_with_extra_state(model), *extra_state.sparse_buffers(model)]:
        stored, others, entries = stored_tensors(path), other_entries(path), {}
        for key in wanted:
            spellings = key, *_spellings(base_key(model, key) or key, getattr(model, "base_model_prefix", ""))
            if found := next((spelt for spelt in spellings if spelt in stored or spelt in others), None):
                entries[key] = read_whole(stored[found]) if found in stored else others[found]
        extra_state.restore(model, entries)


@torch.no_grad()
def _preload(path: Path, base: nn.Module) -> None:
    """Reads the base inside the factory, before an adapter is computed from it or loaded over it."""
    if _PRELOADED in vars(base):
        return
    stored, keys, loaded = stored_tensors(path), [], set()
    for key, tensor in base.state_dict(keep_vars=True).items():
        spellings = _spellings(plain := base_key(base, key) or "", getattr(base, "base_model_prefix", ""))
        found = next((stored[spelt] for spelt in spellings if spelt in stored), None)
        if found and is_dense(tensor) and found.shape == list(tensor.shape):
            tensor.copy_(read_whole(found))
            keys.append(plain)
            loaded.add(id(tensor))
    for tensor, original, derive in peft_models.derived_weights(base):
        if id(original) in loaded:
            tensor.copy_(derive(original))
    vars(base)[_PRELOADED] = keys


def _follow_base(model: nn.Module, sources: dict[str, Source], from_base: dict[str, list[str]]) -> None:
    """Adjusts `sources` for the adapters whose first values depend on the base's.

    `from_base` has the base's keys of the tensors that were found under such a key.
    """
    marks = [vars(module)[_PRELOADED] for module in model.modules() if _PRELOADED in vars(module)]
    preloaded = {key for keys in marks for key in keys}
    for name, keys in from_base.items():
        if preloaded.intersection(keys):
            del sources[name]
        elif peft_models.is_wrapped(name) and peft_models.any_reads_base(model):
            raise UserError(
                f"the model's adapter is computed from {keys[0]}, which Training.weights cannot supply "
                "in time; import peft before the model is built, or load the base inside Training.model",
                "InvalidWeights",
            )
    names = {id(tensor): name for name, tensor in state_tensors(model).items()}
    for tensor, original, derive in () if preloaded else peft_models.derived_weights(model):
        if (source := sources.get(names[id(original)])) is not None:
            sources.setdefault(names[id(tensor)], derive(lazily(source, original.dtype)))


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _spellings(key: str, prefix: str) -> list[str]:
    """Returns the keys under which a file may hold a base's tensor.

    Hugging Face files may lack the base model's prefix, or predate a rename.
    """
    old = key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    return [
        form for name in (key, old) for form in (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}")
    ]
