"""Makes real tensors to call one op of a traced program with."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from autostage.runtime.capture.analysis.aliases import written_inputs
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.program import arguments, kind, tensors, value
from autostage.runtime.capture.sizes import SYMBOLIC, SizeValues, expression
from autostage.runtime.torch_private import tree_flatten, tree_unflatten

_POOL_BYTES = 2**26
_TILE = 2**16
_ALIGNMENT = 64
# Outside their domain these take a slow path, or stop the GPU.
_NEED_FRACTIONS = ("log", "sqrt", "rsqrt", "pow", "binary_cross_entropy", "bernoulli", "multinomial")


class OperandPool:
    """Random numbers, handed out in turn from a buffer that is larger than the caches.

    In training an op reads what was just written, and writes to memory that is cold. Here it reads cold
    memory and writes where the op before it wrote, which costs about the same.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._buffers: dict[torch.dtype, torch.Tensor] = {}
        self._next = 0

    def take(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Returns a random tensor. It shares memory with others, so nothing may write to it."""
        span = _span(shape, strides)
        if dtype not in self._buffers or span > len(self._buffers[dtype]):
            self._buffers.pop(dtype, None)
            tile = torch.empty(_TILE, device=self.device).uniform_(-0.1, 0.1).to(dtype)
            self._buffers[dtype] = tile.repeat(max(span, _POOL_BYTES // dtype.itemsize) // _TILE + 1)
        start = self._next if self._next + span <= len(self._buffers[dtype]) else 0
        self._next = start + -(-span // _ALIGNMENT) * _ALIGNMENT
        return self._buffers[dtype].as_strided(shape, strides, start).detach()


def operands(
    dataflow: Dataflow, op: fx.Node, values: SizeValues, pool: OperandPool
) -> tuple[Any, Any, list[Any]]:
    """The op's positional and keyword arguments, and the tensors among them that get a gradient."""
    sizes, receivers = dataflow.program.sizes, []

    def real(node: fx.Node, traced: Any) -> Any:
        if not isinstance(traced, torch.Tensor):
            return sizes.evaluate(expression(traced), values) if isinstance(traced, SYMBOLIC) else traced
        shape = sizes.shape(traced, values)
        strides = [sizes.evaluate(expression(stride), values) for stride in traced.stride()]
        if not (traced.is_floating_point() or traced.is_complex()):
            flat = torch.empty(_span(shape, strides), dtype=traced.dtype, device=pool.device)
            if traced.dtype == torch.bool:
                return flat.fill_(True).as_strided(shape, strides)
            return flat.random_(_index_limit(dataflow, op, values)).as_strided(shape, strides)
        # A weight's copy is made once in a step, so autocast's rounding is no part of the op's time.
        tensor = pool.take(shape, strides, torch.bfloat16 if dataflow.reads_copy(op, node) else traced.dtype)
        if kind(op).startswith(_NEED_FRACTIONS):
            tensor = tensor.abs().add_(0.1)
        if op in dataflow.needs_grad and node in dataflow.needs_grad:
            receivers.append(tensor.requires_grad_())
        if node in written_inputs(op):
            return tensor.clone()
        return tensor

    made = {}
    for node in op.all_input_nodes:
        leaves, structure = tree_flatten(value(node))
        made[node] = tree_unflatten([real(node, leaf) for leaf in leaves], structure)

    def bound(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return made[argument]
        # The trace ran on the CPU, and wrote that into factory calls and casts.
        return pool.device if isinstance(argument, torch.device) else argument

    return fx.node.map_aggregate(op.args, bound), fx.node.map_aggregate(op.kwargs, bound), receivers


def _index_limit(dataflow: Dataflow, op: fx.Node, values: SizeValues) -> int:
    """Returns the bound for random indices.

    Zero is valid for any op, but lookups get their table's whole range, or they would hit one cached row.
    """
    name, given = kind(op), arguments(op)
    if name not in ("embedding", "index_select", "gather"):
        return 1
    table = tensors(given["weight" if name == "embedding" else "self"])[0]
    shape = dataflow.program.sizes.shape(table, values)
    return max(shape[given.get("dim", 0)], 1) if shape else 1


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Returns the number of elements from a strided tensor's first to its last."""
    if not math.prod(shape):
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
