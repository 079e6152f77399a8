"""A collated batch, taken apart into its tensors and everything else."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Dimension = tuple[int, int]
"""(index of a tensor in the batch, dimension of that tensor)"""


@dataclass(frozen=True)
class _Slot:
    index: int


@dataclass
class Batch:
    """A collated batch as a flat list of tensors, with what is needed to rebuild its structure."""

    tensors: list[torch.Tensor]
    paths: list[str]
    """Where each tensor was, such as `batch['labels']`."""
    extras: dict[str, Any]
    """The parts that hold no tensor, by path."""
    _template: Any

    @classmethod
    def of(cls, collated: Any) -> "Batch":
        batch = cls([], [], {}, None)

        def take(path: str, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                batch.extras[path] = value
                return None
            batch.tensors.append(value)
            batch.paths.append(path)
            return _Slot(len(batch.tensors) - 1)

        batch._template = _map_leaves(take, collated, "batch")
        return batch

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> "Batch":
        return dataclasses.replace(self, tensors=list(tensors))

    def to(self, device: torch.device) -> "Batch":
        """Returns a copy on `device`.

        It always copies: slices of one batch share a version counter, and a model may write to its input.
        """
        moved = self.with_tensors([t.to(device, non_blocking=True, copy=True) for t in self.tensors])
        moved.extras = {p: v.to(device) if hasattr(v, "to") else v for p, v in self.extras.items()}
        return moved

    def rebuild(self) -> Any:
        """Returns the batch in the structure that the user's code expects."""
        return _map_leaves(
            lambda path, slot: self.tensors[slot.index] if isinstance(slot, _Slot) else self.extras[path],
            self._template,
            "batch",
        )


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type | _Slot)


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_tensor, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_tensor, value))
    if _is_dataclass(value):
        return any(_holds_tensor(getattr(value, field.name)) for field in dataclasses.fields(value))
    return isinstance(value, torch.Tensor | _Slot)


def _map_leaves(function: Callable[[str, Any], Any], value: Any, path: str) -> Any:
    """Applies `function` to each leaf and its path.

    Unlike a pytree, this opens any mapping and dataclass, and keeps a list of names as one leaf.
    """
    if isinstance(value, torch.Tensor | _Slot) or not _holds_tensor(value):
        return function(path, value)
    if isinstance(value, list | tuple):
        items = [_map_leaves(function, item, f"{path}[{index}]") for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        entries = {key: _map_leaves(function, item, f"{path}[{key!r}]") for key, item in value.items()}
        try:
            return type(value)(entries)  # type: ignore[call-arg]
        except TypeError:
            return entries
    result = copy.copy(value)
    for field in dataclasses.fields(value):
        item = _map_leaves(function, getattr(value, field.name), f"{path}.{field.name}")
        object.__setattr__(result, field.name, item)
    return result
