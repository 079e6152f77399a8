"""Finds the files from which a model's frozen weights can be read again."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from autostage.api.errors import UserError
from autostage.runtime.model.deferred_init import is_pretrained, state_tensors
from autostage.runtime.model.with_reference import saved_part
from autostage.runtime.output.folder import MODEL_FOLDERS
from autostage.runtime.weights.loading import Source, WeightFiles, names_within, state_names
from autostage.runtime.weights.peft_models import ADAPTER_CONFIG, adapter_configs, base_key, base_of

_SAVED_WITH_ADAPTER = "_autostage_saved_with_adapter"


def save_with_adapter(base: nn.Module) -> None:
    """Has a base saved beside its adapter, since its folder would give a model that computes otherwise."""
    vars(base)[_SAVED_WITH_ADAPTER] = True


class Origin(NamedTuple):
    """Where files have a tensor of the same name and shape. Only a comparison shows that it is the same."""

    source: Source
    path: Path
    key: str | None
    """None if transformers converts it."""


class Origins:
    """Looks in `Training.weights`, and then in the folders that Hugging Face models are named after.

    It reads only headers, and needs the model before it is sharded.
    """

    def __init__(
        self, model: nn.Module, weights: str | os.PathLike[str] | None, output: Path, wanted: bool
    ) -> None:
        """Files in the run's `output` folder do not count, since the run may replace them.

        Unless they are `wanted`, origins are found only for a model with frozen weights.
        """
        self._output, tensors = output.resolve(), state_tensors(model)
        saved, self.weights = saved_part(model), None if weights is None else _open(Path(weights), model)
        self.of: dict[str, Origin] = {}
        self.base_name: str | None = None
        """The name by which `from_pretrained` loads the base of a PEFT model, if there is one."""
        self.in_base: set[str] = set()
        """The tensors whose origin is that base."""
        self.has_new_vocabulary = False
        if wanted or not all(weight.requires_grad for weight in model.parameters()):
            self._add(self.weights, {name: name for name in tensors})
            for part in _pretrained_parts(model):
                names = names_within(model, part)
                if not self.of.keys() >= set(names.values()) and (folder := _folder_of(part)):
                    self._add(_open(folder, part), names)
        base = base_of(saved)
        if adapter_configs(saved) and is_pretrained(base) and _SAVED_WITH_ADAPTER not in vars(base):
            self._find_base(saved, names_within(model, saved))
        self.watched = [
            name
            for name, tensor in tensors.items()
            if name in self.of
            and not tensor.requires_grad
            and (isinstance(tensor, nn.Parameter) or name in self.in_base)
        ]
        """The frozen weights that have an origin, and the buffers that a base has."""

    def _add(self, files: WeightFiles | None, names: dict[str, str]) -> None:
        if files and not self._is_replaceable(path := files.path.resolve()):
            for name, source in files.sources.items():
                self.of.setdefault(names[name], Origin(source, path, files.keys.get(name)))

    def _is_replaceable(self, path: Path) -> bool:
        return any(path.is_relative_to(self._output / name) for name in MODEL_FOLDERS)

    def _find_base(self, model: nn.Module, names: dict[str, str]) -> None:
        """Takes the folder for the base that has most of its tensors."""
        base, keys = base_of(model), state_names(model)
        of_base = {names[name] for name, own in keys.items() if base_key(model, own[0])}
        for path in {origin.path for origin in self.of.values()}:
            inside = {name for name in of_base if name in self.of and self.of[name].path == path}
            is_model = (path / "config.json").is_file() and not (path / ADAPTER_CONFIG).exists()
            if is_model and 2 * len(inside) > len(of_base):
                self.base_name = base.name_or_path if _folder_of(base) == path else str(path)
                self.in_base = inside
                with suppress(OSError, ValueError):
                    stored = type(base.config).from_pretrained(path)
                    self.has_new_vocabulary = _vocabulary(stored) != _vocabulary(base.config)


def _vocabulary(config: Any) -> int | None:
    return getattr(config, "vocab_size", None)


def _open(path: Path, model: nn.Module) -> WeightFiles | None:
    with suppress(UserError):  # Such as a folder with only pytorch_model.bin.
        return WeightFiles(path, model, to_compare=True)
    return None


def _pretrained_parts(module: nn.Module) -> Iterator[nn.Module]:
    if vars(module).get("name_or_path") and is_pretrained(module):
        yield module
    else:
        for child in module.children():
            yield from _pretrained_parts(child)


def _folder_of(model: Any) -> Path | None:
    """Returns the folder on this machine that has the model's name. It does not ask the Hub."""
    if not (name := str(vars(model).get("name_or_path") or "")) or "huggingface_hub" not in sys.modules:
        return None
    if Path(name).is_dir():
        return Path(name).resolve()
    from huggingface_hub import try_to_load_from_cache

    revisions = [getattr(config, "revision", None) for config in vars(model).get("peft_config", {}).values()]
    with suppress(ValueError):  # It is no name of the Hub's either.
        file = try_to_load_from_cache(name, "config.json", revision=next(filter(None, revisions), None))
        return Path(file).parent.resolve() if isinstance(file, str) else None
    return None
