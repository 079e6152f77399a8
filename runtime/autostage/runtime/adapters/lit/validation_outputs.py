"""Carries what each `validation_step` leaves behind to the one process that ends the validation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from autostage.runtime.adapters.common.refusal import refused
from autostage.runtime.torch_private import tree_flatten, tree_unflatten

_SAMPLES = "samples"


@dataclass
class _Leaf:
    """How a tensor, or a Python number, was turned into rows."""

    dimensions: int
    dtype: torch.dtype
    is_number: bool


class ValidationOutputs:
    """Packs nested values into tensors with a row for each sample, and unpacks them batch by batch."""

    def __init__(self) -> None:
        self._layout: tuple[Any, list[Any]] | None = None

    def pack(self, values: Any, like: torch.Tensor) -> dict[str, torch.Tensor]:
        """`like` is a tensor of the batch, with a row for each sample."""
        (leaves, structure), samples = tree_flatten(values), like.shape[0]
        rows = {_SAMPLES: like.new_full((samples,), samples, dtype=torch.int64)}
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, torch.SymInt | torch.SymFloat | Real) and not isinstance(leaf, bool):
                dtype = torch.int64 if isinstance(leaf, torch.SymInt | int) else torch.float64
                rows[str(index)] = like.new_full((samples, 1), leaf, dtype=dtype)  # type: ignore[arg-type]
                leaves[index] = _Leaf(0, dtype, True)
            elif isinstance(leaf, torch.Tensor):
                # A sample's row holds a part of the tensor if it can, and else a copy.
                is_divided = bool(leaf.ndim) and statically_known_true(leaf.numel() % samples == 0)
                flat = leaf.detach().reshape(samples if is_divided else 1, -1)
                rows[str(index)] = flat if is_divided else flat.expand(samples, -1)
                for dimension, size in enumerate(leaf.shape):
                    rows[f"{index}/{dimension}"] = like.new_full((samples,), size, dtype=torch.int64)
                rows[f"{index}/divided"] = like.new_full((samples,), is_divided, dtype=torch.int64)
                leaves[index] = _Leaf(leaf.ndim, leaf.dtype, False)
            elif not isinstance(leaf, bool | None):
                raise refused(
                    f"keeping a {type(leaf).__name__} in validation_step", "keep tensors or numbers"
                )
        if self._layout and self._layout[0] != structure:
            raise refused(
                "a validation_step that keeps other outputs for some batches", "keep the same for all"
            )
        self._layout = structure, leaves
        return rows

    def unpack(self, rows: dict[str, torch.Tensor]) -> Iterator[Any]:
        assert self._layout
        (structure, leaves), start = self._layout, 0
        while start < len(rows[_SAMPLES]):
            stop = start + int(rows[_SAMPLES][start])
            own = {name: tensor[start:stop] for name, tensor in rows.items()}
            yield tree_unflatten([_unpacked(leaf, str(i), own) for i, leaf in enumerate(leaves)], structure)
            start = stop


def _unpacked(leaf: Any, name: str, rows: dict[str, torch.Tensor]) -> Any:
    if not isinstance(leaf, _Leaf):
        return leaf
    if leaf.is_number:
        return rows[name][0].item()
    shape = [int(rows[f"{name}/{dimension}"][0]) for dimension in range(leaf.dimensions)]
    held = rows[name] if rows[f"{name}/divided"][0] else rows[name][:1]
    return held[:, : math.prod(shape) // len(held)].reshape(shape).to(leaf.dtype)
