"""Parameters that take memory only once something needs their values."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autostage.runtime.model.deferred_init import SET_DATA, AnonymousPages

_VIEWS = {"T", "mT", "H", "mH", "real", "imag"}
_WITHOUT_VALUES = {
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "storage_offset"),
    *("is_floating_point", "is_complex", "is_contiguous", "get_device", "__len__", "__hash__"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "__set__", "__get__"),
    *("_has_compatible_shallow_copy_type", "empty_like", "zeros_like", "ones_like", "new_empty", "new_zeros"),
}
_CASTS = {"to", "cpu", "float", "half", "bfloat16", "double"}


@dataclass
class WeightOrigin:
    """Where an unread weight's values come from."""

    name: str
    """Its name in the model that was loaded or constructed."""
    read: Callable[[torch.Tensor], None]
    """Fills a tensor of its first shape and dtype."""
    folder: Path | None = None
    """The folder that it is stored in."""
    construct: Callable[[], nn.Module] | None = None
    """If it is not stored, builds its model again."""


class PendingValues:
    """The memory of an unread weight and its aliases, and what is to be written there."""

    def __init__(self, origin: WeightOrigin, shape: torch.Size, dtypes: list[torch.dtype]) -> None:
        """`dtypes` are the one that it was made in, and those that it has been cast to since."""
        self.origin, self.dtypes, self.is_filled = origin, dtypes, False
        like = torch.empty(shape, dtype=dtypes[-1], device="meta")
        self.memory = AnonymousPages(like.nbytes).like(like)

    def read(self) -> torch.Tensor:
        values = torch.empty(self.memory.shape, dtype=self.dtypes[0], device="cpu")
        self.origin.read(values)
        for dtype in self.dtypes[1:]:
            values = values.to(dtype)
        return values

    def fill(self) -> None:
        if not self.is_filled:
            self.memory.copy_(self.read())
            self.is_filled = True


_made: list[weakref.ref["UnreadWeight"]] = []


class UnreadWeight(nn.Parameter):
    """A parameter over untouched memory, which is filled before any call that is not known to ignore values.

    So a script may do to it whatever it likes, and pays only for the weights that it looks at.
    """

    pending: PendingValues | None

    @classmethod
    def of(cls, pending: PendingValues, requires_grad: bool) -> "UnreadWeight":
        weight = torch.Tensor._make_subclass(cls, pending.memory, requires_grad)
        weight.pending = pending
        _made.append(weakref.ref(weight))
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        attribute = getattr(getattr(func, "__self__", None), "__name__", "") if name == "__get__" else ""
        with torch._C.DisableTorchFunctionSubclass():
            if func == SET_DATA and isinstance(args[0], cls):
                args[0].pending = unread(args[1])
                return func(*args)
            if args and (pending := unread(args[0])):
                if name == "detach" or attribute == "data":
                    return cls.of(pending, False)
                if name in _CASTS and (cast := args[0]._cast(func, args[1:], kwargs)) is not None:
                    return cast
            if name not in _WITHOUT_VALUES or attribute in _VIEWS or func == SET_DATA:
                _fill_all([*args, *kwargs.values()])
            return func(*args, **kwargs)

    def _cast(self, func: Any, args: Any, kwargs: Any) -> "UnreadWeight | None":
        if kwargs or (self.requires_grad and torch.is_grad_enabled() and not _moves_only(self, func, args)):
            return None
        result = func(torch.empty(0, dtype=self.dtype), *args)
        if not result.is_cpu:
            return None
        if result.dtype == self.dtype:
            return self
        assert self.pending
        return self.of(
            PendingValues(self.pending.origin, self.shape, [*self.pending.dtypes, result.dtype]), False
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        copied: nn.Parameter
        if pending := unread(self):
            copied = self.of(PendingValues(pending.origin, self.shape, pending.dtypes), self.requires_grad)
        else:
            copied = nn.Parameter(self.data.clone(), self.requires_grad)
        return memo.setdefault(id(self), copied)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _fill_all([self])
        return nn.Parameter(self.data, self.requires_grad).__reduce_ex__(protocol)


def _moves_only(weight: torch.Tensor, func: Any, args: Any) -> bool:
    return func(torch.empty(0, dtype=weight.dtype), *args).dtype == weight.dtype


def unread(value: Any) -> PendingValues | None:
    """Returns what a weight still waits for, or None if it has its values."""
    pending = vars(value).get("pending") if isinstance(value, UnreadWeight) else None
    return pending if pending and not pending.is_filled else None


def _fill_all(values: Any) -> None:
    for value in values:
        if isinstance(value, list | tuple):
            _fill_all(value)
        elif pending := unread(value):
            pending.fill()


def keep_unread(model: nn.Module) -> None:
    """Exempts the model's weights from `settle`."""
    kept = {id(unread(weight)) for weight in model.parameters()} - {id(None)}
    _made[:] = [reference for reference in _made if id(unread(reference())) not in kept]


def any_unsettled() -> bool:
    return any(unread(reference()) for reference in _made)


def settle() -> None:
    """Makes ordinary parameters of all that are still in use, such as those of a teacher model."""
    while _made:
        if (weight := _made.pop()()) is not None:
            _fill_all([weight])
            del weight.pending
            weight.__class__ = nn.Parameter  # type: ignore[assignment]
