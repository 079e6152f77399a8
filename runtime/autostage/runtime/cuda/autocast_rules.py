"""Gives CPU tensors the dtypes that CUDA's autocast would, so that a trace needs no GPU.

The two devices' rules differ: on CUDA `layer_norm`, `softmax`, `sum` and `pow` give fp32, for example.
torch says which ops have a rule, but not what it is, so the tests hold these lists to its kernels.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from autostage.runtime import torch_private as private

LOWER_PRECISION = {
    *("linear", "matmul", "mm", "bmm", "mv", "addmm", "addbmm", "baddbmm", "addmv", "addr", "einsum"),
    *("chain_matmul", "linalg_multi_dot", "linalg_vecdot", "prelu"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "conv_tbc"),
    *("convolution", "_convolution", "cudnn_convolution", "cudnn_convolution_transpose"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
    *("_thnn_fused_lstm_cell", "_thnn_fused_gru_cell", "_cudnn_rnn", "miopen_rnn"),
    *("scaled_dot_product_attention", "_scaled_dot_product_flash_attention"),
}
"""Their operands are cast to autocast's dtype."""
FLOAT32_RESULT = {
    *("softmax", "log_softmax", "sum", "prod", "cumsum", "cumprod"),
    *("norm", "linalg_vector_norm", "linalg_matrix_norm"),
}
"""They compute in fp32 from the operand as it is, unless the caller gives a dtype."""
WIDEST_OPERAND = {
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "tensordot"),
    *("grid_sampler", "index_put", "scatter_add"),
}
_REFUSED = "binary_cross_entropy"
_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


def casts_operands_to_float32(op: Any) -> bool:
    """Whether CUDA's autocast casts the op's operands to fp32, the rule of all ops not listed above."""
    others = LOWER_PRECISION | FLOAT32_RESULT | WIDEST_OPERAND
    return op in private.ops_with_kernel("AutocastCUDA") and op.overloadpacket.__name__ not in others


@contextmanager
def cuda_autocast_on_cpu() -> Iterator[None]:
    """Within it, autocast for "cuda" and for "cpu" are one switch, and it follows CUDA's rules."""
    kernels: dict[Any, Any] = dict.fromkeys(private.ops_with_kernel("AutocastCPU"))
    kernels |= {op: partial(_kernel, op) for op in private.ops_with_kernel("AutocastCUDA")}
    with ExitStack() as stack:
        stack.enter_context(private.replaced_kernels("AutocastCPU", kernels))
        stack.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
        torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
        for name in (
            "is_autocast_enabled",
            "set_autocast_enabled",
            "get_autocast_dtype",
            "set_autocast_dtype",
        ):
            stack.enter_context(patch.object(torch, name, _for_cpu(getattr(torch, name))))
        stack.enter_context(patch.object(torch, "get_autocast_gpu_dtype", torch.get_autocast_dtype))
        stack.enter_context(private.custom_fwd_casts_cpu_tensors())
        yield


def _for_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, device_type: str = "cuda") -> Any:
        if args and isinstance(args[0], str):
            device_type, args = args[0], args[1:]
        return function("cpu" if device_type == "cuda" else device_type, *args)

    return call


def _kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    name, low = op.overloadpacket.__name__, torch.get_autocast_dtype("cpu")
    if name == _REFUSED:
        raise RuntimeError(
            f"{name} and BCELoss cannot run under a GPU's autocast; use {name}_with_logits or "
            "BCEWithLogitsLoss, or set training.precision to fp32"
        )
    with private.below_autocast():
        if name in FLOAT32_RESULT:
            if _is_castable(args[0]) and private.named_arguments(op, args, kwargs).get("dtype") is None:
                args = (args[0].float(), *args[1:])
            return op(*args, **kwargs)
        dtype = low if name in LOWER_PRECISION else torch.float32
        if name in WIDEST_OPERAND and all(t.dtype == low for t in filter(_is_castable, args)):
            dtype = low
        args, kwargs = private.tree_map_only(_is_castable, lambda t: t.to(dtype), (args, kwargs))
        return op(*args, **kwargs)


def _is_castable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _CASTABLE
