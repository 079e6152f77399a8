"""The private torch names that make an export cheaper."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.autograd import forward_ad
from torch.fx.experimental import proxy_tensor

__all__ = ["active_fake_mode"]

_META = torch.device("meta")


def is_mutable(op: Any) -> bool:
    return bool(op._schema.is_mutable)


@cache
def is_taken_apart(op: Any) -> bool:
    """Whether the op is no view, and runs as other ops or under a rule of autocast."""
    keys = ("CompositeImplicitAutograd", "AutocastCUDA")
    is_aten = getattr(op, "namespace", None) == "aten" and torch._C._dispatch_has_kernel(op.name())
    return (
        is_aten
        and not op.is_view
        and any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)
    )


def only_autograd_watches() -> bool:
    """Whether no dispatch mode but the fake one, and no forward-mode differentiation, sees an op's parts."""
    return torch._C._len_torch_dispatch_stack() == 1 and forward_ad._current_level < 0


def enabled_cpu_kernels() -> tuple[bool, ...]:
    """Returns the switches that choose among kernels whose results differ in their strides."""
    return torch._C._get_flash_sdp_enabled(), torch._C._get_math_sdp_enabled(), torch._C._get_mkldnn_enabled()


def add_node(tracer: Any, op: Any, args: Any, kwargs: Any) -> fx.Proxy:
    """Adds the node that the tracer would for an op on traced tensors and sizes."""

    def traced(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return proxy_tensor.get_proxy_slot(value, tracer).proxy
        return proxy_tensor.fetch_sym_proxy(tracer)(value) if isinstance(value, torch.SymInt) else value

    name = tracer.graph._target_to_str(op.overloadpacket.__name__)
    return tracer.create_proxy("call_function", op, *fx.node.map_aggregate((args, kwargs), traced), name=name)


def is_plain_fake(tensor: FakeTensor) -> bool:
    """Whether its dtype, device, sizes and strides say all about a fake tensor."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not is_special and tensor.real_tensor is None


def first_formula(size: Any) -> Any:
    """Returns the formula that a `SymNode` was made with. Its `expr` takes far longer to look up."""
    return size._expr


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def without_tensor_meta() -> AbstractContextManager[Any]:
    """Stops the tracer from proving each value contiguous or not, for a summary that repeats its `val`."""
    return patch.object(proxy_tensor, "_extract_tensor_metadata", lambda *_, **__: None)


class FakeLayout:
    """Makes fake tensors with the sizes and strides of one, and with no symbolic arithmetic."""

    def __init__(self, tensor: FakeTensor) -> None:
        self._mode, self._device, self._dtype = tensor.fake_mode, tensor.fake_device, tensor.dtype
        self._geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        self._elements = tensor.untyped_storage().nbytes() // tensor.itemsize
        self._attributes: dict[str, Any] | None = None

    def view_of(self, base: torch.Tensor) -> FakeTensor:
        with torch._C._DisablePythonDispatcher(), in_kernel_invocation_manager(self._mode):
            view = base.as_strided(*self._geometry)
        return self._as_fake(view)

    def new_tensor(self) -> FakeTensor:
        with torch._C._DisablePythonDispatcher(), in_kernel_invocation_manager(self._mode):
            memory = torch.empty(self._elements, dtype=self._dtype, device=_META)
            tensor = memory.as_strided(*self._geometry)
        return self._as_fake(tensor)

    def _as_fake(self, on_meta: torch.Tensor) -> FakeTensor:
        """Copies the attributes of the first one made, since the constructor is slow to set them."""
        if self._attributes is None:
            fake = FakeTensor(self._mode, on_meta, self._device)
            self._attributes = dict(vars(fake))
            return fake
        fake = torch.Tensor._make_subclass(
            FakeTensor, on_meta, dispatch_device=True, device_for_backend_keys=self._device
        )
        if self._mode._allow_unsafe_data_ptr_access:
            torch._C._set_warn_deprecated_on_mutable_data_ptr(fake)
        else:
            torch._C._set_throw_on_mutable_data_ptr(fake)
        vars(fake).update(self._attributes)
        return fake
