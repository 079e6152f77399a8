"""Finds out what `save_pretrained` would write of a PEFT model, and what an adapter alone would lose."""

import copy
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from autostage.runtime.checkpoint.models.layout import (
    MODEL_STEM,
    UNFINISHED_STEM,
    ModelLayout,
    files_written_by,
    whole_tensors,
)
from autostage.runtime.checkpoint.models.pretrained import add_pretrained, stored_generation_config
from autostage.runtime.model.deferred_init import is_pretrained
from autostage.runtime.weights.origins import Origins
from autostage.runtime.weights.peft_models import (
    ADAPTER_STEM,
    FILE_PREFIX,
    adapter_configs,
    base_key,
    base_of,
    changes_base,
    is_wrapped,
    is_wrapped_by_transformers,
    main_adapter,
)


def add_adapters(
    layout: ModelLayout, model: Any, tensors: Mapping[str, torch.Tensor], origins: Origins
) -> None:
    """Adds each adapter, and the base itself if no folder has it. `tensors` are the job's, by their names."""
    keys, base = layout.state_keys, base_of(model)
    in_base = {name: [plain for key in own if (plain := base_key(model, key))] for name, own in keys.items()}
    in_base = {name: own for name, own in in_base.items() if own}
    # What `modules_to_save` has replaced is not used again.
    used = [name for name in in_base if not all(".original_module." in key for key in keys[name])]
    if origins.base_name is None:
        if is_pretrained(base):
            add_pretrained(layout, base, in_base, tensors, origins.weights)
        else:
            layout.tensors[MODEL_STEM] = whole_tensors(in_base)
        has_moved = any(map(changes_base, adapter_configs(model).values()))
        used = [name for name in used if _may_differ(tensors[name]) or (has_moved and is_wrapped(name))]
    prefix = FILE_PREFIX if is_wrapped_by_transformers(model) else ""
    layout.base_keys = {name: [prefix + key for key in keys[name]] for name in used}
    layout.files |= files_written_by(lambda folder: _save_configs(model, folder, origins.base_name))
    if is_wrapped_by_transformers(model):
        layout.files |= stored_generation_config(model, origins.weights)

    stand_ins = {name: torch.empty_like(tensors[name], device="meta") for name in keys}
    names = {id(tensor): name for name, tensor in stand_ins.items()}
    state = {key: stand_ins[name] for name, own in keys.items() for key in own}
    adapters = adapter_tensors(model, state, origins.has_new_vocabulary)
    if all(id(tensor) in names for saved in adapters.values() for tensor in saved.values()):
        for stem, saved in adapters.items():
            layout.tensors[stem] = {key: {"tensor": names[id(tensor)]} for key, tensor in saved.items()}
    else:  # Such as a prompt, which its encoder computes.
        taken = {names.get(id(tensor)) for saved in adapters.values() for tensor in saved.values()}
        needed = {name: [name] for name in keys if name not in in_base or name in taken}
        layout.tensors[UNFINISHED_STEM] = whole_tensors(needed)


def adapter_tensors(
    model: Any, state: dict[str, torch.Tensor], has_new_vocabulary: bool = False
) -> dict[str, dict[str, torch.Tensor]]:
    """Returns what peft makes of `state` for each adapter, by the stem of its file."""
    from peft import get_peft_model_state_dict

    prefix, adapters = FILE_PREFIX if is_wrapped_by_transformers(model) else "", {}
    # It would ask the Hub whether the vocabulary has changed, and a pod may wait long for the answer.
    with patch.dict(os.environ, HF_HUB_OFFLINE="1"), warnings.catch_warnings(action="ignore"):
        for name in adapter_configs(model):
            saved = get_peft_model_state_dict(
                model, dict(state), name, save_embedding_layers=has_new_vocabulary or "auto"
            )
            stem = str(_folder_of(model, name) / ADAPTER_STEM)
            adapters[stem] = {prefix + key: tensor for key, tensor in saved.items()}
    return adapters


def _folder_of(model: Any, adapter: str) -> Path:
    return Path() if adapter == main_adapter(model) else Path(adapter)


def _may_differ(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or not isinstance(tensor, nn.Parameter)


def _save_configs(model: Any, folder: Path, base_name: str | None) -> None:
    by_transformers, base = is_wrapped_by_transformers(model), base_of(model)
    if not by_transformers:
        model.create_or_update_model_card(str(folder))
    elif model.can_generate():
        model.generation_config.save_pretrained(folder)
    for name, config in adapter_configs(model).items():
        config, base_class = copy.copy(config), None
        config.base_model_name_or_path = base_name or config.base_model_name_or_path
        if changes_base(config):  # The changed base is saved too, so loading must not change it once more.
            config.init_lora_weights = True
        if not by_transformers:
            config.inference_mode = True
            if config.task_type is None:
                base_class = {
                    "base_model_class": type(base).__name__,
                    "parent_library": type(base).__module__,
                }
        config.save_pretrained(folder / _folder_of(model, name), auto_mapping_dict=base_class)
