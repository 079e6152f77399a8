"""Runs a model factory once with its true random numbers, keeping only some pieces of its weights.

Each large parameter gets address space of its own, but memory only while an op needs its values. Most
initialisers are deferred, so numbers that are overwritten later, or are another rank's, are never drawn.
Any other value is cut down to the wanted pieces as soon as the factory turns to the next weight.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from autostage.runtime.model.deferred_init import (
    AnonymousPages,
    DeferredModel,
    any_alive,
    build,
    build_materialized,
    cached_model_error,
    defer,
    is_large,
    reads_values,
    state_tensors,
    storage_of,
    watching_parameters,
)
from autostage.runtime.tensor_io.pieces import TensorPiece
from autostage.runtime.torch_private import TorchDispatchMode, tree_leaves, written_arguments
from autostage.runtime.weights.deferred_ops import DeferredOp

_OVERWRITES = {"normal_", "uniform_", "fill_", "zero_", "copy_", "random_", "bernoulli_"}


class _FullValueNeeded(BaseException):
    """Raised when the factory needs values that were not kept.

    It is no Exception, so that the factory's own handlers let it through.
    """


class _Weight:
    """One large parameter while the factory runs.

    Its value is in `given`, or in memory, or else is what `deferred` makes of the saved pieces.
    """

    def __init__(self, value: torch.Tensor, pieces: list[TensorPiece]) -> None:
        self._pages = AnonymousPages(value.nbytes)
        self.tensor = self._pages.like(value)
        self.pieces = [piece for piece in pieces if piece.whole_shape == value.shape]
        self.given: torch.Tensor | None = value
        self.deferred: list[DeferredOp] = []
        self.saved = self.in_memory = self.unsaved = self.written = self.aliased = False
        self.complete = True
        """Whether all of its values are right, and not only those of the pieces."""

    def discard_value(self) -> None:
        self.given, self.deferred = None, []
        self.saved, self.unsaved, self.complete = False, False, True

    def materialize(self, needed: range | None = None) -> None:
        if self.in_memory:
            return
        if self.given is not None:
            self.tensor.copy_(self.given)
            self.given, self.unsaved = None, True
        elif self.saved:
            self.complete = sum(piece.values.numel() for piece in self.pieces) == self.tensor.numel()
            for piece in self.pieces:
                if piece.values.dtype != self.tensor.dtype:
                    raise _FullValueNeeded
                piece.within(self.tensor).copy_(piece.values)
        for op in self.deferred:
            op.run(self.tensor, needed)
        self.in_memory = True

    def evict(self) -> None:
        if self.given is not None or self.unsaved:
            if _is_low_rank_factor(self.tensor):
                return
            _copy(self.tensor if self.given is None else self.given, self.pieces)
            self.discard_value()
            self.saved = True
        self._pages.release()
        self.in_memory = False

    def copy_out(self, pieces: list[TensorPiece]) -> None:
        """Fills `pieces`, which are parts of `self.pieces`.

        Nothing may read or write the weight afterwards.
        """
        if pieces and (self.deferred or not self.saved):
            views = [piece.within(self.tensor) for piece in pieces]
            start = min(int(view.storage_offset()) for view in views)
            stop = max(int(view[(-1,) * view.ndim].storage_offset()) for view in views) + 1
            self.materialize(range(start, stop))
            _copy(self.tensor, pieces)
            self.evict()


class _PartialInit(TorchDispatchMode):
    """Runs a factory with only the weights that the current op touches in memory."""

    def __init__(self, pieces: Sequence[list[TensorPiece]], advance: Callable[[], None]) -> None:
        """`pieces` has a list for each large parameter, in the order in which they are made."""
        super().__init__()
        self._pieces, self._advance = iter(pieces), advance
        self._pieces_of: dict[int, list[TensorPiece]] = {}
        self._made: list[nn.Parameter] = []
        self._weights: dict[StorageWeakRef | None, _Weight] = {}
        self._made_from: dict[StorageWeakRef | None, list[tuple[range, _Weight]]] = defaultdict(list)
        self._active: list[_Weight] = []
        self._inside = False

    def run(self, factory: Callable[[], nn.Module], seed: int) -> nn.Module:
        with watching_parameters(self._constructed, self._assigned, self._exported), self:
            model = build(factory, seed)
        self._set_active([])
        return model

    def deferred_model(self, model: nn.Module) -> tuple[DeferredModel, list[StorageWeakRef | None]]:
        """Ends the run. Also returns the storages that it used, which hold no values."""
        defer(filter(self.weight_of, model.parameters()))
        result = DeferredModel.of(model, self._made), list(self._weights)
        for records in (self._made, self._weights, self._made_from):
            records.clear()
        return result

    def weight_of(self, value: Any) -> _Weight | None:
        return self._weights.get(storage_of(value))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._inside or not reads_values(func):
            return func(*args, **kwargs)
        self._advance()
        values, written = tree_leaves((args, kwargs)), written_arguments(func, args, kwargs)
        for value in values:  # A parameter no longer shares memory with the tensor that it was made from.
            for _, weight in self._made_from.get(storage_of(value), ()):
                if weight.written or any(value is other for other in written):
                    raise _FullValueNeeded
        if not (weights := [weight for weight in map(self.weight_of, values) if weight]):
            result = func(*args, **kwargs)
            if is_large(result) and not any(map(storage_of, values)):  # It begins the next weight.
                self._set_active([])
            return result
        self._set_active(weights)
        changed = [weight for weight in map(self.weight_of, written) if weight]
        if any(weight.aliased for weight in changed):
            raise _FullValueNeeded
        for weight in changed:
            weight.written = True
        read = weights
        if changed and written[0] is args[0]:
            target, overwrites = weights[0], func.overloadpacket.__name__ in _OVERWRITES
            same_dtype = args[0].dtype == target.tensor.dtype
            if overwrites and args[0].nbytes == target.tensor.nbytes and target not in weights[1:]:
                target.discard_value()
            settled = target.given is None and not target.unsaved
            if settled and same_dtype and DeferredOp.can_hold(func, args, kwargs):
                target.evict()
                target.deferred.append(DeferredOp.skip(func, args, kwargs))
                return args[0]
            if overwrites or torch.Tag.pointwise in func.tags:
                read = weights[1:]
        for weight in weights:
            weight.materialize()
        if not all(weight.complete for weight in read):
            raise _FullValueNeeded
        for weight in changed:
            weight.unsaved = True
        return func(*args, **kwargs)

    def _set_active(self, weights: list[_Weight]) -> None:
        for weight in self._active:
            if weight not in weights:
                weight.evict()
        self._active = weights

    def _constructed(self, parameter: nn.Parameter) -> None:
        if is_large(parameter):
            self._made.append(parameter)
            self._pieces_of[id(parameter)] = next(self._pieces, [])
            with self._unwatched():
                parameter.data = self._adopt(parameter.data, self._pieces_of[id(parameter)])

    def _assigned(self, tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Handles `tensor.data = value`, which is also how a module changes its dtype."""
        if self._inside or id(tensor) not in self._pieces_of:
            return value
        with self._unwatched():
            if storage_of(value) is not None and storage_of(value) == storage_of(tensor):
                if not value.is_set_to(tensor):
                    raise _FullValueNeeded
                return value
            pieces = self._pieces_of[id(tensor)]
            if earlier := self.weight_of(tensor):
                earlier.pieces = []
            return self._adopt(value.detach(), pieces) if value.is_cpu and value.numel() else value

    def _exported(self, tensor: torch.Tensor) -> None:
        """Handles a weight's export to NumPy or to a list, after which no op shows what is done with it."""
        if self.weight_of(tensor):
            raise _FullValueNeeded

    def _adopt(self, value: torch.Tensor, pieces: list[TensorPiece]) -> torch.Tensor:
        self._advance()
        source, given = self.weight_of(value), value
        self._set_active([source] if source else [])
        if source:
            source.materialize()
            if not source.complete:
                raise _FullValueNeeded
            given = value.clone()
        weight = _Weight(given, pieces)
        weight.aliased = source is not None
        span = range(value.data_ptr(), value[(-1,) * value.ndim].data_ptr() + 1)
        for other_span, other in self._made_from[storage_of(value)]:
            if span.start < other_span.stop and other_span.start < span.stop:
                weight.aliased = other.aliased = True
        self._made_from[storage_of(value)].append((span, weight))
        self._weights[storage_of(weight.tensor)] = weight
        self._active.append(weight)
        return weight.tensor

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        self._inside = True
        try:
            yield
        finally:
            self._inside = False


