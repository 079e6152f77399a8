"""Follows a pass that switches `requires_grad` of its weights, which no op of a graph shows."""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from autostage.runtime.capture.errors import Uncapturable
from autostage.runtime.torch_private import tree_map_only
from autostage.runtime.user_code.frames import current_user_line

SETS_REQUIRES_GRAD = (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


class FrozenWeights(TorchFunctionMode):
    """Detaches each read of a trainable weight while the pass has it frozen.

    The opposite needs no op: a weight that is frozen again by the backward pass gets no gradient.
    """

    def __init__(self, model: nn.Module) -> None:
        """Make it inside the trace, where the model holds fake tensors."""
        super().__init__()
        self._at_start = {
            id(weight): (name, weight.requires_grad) for name, weight in model.named_parameters()
        }
        self._switched: set[int] = set()
        self._line = ""

    def require_restored(self) -> None:
        """Raises `Uncapturable` if the pass left a weight's flag changed."""
        if self._switched:
            name = next(name for key, (name, _) in self._at_start.items() if key in self._switched)
            raise Uncapturable(f"it changes requires_grad of {name}, and does not restore it{self._line}")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in SETS_REQUIRES_GRAD:
            result = func(*args, **kwargs)
            self._note_flag(args[0])
            return result
        if not (self._switched and torch.is_grad_enabled()):
            return func(*args, **kwargs)
        if getattr(func, "__name__", "") == "__get__":  # such as `weight.T`
            result = func(*args, **kwargs)
            return (
                result.detach() if isinstance(result, torch.Tensor) and self._is_frozen(args[0]) else result
            )
        args, kwargs = tree_map_only(self._is_frozen, torch.Tensor.detach, (args, kwargs))
        return func(*args, **kwargs)

    def _note_flag(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._at_start:
            return
        if tensor.requires_grad == self._at_start[id(tensor)][1]:
            self._switched.discard(id(tensor))
        else:
            self._line = self._line if self._switched else current_user_line()
            self._switched.add(id(tensor))

    def _is_frozen(self, value: Any) -> bool:
        return id(value) in self._switched and not value.requires_grad
