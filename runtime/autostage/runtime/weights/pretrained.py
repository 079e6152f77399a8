"""Finds the weights that transformers renames, fuses or splits as it loads them.

`from_pretrained` is given tensors that hold no values and record what is done to them. The record then
says which stored bytes make up any part of a weight.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autostage.runtime.model.deferred_init import build_deferred, is_pretrained, reads_values
from autostage.runtime.tensor_io.files import StoredTensor
from autostage.runtime.tensor_io.pieces import narrowed
from autostage.runtime.torch_private import named_arguments, tree_leaves, tree_map_only, written_arguments

_CPU = torch.device("cpu")
_SAME_VALUES = {"alias", "clone", "detach", "_to_copy"}


class ConvertedTensor(torch.Tensor):
    """A lazy tensor that stands for a stored one, or for one result of an op on such tensors."""

    origin: "StoredTensor | ConvertedTensor | _Op"

    def __new__(cls, like: torch.Tensor, origin: "StoredTensor | ConvertedTensor | _Op") -> "ConvertedTensor":
        tensor = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=_CPU)
        tensor.origin = origin
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        written = written_arguments(func, args, kwargs)
        if any(isinstance(tensor, cls) for tensor in written):
            raise NotImplementedError(
                f"transformers applies {func} to a stored weight; load it in Training.model"
            )
        if (
            written
            or torch.Tag.data_dependent_output in func.tags
            or not (func.is_view or reads_values(func))
        ):
            return _run(func, args, kwargs, lambda: None)
        on_meta = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        results = func(*on_meta[0], **{**on_meta[1], **({"device": "meta"} if "device" in kwargs else {})})
        if isinstance(results, torch.Tensor):
            return cls(results, _Op(func, args, kwargs, 0))
        return [cls(result, _Op(func, args, kwargs, index)) for index, result in enumerate(results)]

    def read(self, offsets: Sequence[int], into: torch.Tensor, advance: Callable[[], None]) -> None:
        """Fills `into` with the part that starts at `offsets`, as `StoredTensor.read` does."""
        self.origin.read(offsets, into, advance)


class _Op:
    """A recorded op on stored tensors, which can produce any part of its result."""

    def __init__(self, func: Any, args: Any, kwargs: Any, index: int) -> None:
        self._func, self._args, self._kwargs, self._index = func, args, kwargs, index

    def read(self, offsets: Sequence[int], into: torch.Tensor, advance: Callable[[], None]) -> None:
        name, first = _name(self._func), self._args[0]
        if name in _SAME_VALUES:
            first.read(offsets, into, advance)
        elif name in ("cat", "stack") and all(isinstance(part, ConvertedTensor) for part in first):
            dimension = named_arguments(self._func, self._args, self._kwargs)["dim"] % into.ndim
            position = -offsets[dimension]
            for part in first:
                size = part.shape[dimension] if name == "cat" else 1
                start, stop = max(position, 0), min(position + size, into.shape[dimension])
                before, after = offsets[:dimension], offsets[dimension + 1 :]
                if start < stop and name == "cat":
                    rows = into.narrow(dimension, start, stop - start)
                    part.read([*before, start - position, *after], rows, advance)
                elif start < stop:
                    part.read([*before, *after], into.select(dimension, start), advance)
                position += size
        else:
            into.copy_(narrowed(_whole(self, advance), offsets, into.shape))

    def run(self, advance: Callable[[], None]) -> torch.Tensor:
        return tree_leaves(_run(self._func, self._args, self._kwargs, advance))[self._index]


_whole = lru_cache(maxsize=1)(_Op.run)
"""Caches the last result, since a weight is read in several pieces, one after the other."""
forget_converted_values = _whole.cache_clear


def _run(func: Any, args: Any, kwargs: Any, advance: Callable[[], None]) -> Any:
    def values(tensor: ConvertedTensor) -> torch.Tensor:
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
        tensor.read([0] * tensor.ndim, whole, advance)
        return whole

    args, kwargs = tree_map_only(ConvertedTensor, values, (args, kwargs))
    return func(*args, **kwargs)


def _name(func: Any) -> str:
    return func.overloadpacket.__name__


def _on_meta(tensor: torch.Tensor | StoredTensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def lazily(source: StoredTensor | ConvertedTensor, dtype: torch.dtype) -> ConvertedTensor:
    """Returns a tensor whose ops are put off until a part of their result is read."""
    return ConvertedTensor(torch.empty(source.shape, dtype=dtype, device="meta"), source)


def can_convert(folder: Path, model: nn.Module) -> bool:
    return is_pretrained(model) and (folder / "config.json").is_file()


def convert(stored: Mapping[str, StoredTensor], model: Any) -> dict[str, ConvertedTensor]:
    """The weights and buffers that transformers makes of the stored tensors, by the model's names."""

    def load() -> nn.Module:
        state = {key: ConvertedTensor(_on_meta(tensor), tensor) for key, tensor in stored.items()}
        configuration, dtype = copy.deepcopy(model.config), next(model.parameters()).dtype
        return type(model).from_pretrained(None, config=configuration, state_dict=state, dtype=dtype)

    tensors = build_deferred(load, 0).model.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, ConvertedTensor)}
