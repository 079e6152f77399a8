"""Stops the trace of a pass that uses autograd in a way that a graph of its forward ops would lose."""

import traceback
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from autostage.runtime.capture.errors import Uncapturable
from autostage.runtime.model.deferred_init import SET_DATA
from autostage.runtime.user_code.frames import current_user_line

DIFFERENTIATES = "its loss calls autograd itself"
_DIFFERENTIATIONS = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


class AutogradUses(TorchFunctionMode):
    """Raises `Uncapturable` when a traced pass uses autograd in a way that a graph would lose.

    That is: it calls autograd itself, assigns to `.data`, or updates a buffer inside its own checkpoint.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._buffers = {id(buffer): name for name, buffer in model.named_buffers()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(func is known for known in _DIFFERENTIATIONS):
            raise Uncapturable(f"{DIFFERENTIATES}{current_user_line()}")
        if func == SET_DATA:
            raise Uncapturable(f"it assigns to a tensor's data{current_user_line()}")
        name = self._buffers.get(id(_written(func, args, kwargs)))
        if name and any(
            frame.f_code.co_filename == checkpoint.__file__ for frame, _ in traceback.walk_stack(None)
        ):
            raise Uncapturable(
                f"its own checkpoint updates {name} again in the backward pass{current_user_line()}"
            )
        return func(*args, **kwargs)


def _written(func: Any, args: Any, kwargs: Any) -> Any:
    if func is F.batch_norm:
        return args[1] if kwargs.get("training") else None
    name = getattr(func, "__name__", "")
    return (
        args[0]
        if args and (name == "__setitem__" or (name.endswith("_") and not name.endswith("__")))
        else None
    )
