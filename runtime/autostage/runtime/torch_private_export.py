"""The private torch names that make an export cheaper."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx.experimental import proxy_tensor
from torch.utils._pytree import tree_leaves

__all__ = ["active_fake_mode", "tree_leaves"]

_META = torch.device("meta")


def is_mutable(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def is_plain_fake(tensor: FakeTensor) -> bool:
    """Whether its dtype, device, sizes and strides say all about a fake tensor."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not is_special and tensor.real_tensor is None


def first_formula(size: Any) -> Any:
    """Returns the formula that a `SymNode` was made with. Its `expr` takes far longer to look up."""
    return size._expr


def share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch._C._is_alias_of(first, second)


def without_tensor_meta() -> AbstractContextManager[Any]:
    """Stops the tracer from proving each value contiguous or not, for a summary that repeats its `val`."""
    return patch.object(proxy_tensor, "_extract_tensor_metadata", lambda *_, **__: None)


class FakeLayout:
    """Makes fake tensors with the sizes and strides of one, and with no symbolic arithmetic."""

    def __init__(self, tensor: FakeTensor) -> None:
        self._mode, self._device, self._dtype = tensor.fake_mode, tensor.fake_device, tensor.dtype
        self._geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        self._elements = tensor.untyped_storage().nbytes() // tensor.itemsize

    def view_of(self, base: torch.Tensor) -> FakeTensor:
        with torch._C._DisablePythonDispatcher(), in_kernel_invocation_manager(self._mode):
            view = base.as_strided(*self._geometry)
        return FakeTensor(self._mode, view, self._device)

    def new_tensor(self) -> FakeTensor:
        with torch._C._DisablePythonDispatcher(), in_kernel_invocation_manager(self._mode):
            memory = torch.empty(self._elements, dtype=self._dtype, device=_META)
            tensor = memory.as_strided(*self._geometry)
        return FakeTensor(self._mode, tensor, self._device)
