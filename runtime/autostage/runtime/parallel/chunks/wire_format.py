"""Tensors that enter or leave a chunk, and their form on the wire."""

from collections.abc import Sequence

import torch
from torch import fx

from autostage.api.errors import UserError
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.program import source_of, value
from autostage.runtime.capture.sizes import SizeValues, expression


class WireFormat:
    """Converts a chunk's inputs or outputs to and from contiguous tensors that can be sent.

    Each travels in its traced memory order, so a transposed one needs no copy and keeps the strides that
    later ops expect.
    """

    def __init__(self, dataflow: Dataflow, nodes: Sequence[fx.Node], is_batch: bool = False) -> None:
        """With `is_batch`, the tensors come from the loader and are not permuted."""
        self._sizes = dataflow.program.sizes
        self.nodes = nodes
        self.needs_grad = [node in dataflow.needs_grad for node in self.nodes]
        self._traced = [value(node) for node in self.nodes]
        self._dtypes = [dataflow.wire_dtype(node) for node in self.nodes]
        self._orders = [None if is_batch else self._memory_order(tensor) for tensor in self._traced]

    def pack(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        packed = []
        for node, tensor, dtype, order, wanted in zip(
            self.nodes, tensors, self._dtypes, self._orders, self.needs_grad, strict=True
        ):
            if torch.promote_types(tensor.dtype, value(node).dtype) != value(node).dtype:
                raise UserError(
                    f"a value{source_of(node)} is {tensor.dtype} on this device but was traced as "
                    f"{value(node).dtype}, so a cut would round it; give it its dtype with .to()",
                    "GraphChanged",
                )
            tensor = tensor if wanted else tensor.detach()
            packed.append((tensor.permute(order) if order else tensor).to(dtype).contiguous())
        return tuple(packed)

    def unpack(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [
            tensor.permute([order.index(d) for d in range(len(order))]) if order else tensor
            for tensor, order in zip(tensors, self._orders, strict=True)
        ]

    def buffer(self, index: int, values: SizeValues, device: torch.device) -> torch.Tensor:
        shape, order = self._sizes.local_shape(self.nodes[index], values), self._orders[index]
        shape = [shape[dimension] for dimension in order] if order else shape
        return torch.empty(shape, dtype=self._dtypes[index], device=device)

    def buffers(self, values: SizeValues, device: torch.device) -> list[torch.Tensor]:
        return [self.buffer(index, values, device) for index in range(len(self.nodes))]

    def _memory_order(self, tensor: torch.Tensor) -> list[int] | None:
        if not all(map(self._sizes.is_known, tensor.stride())):
            return None
        strides = [self._sizes.evaluate(expression(s), self._sizes.example_values) for s in tensor.stride()]
        order = sorted(range(len(strides)), key=lambda dimension: -strides[dimension])
        return None if 0 in strides or order == sorted(order) else order
