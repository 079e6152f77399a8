"""Finds out what `save_pretrained` would write of a transformers model, without giving it the weights."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from autostage.runtime.checkpoint.models.layout import (
    MODEL_STEM,
    ModelLayout,
    files_written_by,
    whole_tensors,
)
from autostage.runtime.model.stored_dtypes import keeps_stored_dtypes
from autostage.runtime.tensor_io.safetensors_header import read_header
from autostage.runtime.weights.loading import WeightFiles
from autostage.runtime.weights.rearranging import Expression, RecordingTensor

_GENERATION_CONFIG = "generation_config.json"


def add_pretrained(
    layout: ModelLayout,
    model: Any,
    keys: Mapping[str, list[str]],
    tensors: Mapping[str, torch.Tensor],
    weights: WeightFiles | None,
) -> None:
    """Adds the model's configuration, and the tensors that it has under `keys`."""
    dtype = None
    if weights and keeps_stored_dtypes(model):
        layout.dtypes, dtype = _stored_dtypes({name: tensors[name] for name in keys}, weights)
    kept: set[str] = set()

    def save(folder: Path) -> None:
        with _left_as_it_is(model):
            _save_stand_ins(model, folder, keys)
            for config in _configs(model) if dtype else ():
                config.dtype = dtype
            if dtype:
                model.config.save_pretrained(folder)
        for file in folder.glob("model*.safetensors"):
            kept.update(read_header(file))
            file.unlink()

    layout.files |= files_written_by(save) | stored_generation_config(model, weights)
    saved = {key: held for key, held in whole_tensors(keys).items() if key in kept}
    if kept - saved.keys():  # A subclass saves in its own way, which stand-ins cannot follow.
        saved = whole_tensors(keys)
    layout.tensors[MODEL_STEM] = _in_original_format(model, saved, tensors)


def stored_generation_config(model: Any, weights: WeightFiles | None) -> dict[str, bytes]:
    """Returns the file of `Training.weights`, if the model has only the default that `from_config` gives."""
    if not (weights and model.can_generate() and (file := weights.path / _GENERATION_CONFIG).is_file()):
        return {}
    is_default = model.generation_config == type(model.generation_config).from_model_config(model.config)
    return {_GENERATION_CONFIG: file.read_bytes()} if is_default else {}


def _save_stand_ins(model: Any, folder: Path, keys: Mapping[str, list[str]]) -> None:
    """Saves one number for each tensor. The keys that reach the file are those that transformers keeps."""
    tied = {key: stand_in for own in keys.values() for stand_in in [torch.zeros(1)] for key in own}
    with _without_progress_bars():
        try:
            model.save_pretrained(folder, state_dict=dict(tied), save_original_format=False)
        except RuntimeError:  # It refuses a tie that the model does not declare, so both names are saved.
            apart = {key: torch.zeros(1) for key in tied}
            model.save_pretrained(folder, state_dict=apart, save_original_format=False)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    from transformers import logging

    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:  # The environment may overrule it.
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        yield


@contextmanager
def _left_as_it_is(model: Any) -> Iterator[None]:
    """Undoes what saving does to the configuration, and has a base with adapters saved as a base."""
    before = [(vars(config), dict(vars(config))) for config in _configs(model)]
    try:
        with patch.dict(vars(model), _hf_peft_config_loaded=False):
            yield
    finally:
        for attributes, values in before:
            attributes.clear()
            attributes.update(values)


def _configs(model: Any) -> list[Any]:
    inner = (getattr(model.config, name, None) for name in model.config.sub_configs)
    return [model.config, *(config for config in inner if config is not None)]


def _in_original_format(
    model: Any, saved: dict[str, Expression], tensors: Mapping[str, torch.Tensor]
) -> dict[str, Expression]:
    """Undoes the renaming and fusing that transformers does as it loads."""
    from transformers.core_model_loading import revert_weight_conversion

    state = {key: RecordingTensor(tensors[held["tensor"]], held) for key, held in saved.items()}
    with suppress(NotImplementedError):  # transformers also loads a model under its own names.
        return {key: tensor.expression for key, tensor in revert_weight_conversion(model, state).items()}
    return saved


def _stored_dtypes(
    tensors: Mapping[str, torch.Tensor], weights: WeightFiles
) -> tuple[dict[str, torch.dtype], torch.dtype | None]:
    """Returns each floating tensor's dtype in the files, and the commonest, which a new layer gets too."""
    sizes = Counter[torch.dtype]()
    for stored in weights.stored.values():
        sizes[stored.dtype] += torch.Size(stored.shape).numel() * stored.dtype.is_floating_point
    usual = sizes.most_common(1)[0][0]
    if usual not in (torch.bfloat16, torch.float16):
        return {}, None
    floating = [name for name, tensor in tensors.items() if tensor.is_floating_point()]
    return {
        name: weights.stored[weights.keys[name]].dtype if name in weights.keys else usual for name in floating
    }, usual