def initialize_pieces(
    factory: Callable[[], nn.Module],
    seed: int,
    deferred: DeferredModel,
    held: Iterable[TensorPiece],
    needed: Iterable[TensorPiece],
    advance: Callable[[], None] = lambda: None,
) -> None:
    """Gives the `needed` pieces the values of `build_materialized`.

    They are parts of the `held` ones, whose memory is used along the way. Keys are the model's names.
    """
    held_by_name, needed_by_name = _by_key(held), _by_key(needed)
    with suppress(_FullValueNeeded):
        mode = _PartialInit([held_by_name.get(name or "", []) for name in deferred.creation_order], advance)
        tensors = _checked(mode.run(factory, seed), deferred)
        for name, pieces in needed_by_name.items():
            if not (weight := mode.weight_of(tensors[name])):
                _copy(tensors[name], pieces)
            elif weight.pieces == held_by_name[name] and weight.tensor.is_set_to(tensors[name]):
                weight.copy_out(pieces)
            else:
                raise _FullValueNeeded
            advance()
        return
    # The factory read a weight whose value was gone, and could not be drawn again.
    tensors = _checked(build_materialized(factory, seed, advance), deferred)
    for name, pieces in needed_by_name.items():
        _copy(tensors[name], pieces)
        advance()


def build_exact_deferred(
    factory: Callable[[], nn.Module], seed: int, advance: Callable[[], None]
) -> DeferredModel:
    """Builds a deferred model whose other tensors and attributes, random ones too, have their true values."""
    with suppress(_FullValueNeeded):
        mode = _PartialInit([], advance)
        deferred, emptied = mode.deferred_model(mode.run(factory, seed))
        if not any_alive(emptied):  # Else a buffer, an attribute or a closure holds a weight's values.
            return deferred
    return DeferredModel.of(build_materialized(factory, seed, advance), [])


def _is_low_rank_factor(weight: torch.Tensor) -> bool:
    """Such a weight stays whole: it is small, and peft casts it again after it has made all the others."""
    return (
        weight.ndim == 2 and min(weight.shape) <= min(256, max(weight.shape) / 4) and weight.nbytes <= 2**25
    )


def _checked(model: nn.Module, deferred: DeferredModel) -> dict[str, torch.Tensor]:
    tensors, earlier = state_tensors(model), state_tensors(deferred.model)
    if any(name and name in tensors and tensors[name] is earlier[name] for name in deferred.creation_order):
        raise cached_model_error()
    return tensors


def _copy(whole: torch.Tensor, pieces: list[TensorPiece]) -> None:
    for piece in pieces:
        piece.values.copy_(piece.within(whole.detach()))


def _by_key(pieces: Iterable[TensorPiece]) -> dict[str, list[TensorPiece]]:
    by_key: dict[str, list[TensorPiece]] = defaultdict(list)
    for piece in pieces:
        by_key[piece.key].append(piece)
    return by_key
