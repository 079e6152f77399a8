"""Leaves out the arithmetic on large tensors. Their memory is allocated and counted, but never touched.

Small tensors keep their values, so token counts, masks, DDP's bookkeeping and the loss go their usual ways.
"""

import ctypes
import mmap
from functools import partial
from numbers import Number

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils.flop_counter import flop_registry

from autostage.runtime.torch_private import named_arguments, written_arguments
from tests.stand_in.rehearsal.host_memory import HostMemory

_LARGE_MATRIX, _LARGE_OTHER = 2**14, 2**20
_libc = ctypes.CDLL(None)
_TOUCH_NO_VALUES = {"empty", "resize_", "set_", "is_set_to", "record_stream", "_reshape_alias"}
_FUSED_ON_CUDA = (torch.ops.aten.silu_backward.default, torch.ops.aten.mish_backward.default)
"""The stand-in takes these apart, which needs temporaries."""
_ON_THE_WAY_TO_THE_LOSS = (torch.ops.aten.log, torch.ops.aten.sum, torch.ops.aten.mean)
"""Their results are kept finite, though they may read a sum that was left out, or memory never written."""
_DRAWS = (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)


def is_large(tensor: torch.Tensor) -> bool:
    """Integers and vectors are cheap to compute, and may be counts or indices."""
    is_matrix = tensor.is_floating_point() and tensor.ndim > 1
    return tensor.numel() >= (_LARGE_MATRIX if is_matrix else _LARGE_OTHER)


class Kernels:
    def __init__(self) -> None:
        self.flops, self.host = 0, HostMemory()
        self._shapes: dict[tuple, tuple | None] = {}
        self._library = torch.library.Library("aten", "IMPL")
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
                packet, _, overload = name.removeprefix("aten::").partition(".")
                op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                if not op.is_view and packet not in _TOUCH_NO_VALUES:
                    self._replace(op, "CUDA", partial(self._run, op))
        for op in _FUSED_ON_CUDA:
            self._replace(op, "CUDA", partial(self._run, op))
        for op, kernel in _RMS_NORM.items():
            self._library.impl(op, kernel, "CUDA")
        for op in _DRAWS:
            self._replace(op, "CPU", _draw)

    def _replace(self, op, key: str, replacement) -> None:
        kernel = partial(replacement, torch.library.get_kernel(op, key))
        self._library.impl(op, kernel, key, with_keyset=True, allow_override=True)

    def _run(self, op, kernel, keys, *args, **kwargs):
        leaves = [
            leaf
            for value in (*args, *kwargs.values())
            for leaf in (value if type(value) is list else [value])
        ]
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        result = (
            self._skip(op, args, kwargs, leaves, tensors) if any(map(is_large, tensors)) else NotImplemented
        )
        if result is NotImplemented:
            result = kernel.call_boxed(keys, *_numbers_as_tensors(op, args, tensors), **kwargs)
        if op is torch.ops.aten.topk.default and args[0].is_floating_point():
            _route_evenly(result[1], args[0], named_arguments(op, args, kwargs)["dim"])
        if op.overloadpacket in _ON_THE_WAY_TO_THE_LOSS and result.is_cuda and not is_large(result):
            torch.ops.stand_in.host_alias(result).nan_to_num_(0, 0, 0)
        if op.overloadpacket in flop_registry:
            self.flops += _flops(op, args, kwargs, result)
        elif op is torch.ops.aten.addmm_.default:
            self.flops += 2 * args[1].numel() * args[2].shape[-1]
        elif op is torch.ops.aten._grouped_mm.default:  # Each row meets one group's matrix.
            self.flops += 2 * args[0].numel() * args[1].shape[-1]
        return result

    def _skip(self, op, args, kwargs, leaves, tensors):
        """Returns NotImplemented where the shape of the result depends on the values."""
        returns, written = op._schema.returns, []
        if op._schema.is_mutable:
            written = [t for t in written_arguments(op, args, kwargs) if t is not None]
            for tensor in written:
                self._leave_unwritten(tensor)
            if (
                len(returns) <= 1
                and all(each.alias_info for each in returns)
                and all(t.numel() for t in written)
            ):
                return written[0] if returns else None
        key = (op, len(args), *kwargs, *map(_form, leaves))
        if key not in self._shapes:
            self._shapes[key] = _on_meta(op, args, kwargs)
        if self._shapes[key] is None:
            return NotImplemented
        forms, structure = self._shapes[key]
        return tree_unflatten([self._result(form, tensors) for form in forms], structure)

    def _result(self, form, tensors: list[torch.Tensor]):
        if not isinstance(form, tuple):
            return form
        shape, stride, dtype, argument = form
        if argument is None:
            device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
            return _cleared(torch.empty_strided(shape, stride, dtype=dtype, device=device))
        return (
            tensors[argument]
            if tensors[argument].shape == shape
            else _cleared(tensors[argument].resize_(shape))
        )

    def _leave_unwritten(self, tensor: torch.Tensor) -> None:
        if not is_large(tensor):
            (torch.ops.stand_in.host_alias(tensor) if tensor.is_cuda else tensor).zero_()
        elif tensor.is_cpu:
            self.host.note_unwritten(tensor)


