"""Makes the `ModelLayout` of a job's model."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from autostage.runtime.checkpoint.models.adapters import add_adapters
from autostage.runtime.checkpoint.models.finishing import write_other_files
from autostage.runtime.checkpoint.models.layout import (
    MODEL_STEM,
    UNFINISHED_STEM,
    FixedFiles,
    ModelLayout,
    files_written_by,
    whole_tensors,
)
from autostage.runtime.checkpoint.models.pretrained import add_pretrained
from autostage.runtime.model.deferred_init import is_pretrained, state_tensors
from autostage.runtime.model.with_reference import saved_part
from autostage.runtime.user_code.frames import blame_user
from autostage.runtime.user_code.references import reachable
from autostage.runtime.weights import extra_state
from autostage.runtime.weights.loading import computed_keys, names_within, state_names
from autostage.runtime.weights.origins import Origins
from autostage.runtime.weights.peft_models import adapter_configs

_PREPROCESSORS = {
    "PreTrainedTokenizerBase",
    "ProcessorMixin",
    "ImageProcessingMixin",
    "FeatureExtractionMixin",
}


def describe(model: nn.Module, origins: Origins) -> ModelLayout:
    """Call it before the model is sharded. It reads no weight, and leaves the model as it is."""
    saved: Any = saved_part(model)
    tensors, names = state_tensors(model), names_within(model, saved)
    keys = {names[name]: own for name, own in state_names(saved).items()}
    layout = ModelLayout({}, keys, prefix="" if saved is model else "model.")
    layout.has_extra_state = bool(
        extra_state.modules_with_extra_state(saved) or extra_state.sparse_buffers(saved)
    )
    has_hooks, transformers = bool(computed_keys(saved)), sys.modules.get("transformers")
    with blame_user("the model's save_pretrained"):
        if adapter_configs(saved):
            if not has_hooks:
                add_adapters(layout, saved, tensors, origins)
        elif transformers and is_pretrained(saved) and isinstance(saved, transformers.PreTrainedModel):
            add_pretrained(layout, saved, keys, tensors, origins.weights)
        else:
            layout.tensors[MODEL_STEM] = whole_tensors(keys)
            layout.files = files_written_by(saved.config.save_pretrained) if is_pretrained(saved) else {}
    if has_hooks:
        dense = {name: [name] for name in names.values() if extra_state.is_dense(tensors[name])}
        layout.tensors, layout.dtypes = {UNFINISHED_STEM: whole_tensors(dense)}, {}
    return layout


def preview_on_save(
    on_save: Callable[[Path], object] | None, layout: ModelLayout
) -> tuple[dict[str, bytes], bool]:
    """Returns the files that `on_save` is known to write, and whether it may write others.

    A user's function may publish the folder or read the weights, so only its tokenizer is saved.
    """
    if isinstance(on_save, FixedFiles):

        def save(folder: Path) -> None:
            write_other_files(folder, layout.files, {})
            on_save(folder)

        with blame_user("saving the tokenizer"):
            return files_written_by(save), False
    found = reachable(
        [on_save], stop=lambda value: _is_preprocessor(value) or issubclass(type(value), nn.Module)
    )
    if (preprocessor := next((value for value, _ in found if _is_preprocessor(value)), None)) is None:
        return {}, on_save is not None
    with blame_user("saving the tokenizer"):
        return files_written_by(preprocessor.save_pretrained), on_save != preprocessor.save_pretrained


def _is_preprocessor(value: Any) -> bool:
    return any(kind.__name__ in _PREPROCESSORS for kind in type(value).__mro__)
