"""Notices the weights whose dtype a forward pass asks for. With a bf16 copy it would go another way."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from autostage.runtime.capture.export.frozen_weights import SETS_REQUIRES_GRAD
from autostage.runtime.model.deferred_init import state_tensors
from autostage.runtime.torch_private import tree_leaves

_QUESTIONS = {
    *(getattr(torch.Tensor, name).__get__ for name in ("dtype", "data", "itemsize", "nbytes")),
    *(torch.Tensor.element_size, torch.Tensor.type),
    *SETS_REQUIRES_GRAD,  # A copy is no leaf, so it has no flag to set.
}


class DtypeReads(TorchFunctionMode):
    """Collects in `names` the weights whose dtype the forward pass reads."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self._name_of: dict[int, str] = {}
        self.names: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Records the reads. Enter it inside the trace, where the model holds fake tensors."""
        self._name_of = {id(tensor): name for name, tensor in state_tensors(self._model).items()}
        with self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, asked = getattr(func, "__name__", ""), list[Any]()
        if func in _QUESTIONS or name.startswith("new") or name == "detach":
            asked = args[:1]
        elif name == "to":
            asked = tree_leaves((args[1:], kwargs))
        self.names.update(self._name_of[id(tensor)] for tensor in asked if id(tensor) in self._name_of)
        return func(*args, **(kwargs or {}))
