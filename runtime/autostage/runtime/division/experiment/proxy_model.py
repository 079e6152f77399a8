"""Makes a deferred model of any size runnable in little time and memory.

Whether samples are coupled does not depend on the weights' values. Deferred weights therefore become views of
a few random buffers, and a product with a large one becomes a small product, which is as much per sample.
"""

import math
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from autostage.runtime.model.deferred_init import is_deferred

_LARGEST_DENSE = 2**20
_RANK = 61
_SKETCH = 4099
"""Gradients are folded to this length. Both are prime, so that they line up with no width."""


class ProxyModel(TorchFunctionMode):
    """The user's model with random weights that share memory, and small stand-ins for its large matmuls."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self._dtype, self._generator = model, dtype, torch.Generator().manual_seed(0)
        self._pool = cache(lambda scale: self._random(_LARGEST_DENSE + _SKETCH) * scale)
        self._small_matrices: dict[int, torch.Tensor] = {}
        self._views: dict[int, str] = {}
        self._gradients: dict[str, torch.Tensor] = {}
        self.written_views: set[str] = set()
        for index, (name, weight) in enumerate(model.named_parameters()):
            if is_deferred(weight):
                weight.data = self._view_for(name, weight, index)
            elif weight.is_floating_point():
                # Zeros, as in LoRA, would hide what lies before them.
                spread = 0.0 if weight.data.any() else 0.1
                weight.data = weight.data.to(dtype) + spread * self._random(weight.numel()).view(weight.shape)
            self._collect(name, weight)
        for buffer in model.buffers():
            if buffer.is_floating_point():
                buffer.data = buffer.data.to(dtype)

    def is_view(self, tensor: torch.Tensor) -> bool:
        return _address(tensor) in self._views

    def note_write(self, tensor: torch.Tensor) -> bool:
        """Records a write to the tensor.

        Returns whether to skip it, because other weights share its memory.
        """
        if name := self._views.get(_address(tensor)):
            self.written_views.add(name)
        return name is not None

    def take_gradients(self) -> dict[str, torch.Tensor]:
        gradients, self._gradients = self._gradients, {}
        return gradients

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        at = 2 if name == "addmm" else 1
        small = (
            self._small_matrices.get(_address(args[at])) if self._small_matrices and len(args) > at else None
        )
        if small is None or args[at].ndim < 2:
            is_strided = name == "view" and self.is_view(args[0]) and not args[0].is_contiguous()
            return args[0].reshape(*args[1:]) if is_strided else func(*args, **kwargs)
        shape = args[at].shape
        if name == "embedding" and kwargs.get("max_norm") is None:
            return _spread(small[args[0] % _RANK], shape[-1])
        if name == "linear":
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            return _spread(_folded(args[0]) @ small, shape[0]) + (0 if bias is None else bias)
        if name == "addmm":
            return _spread(_folded(args[1]) @ small, shape[-1]) + args[0]
        if "grouped_mm" in name or (name in ("matmul", "__matmul__", "mm") and len(shape) == 2):
            return _spread(_folded(args[0]) @ small, shape[-1])
        return func(*args, **kwargs)

    def _view_for(self, name: str, weight: torch.Tensor, index: int) -> torch.Tensor:
        scale = 2.0 ** -round(math.log2(weight.numel() / len(weight)) / 2)
        if weight.numel() <= _LARGEST_DENSE:
            view = self._pool(scale)[index * 17 % _SKETCH :][: weight.numel()].view(weight.shape)
        else:
            view = (self._random(sum(weight.shape)) * scale).as_strided(weight.shape, [1] * weight.ndim)
            small = (self._random(_RANK**2).view(_RANK, _RANK) / _RANK**0.5).requires_grad_(
                weight.requires_grad
            )
            self._small_matrices[_address(view)] = small
            self._collect(f"{name}, as read by products", small)
        self._views.setdefault(_address(view), name)
        return view if weight.is_floating_point() else view.to(weight.dtype)

    def _collect(self, name: str, weight: torch.Tensor) -> None:
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(partial(self._sketch, name))

    def _sketch(self, name: str, weight: torch.Tensor) -> None:
        if weight.grad is not None:
            flat, weight.grad = weight.grad.detach().to_dense().reshape(-1), None
            flat = (
                F.pad(flat, (0, -len(flat) % _SKETCH)).view(-1, _SKETCH).sum(0)
                if len(flat) > _SKETCH
                else flat
            )
            self._gradients[name] = flat + self._gradients.get(name, 0)

    def _random(self, count: int) -> torch.Tensor:
        return torch.randn(count, generator=self._generator).to(self._dtype)


def _address(value: Any) -> int:
    is_dense = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if is_dense else 0


def _folded(x: torch.Tensor) -> torch.Tensor:
    pieces = F.pad(x, (0, -x.shape[-1] % _RANK)).unflatten(-1, (-1, _RANK))
    return pieces.sum(-2) / pieces.shape[-2] ** 0.5


def _spread(x: torch.Tensor, width: int) -> torch.Tensor:
    columns = torch.arange(width)
    return x.index_select(-1, columns % _RANK) * (columns.to(x.dtype).sin() + 0.5)
