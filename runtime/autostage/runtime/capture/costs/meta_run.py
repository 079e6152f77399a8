"""Runs one op forwards and backwards on meta tensors, and watches what it allocates and what it keeps."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from autostage.runtime.torch_private import TorchDispatchMode, tree_flatten, tree_leaves


@dataclass(frozen=True)
class TensorMetadata:
    """A tensor's shape, strides and dtype, without its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorMetadata":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")


@dataclass(frozen=True)
class MetaOperand:
    """One tensor argument of an op, and how the op uses it."""

    form: TensorMetadata
    read_as: torch.dtype
    """The dtype that autocast casts it to."""
    needs_grad: bool
    is_written: bool


@dataclass
class MetaRun:
    """What one op allocated, and saved for its backward pass, when it ran on meta tensors.

    Storages are numbered: first the operands', then those of `new_bytes`.
    """

    results: list[tuple[TensorMetadata, int] | None]
    structure: Any
    new_bytes: list[int]
    saved: set[int]
    casts: dict[int, int] = field(default_factory=dict)
    """Maps each new storage that is a cast of an operand to that operand."""
    forward_scratch_bytes: int = 0
    """The forward pass's peak allocation, minus its results."""
    backward_scratch_bytes: int = 0
    """The backward pass's peak allocation, minus the operands' gradients."""


class _Allocations(TorchDispatchMode):
    """Numbers the storages that ops allocate, and tracks their live and peak bytes."""

    def __init__(self, operands: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self.live_bytes = self.peak_bytes = 0
        self._numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        for operand in operands:
            self.number(operand)

    def number(self, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        if storage not in self._numbers:
            self._numbers[storage] = len(self.sizes)
            self.sizes.append(storage.nbytes())
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())
        return self._numbers[storage]

    def restart(self) -> None:
        self.live_bytes = self.peak_bytes = 0

    def _change(self, size_bytes: int) -> None:
        self.live_bytes += size_bytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self.number(leaf)
        return result


def run_on_meta(
    call: Callable[[list[torch.Tensor]], Any], operands: Sequence[MetaOperand], back: bool
) -> MetaRun:
    """Runs `call` with a meta tensor for each operand. With `back`, it runs the backward pass too."""
    leaves = [operand.form.empty().requires_grad_(operand.needs_grad) for operand in operands]
    given = [leaf.clone() if o.is_written else leaf for leaf, o in zip(leaves, operands, strict=True)]
    allocations, saved, casts = _Allocations(given), set[int](), dict[int, int]()

    def save(tensor: torch.Tensor) -> torch.Tensor:
        saved.add(allocations.number(tensor))
        return tensor.detach()

    def read(index: int) -> torch.Tensor:
        tensor = given[index].to(operands[index].read_as)
        if tensor is not given[index]:
            casts[allocations.number(tensor)] = index
        return tensor

    allocations.restart()
    with allocations, saved_tensors_hooks(save, lambda tensor: tensor):
        flat, structure = tree_flatten(call(list(map(read, range(len(given))))))
    results = [
        (TensorMetadata.of(t), allocations.number(t)) if isinstance(t, torch.Tensor) else None for t in flat
    ]
    outcome = MetaRun(results, structure, allocations.sizes[len(given) :], saved, casts)
    made = {number for _, number in filter(None, results) if number >= len(given)}
    outcome.forward_scratch_bytes = allocations.peak_bytes - sum(allocations.sizes[n] for n in made)

    roots = [t for t in flat if isinstance(t, torch.Tensor) and t.requires_grad]
    if back and roots:
        requiring_grad = [leaf for leaf in leaves if leaf.requires_grad]
        with allocations:
            seeds = list(map(torch.empty_like, roots))
            allocations.restart()
            torch.autograd.grad(roots, requiring_grad, seeds, allow_unused=True)
        outcome.backward_scratch_bytes = max(
            allocations.peak_bytes - sum(t.nbytes for t in requiring_grad), 0
        )
    return outcome