def _route_evenly(chosen: torch.Tensor, scores: torch.Tensor, dim: int) -> None:
    """Among scores without values, every token would choose the same experts."""
    rows, experts = torch.ops.stand_in.host_alias(chosen).movedim(dim, -1), scores.size(dim)
    if count := rows.size(-1):
        tokens = torch.arange(rows.numel() // count).view(*rows.shape[:-1], 1)
        rows.copy_((tokens + torch.arange(count) * (experts // count)) % experts)


def _draw(kernel, keys, tensor, *args, **kwargs):
    """An initial weight takes its host memory, but zeros are much quicker than random numbers."""
    return tensor.zero_() if is_large(tensor) else kernel.call_boxed(keys, tensor, *args, **kwargs)


def _cleared(tensor: torch.Tensor) -> torch.Tensor:
    """A kernel may read a small part of it, and zero is a valid index too. Whole pages are handed back."""
    start = tensor.data_ptr()
    stop = start + tensor.untyped_storage().nbytes()
    first, last = min(start + -start % mmap.PAGESIZE, stop), stop - stop % mmap.PAGESIZE
    ctypes.memset(start, 0, first - start)
    if last >= first:
        _libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(last - first), mmap.MADV_DONTNEED)
        ctypes.memset(last, 0, stop - last)
    return tensor


def _form(leaf):
    return (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, torch.Tensor) else (type(leaf), leaf)


def _on_meta(op, args, kwargs):
    """Each result's shape, strides and dtype, and which of the tensor arguments it is, if any."""

    def like(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    args, kwargs = tree_map_only(torch.Tensor, like, (args, kwargs))
    place = {
        id(t): i for i, t in enumerate(t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor))
    }
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction(), torch.no_grad():
        try:
            results, structure = tree_flatten(_META.get(op, op)(*args, **kwargs))
        except (NotImplementedError, RuntimeError):
            if torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags:
                return None
            raise
    return [
        (r.shape, r.stride(), r.dtype, place.get(id(r))) if isinstance(r, torch.Tensor) else r
        for r in results
    ], structure


def _rms_norm(input, shape, weight, eps):
    deviations = input.new_empty(*input.shape[: -len(shape)], *[1] * len(shape), dtype=torch.float32)
    return _cleared(input.new_empty(input.shape)), deviations


def _rms_norm_backward(gradient, input, shape, deviations, weight, wanted):
    return tuple(
        _cleared(like.new_empty(like.shape)) if is_wanted else None
        for like, is_wanted in zip((input, weight), wanted, strict=True)
    )


_RMS_NORM = {"_fused_rms_norm": _rms_norm, "_fused_rms_norm_backward": _rms_norm_backward}


def _grouped_mm(first, second, offs=None, bias=None, out_dtype=None):
    """The meta kernel takes bf16 only, and CUDA's any dtype."""
    return torch.ops.aten._grouped_mm(first.bfloat16(), second.bfloat16(), offs).to(out_dtype or first.dtype)


_META = {torch.ops.aten._grouped_mm.default: _grouped_mm}


def _numbers_as_tensors(op, args, tensors: list[torch.Tensor]):
    """A Python kernel is given a number where the caller gave one for a tensor, but cannot pass that on."""
    return [
        torch.tensor(value, dtype=torch.result_type(tensors[0], value))
        if isinstance(value, Number) and isinstance(argument.type, torch.TensorType)
        else value
        for value, argument in zip(args, op._schema.arguments, strict=False)
    ]


def _flops(op, args, kwargs, result) -> int:
    operands = [value for value in args if not isinstance(value, torch.dtype)]
    flops = flop_registry[op.overloadpacket](*operands, out_val=result)
    return flops // 2 if named_arguments(op, args, kwargs).get("is_causal") else flops
