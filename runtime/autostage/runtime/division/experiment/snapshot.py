"""What a pass may write: a model's tensors and attributes, and the user's globals and closures."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from autostage.runtime.capture.export.python_state import user_modules
from autostage.runtime.torch_private import MODULE_REGISTRIES
from autostage.runtime.user_code.generators import GENERATOR_TYPES, generator_state, set_generator_state
from autostage.runtime.user_code.references import instance_dict

_CONTAINERS = (list, dict, set, deque)


class StateSnapshot:
    """A copy of all that a pass may write, which can be compared with another and restored."""

    def __init__(self, model: nn.Module, loss: object, skips: Callable[[torch.Tensor], bool]) -> None:
        """Tensors for which `skips` holds are not copied."""
        self._skips = skips
        self._undo: list[Callable[[], object]] = []
        self._places: dict[str, tuple[MutableMapping[str, Any], str]] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        """Copies of the weights and buffers, which are part of the result."""
        self.attributes: dict[str, Any] = {}
        """Copies of other numbers and tensors, and the lengths of containers."""
        for path, module in model.named_modules():
            prefix = f"{path}.".lstrip(".")
            held = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
            self.tensors |= {prefix + name: self._keep(tensor) for name, tensor in held if not skips(tensor)}
            buffers = dict(module.named_buffers(recurse=False))
            self._places |= {prefix + name: (buffers, name) for name in buffers}
            self._keep_all(prefix, vars(module))
        for name, namespace in _namespaces(model, loss):
            self._keep_all(name, namespace)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def extrapolate(self, earlier: "StateSnapshot", times: int) -> None:
        """Multiplies each single number's change since `earlier` by `times`, in the model itself."""
        for name, (namespace, key) in self._places.items():
            old, new = earlier.tensors.get(name, earlier.attributes.get(name)), namespace[key]
            if isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor):
                if new.numel() == old.numel() == 1 and new.dtype != torch.bool and not new.requires_grad:
                    new.data = old + (new - old) * times
            elif type(new) in (int, float) and isinstance(old, int | float):
                namespace[key] = old + (new - old) * times

    def _keep_all(self, prefix: str, namespace: MutableMapping[str, Any]) -> None:
        self._keep(namespace)
        for name, value in namespace.items():
            kept = None if name.startswith("__") else self._keep(value)
            if kept is not None and name not in MODULE_REGISTRIES:
                self.attributes[prefix + name] = kept
                self._places[prefix + name] = namespace, name

    def _keep(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not self._skips(value):
            saved = value.detach().clone()
            self._undo.append(
                lambda: setattr(value, "data", saved.clone()) if not _equal(value, saved) else None
            )
            return saved
        if isinstance(value, _CONTAINERS):
            items = copy.copy(value)
            refill = value.update if isinstance(value, dict | set) else value.extend
            self._undo.append(lambda: _refill(value, items, refill))
            return (len(items),)
        if isinstance(value, GENERATOR_TYPES):
            self._undo.append(partial(set_generator_state, value, generator_state(value)))
        return value if isinstance(value, bool | int | float) else None


def _equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and one.to_dense().equal(other.to_dense())


def _refill(container: Any, items: Any, refill: Callable[[Any], object]) -> None:
    if isinstance(container, dict):  # It may be the globals of running code, which must never be empty.
        for key in container.keys() - items.keys():
            del container[key]
    else:
        container.clear()
    refill(items)


def _namespaces(model: nn.Module, loss: object) -> Iterator[tuple[str, dict[str, Any]]]:
    for source in user_modules(model, loss):
        yield f"{source.__name__}.", vars(source)
    cells = zip(
        getattr(getattr(loss, "__code__", None), "co_freevars", ()),
        getattr(loss, "__closure__", None) or (),
        strict=True,
    )
    closure = {name: cell.cell_contents for name, cell in cells}
    yield "", closure
    for name, value in {**closure, "Training.loss": loss}.items():
        if isinstance(value, nn.Module):
            for path, module in value.named_modules(prefix=name):
                yield f"{path}.", vars(module)
                yield f"{path}.", dict(module.named_buffers(recurse=False))
        elif instance_dict(value) is not None and not isinstance(value, ModuleType | type):
            yield f"{name}.", vars(value)
