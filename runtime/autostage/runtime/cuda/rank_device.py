"""Lets the user's own code run on a rank's GPU, though it was never told which device that is."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from autostage.runtime.cuda.attention import attend_ungrouped, lacks_grouped_kernel
from autostage.runtime.cuda.devices import names_gpu, with_gpus_replaced
from autostage.runtime.torch_private import tree_leaves, tree_map_only, version_of

_ASSIGNMENTS = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "and", "or"))}


class RankDeviceMode(TorchFunctionMode):
    """Redirects any GPU that the code names to the rank's, and copies host tensors that meet GPU ones.

    Some functions want an argument on the host, so a function gets copies only after it has refused a mix.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._refusing: set[Any] = set()
        self._copies = WeakTensorKeyDictionary()
        self.is_needed = False
        """Whether any call so far would have gone another way without it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and lacks_grouped_kernel(args, kwargs):
            # transformers groups the heads only in batches without padding.
            self.is_needed |= kwargs.get("enable_gqa", False) or not torch.is_autocast_enabled("cuda")
            func = attend_ungrouped
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if func is torch.Tensor.cuda:
            self.is_needed |= len(args) > 1 or "device" in kwargs
            return args[0].to(self._device)
        if names_gpu(func, args, kwargs) and self._names_another(args, kwargs):
            self.is_needed = True
            args, kwargs = with_gpus_replaced(func, args, kwargs, self._device)
        if func not in self._refusing or not _is_mixed(args, kwargs):
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError) or not _is_mixed(args, kwargs):
                    raise
        self.is_needed = True
        self._refusing.add(func)
        written = args[0] if _writes_first_argument(func) else kwargs.get("out")
        move = torch.Tensor.cpu if isinstance(written, torch.Tensor) and written.is_cpu else self._copy
        args, kwargs = tree_map_only(torch.Tensor, move, (args, kwargs))
        return func(*args, **kwargs)

    def _names_another(self, args: Any, kwargs: Any) -> bool:
        named = (a for a in (kwargs.get("device"), *args[:2]) if isinstance(a, torch.device | str | int))
        return torch.device(next(named)).index not in (None, self._device.index)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu or tensor.grad_fn:
            return tensor.to(self._device)
        version, copy = self._copies.get(tensor, (None, None))
        if version != version_of(tensor):
            copy = tensor.detach().to(self._device)
            self._copies[tensor] = version_of(tensor), copy
        return copy


def _is_mixed(args: Any, kwargs: Any) -> bool:
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    return any(tensor.is_cpu for tensor in tensors) and any(tensor.is_cuda for tensor in tensors)


def _writes_first_argument(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
