"""What a model's folder holds, apart from the values of its tensors."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from autostage.runtime.weights.extra_state import is_dense
from autostage.runtime.weights.peft_models import ADAPTER_STEM
from autostage.runtime.weights.rearranging import Expression, operands

MODEL_STEM = "model"
UNFINISHED_STEM = "unfinished"
"""The files of tensors from which the model's own code is still to compute what is saved."""


@dataclass
class ModelLayout:
    """How the files of a model's folder are made from its tensors, whatever the plan.

    It is plain data, so a checkpoint can hold it, and be exported without the job's code.
    """

    tensors: dict[str, dict[str, Expression]]
    """For each stem of safetensors files, what each of their keys holds."""
    state_keys: dict[str, list[str]]
    """Each tensor's keys in the `state_dict` of the saved model."""
    prefix: str = ""
    """What the job's model has before those keys."""
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    """Of the tensors that are not saved as they were trained."""
    base_keys: dict[str, list[str]] = field(default_factory=dict)
    """The keys under which adapters take a base's tensors along, if the base that they name has others."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The other files, such as config.json."""
    has_extra_state: bool = False
    on_save_files: dict[str, bytes] = field(default_factory=dict)
    """What `Training.on_save` is expected to add, for an export that cannot call it."""
    lacks_on_save: bool = False
    """Whether it may add anything else."""

    @property
    def names(self) -> set[str]:
        return {name for keys in self.tensors.values() for held in keys.values() for name in operands(held)}

    def as_trained(self, as_in_base: Collection[str], new_keys: Mapping[str, list[str]]) -> "ModelLayout":
        """Adds the base's tensors that are not `as_in_base`, and the buffers that passes have registered."""
        new = {
            name: [key.removeprefix(self.prefix) for key in keys if key.startswith(self.prefix)]
            for name, keys in new_keys.items()
        }
        carried = {name: keys for name, keys in self.base_keys.items() if name not in as_in_base}
        tensors = {}
        for stem, keys in self.tensors.items():
            own = {name for held in keys.values() for name in operands(held)}
            added = {**carried, **new} if is_adapter(stem) else {} if stem == UNFINISHED_STEM else new
            tensors[stem] = keys | whole_tensors({n: k for n, k in added.items() if n not in own})
        if UNFINISHED_STEM in tensors:
            tensors[UNFINISHED_STEM] |= whole_tensors({name: [name] for name in (*carried, *new)})
        return replace(self, tensors=tensors, state_keys=self.state_keys | new, base_keys=carried)

    def with_extra_state(self, entries: Mapping[str, Any]) -> tuple["ModelLayout", dict[str, Any]]:
        """Adds the entries that safetensors files take, named by their keys, and returns the others."""
        own = {key: key.removeprefix(self.prefix) for key in entries if key.startswith(self.prefix)}
        takes = MODEL_STEM in self.tensors
        dense = {key: [saved] for key, saved in own.items() if takes and is_dense(entries[key])}
        tensors = self.tensors | (
            {MODEL_STEM: self.tensors[MODEL_STEM] | whole_tensors(dense)} if dense else {}
        )
        others = {saved: entries[key] for key, saved in own.items() if key not in dense}
        return replace(self, tensors=tensors, state_keys=self.state_keys | dense), others


@dataclass(frozen=True)
class FixedFiles:
    """An `on_save` that only adds files, which no weight affects. So a checkpoint can hold them ready."""

    write: Callable[[Path], object]

    def __call__(self, folder: Path) -> None:
        self.write(folder)


def is_adapter(stem: str) -> bool:
    return Path(stem).name == ADAPTER_STEM


def whole_tensors(keys: Mapping[str, Iterable[str]]) -> dict[str, Expression]:
    """Returns the contents of files that have each named tensor under all of its keys."""
    return {key: {"tensor": name} for name, own in keys.items() for key in own}


def files_written_by(write: Callable[[Path], object]) -> dict[str, bytes]:
    with TemporaryDirectory(prefix="autostage-layout-") as temporary:
        write(folder := Path(temporary))
        return {str(p.relative_to(folder)): p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()}
