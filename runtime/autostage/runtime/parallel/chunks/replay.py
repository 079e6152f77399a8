"""Drops what one forward pass of a segment saves, and computes it again when the backward pass first asks."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdKeyDictionary

from autostage.runtime.compile.subgraphs import Subgraph
from autostage.runtime.cuda import gpus
from autostage.runtime.torch_private import tree_flatten, tree_map_only

_Derive = Callable[[Any], torch.Tensor]


class Replayed(NamedTuple):
    """A run of ops that the backward pass computes again."""

    subgraph: Subgraph
    is_random: bool
    weights: set[fx.Node]
    """The weights and buffers among its inputs."""
    changing: set[fx.Node]
    """The inputs in whose memory passes update a buffer. The replay works on copies of them."""


class _Dropped:
    """What autograd holds in place of a saved tensor."""

    def __init__(self, tape: "Tape") -> None:
        self.tape = tape
        self.tensor: torch.Tensor | None = None

    def get(self) -> torch.Tensor:
        if self.tensor is None:
            self.tape.replay()
        assert self.tensor is not None
        return self.tensor


@dataclass
class _Record:
    """What one run needs to be replayed, and what waits for that."""

    run: Replayed
    held: dict[fx.Node, Any]
    random_states: list[torch.Tensor]
    saved: list[weakref.ref[_Dropped]] = field(default_factory=list)
    """What its own ops saved, in order."""
    wanted: list[tuple[weakref.ref[_Dropped], int, _Derive]] = field(default_factory=list)
    """What kept ops saved of its outputs: the output's position, and how to get the tensor from it."""


class _Source(NamedTuple):
    """Says how to get a tensor again: from an output of a replayed run, or else from a value that is held."""

    record: _Record | None
    value: Any
    derive: _Derive
    dtype: torch.dtype
    offset: int


class Tape:
    """The saved tensors of one forward pass through a segment."""

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self._generators = [
            torch.default_generator,
            *([gpus.default_generator(device.index)] if on_gpu else []),
        ]
        self._autocast = partial(
            torch.autocast,
            device.type,
            torch.get_autocast_dtype(device.type),
            torch.is_autocast_enabled(device.type),
            torch.is_autocast_cache_enabled(),
        )
        self._records: list[_Record] = []
        self._made: set[fx.Node] = set()
        self._sources = WeakIdKeyDictionary()

    def run_replayed(self, run: Replayed, inputs: Sequence[Any]) -> Sequence[Any]:
        held = {
            node: given if node in run.weights - run.changing else _held(given, node in run.changing)
            for node, given in zip(run.subgraph.inputs, inputs, strict=True)
            if node not in self._made
        }
        record = _Record(
            run, held, [generator.get_state() for generator in self._generators if run.is_random]
        )

        def drop(_: torch.Tensor) -> _Dropped:
            dropped = _Dropped(self)
            record.saved.append(weakref.ref(dropped))
            return dropped

        self._records.append(record)
        with saved_tensors_hooks(drop, _Dropped.get):
            outputs = run.subgraph.function(*inputs)
        self._made.update(run.subgraph.outputs)
        for position, output in enumerate(outputs):
            for at, leaf in enumerate(_leaves(output)):
                self._note(leaf, record, position, partial(_leaf, at))
        return outputs

    def run_kept(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Sequence[Any]:
        with saved_tensors_hooks(self._pack, lambda get: get()):
            outputs: Sequence[Any] = function(*inputs)
        return outputs

    def copy_of(self, operand: Any, to_bf16: bool, flattened: bool, is_input: bool) -> Any:
        """Returns an operand in the form that an op reads.

        If the op saves that copy of a replayed value, or of an input of the segment, it is made again for it.
        """
        if not _is_dense(operand) or (copied := _converted(operand, to_bf16, flattened)) is operand:
            return operand
        if (found := self._origin(operand)) or is_input:
            record, origin, derive = found or (None, operand.detach(), lambda held: held)
            self._note(copied, record, origin, lambda given: _converted(derive(given), to_bf16, flattened))
        return copied

    def close(self) -> None:
        """Ends the forward pass, and lets go of the runs that the backward pass does not need."""
        self._sources.clear()
        read: set[fx.Node] = set()
        for record in reversed(list(self._records)):
            if record.saved or record.wanted or not read.isdisjoint(record.run.subgraph.outputs):
                read.update(record.run.subgraph.inputs)
            else:
                record.held.clear()
                self._records = [other for other in self._records if other is not record]

    def replay(self) -> None:
        records, self._records = self._records, []
        last_readers = {node: record for record in records for node in record.run.subgraph.inputs}
        values: dict[fx.Node, Any] = {}
        with torch.enable_grad(), self._autocast():
            for record in records:
                values |= self._replay(record, values)
                values = {n: v for n, v in values.items() if last_readers.get(n, record) is not record}

    def _replay(self, record: _Record, values: dict[fx.Node, Any]) -> dict[fx.Node, Any]:
        subgraph, waiting = record.run.subgraph, record.saved[::-1]

        def refill(tensor: torch.Tensor) -> None:
            if not waiting:
                raise RuntimeError("a recomputed pass saved more tensors than the forward pass did")
            if dropped := waiting.pop()():
                dropped.tensor = tensor.detach()

        inputs = [values[node] if node in values else record.held.pop(node) for node in subgraph.inputs]
        with self._drawing_again(record.random_states), saved_tensors_hooks(refill, lambda _: torch.empty(0)):
            outputs = subgraph.function(*inputs)
        if waiting:
            raise RuntimeError("a recomputed pass saved fewer tensors than the forward pass did")
        del inputs
        with torch.no_grad():
            for reference, position, derive in record.wanted:
                if dropped := reference():
                    dropped.tensor = derive(outputs[position]).detach()
        return dict(zip(subgraph.outputs, outputs, strict=True))

    @contextmanager
    def _drawing_again(self, states: Sequence[torch.Tensor]) -> Iterator[None]:
        present = [(generator, generator.get_state()) for generator in self._generators if states]
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)
        try:
            yield
        finally:
            for generator, state in present:
                generator.set_state(state)

    def _note(self, tensor: Any, record: _Record | None, origin: Any, derive: _Derive) -> None:
        """An empty tensor counts too. A rank without tokens must replay when its peers do, or they hang."""
        if _is_dense(tensor):
            source = _Source(record, origin, derive, tensor.dtype, int(tensor.storage_offset()))
            self._sources.setdefault(tensor.untyped_storage(), source)

    def _origin(self, tensor: torch.Tensor) -> tuple[_Record | None, Any, _Derive] | None:
        """Returns how to get a tensor again, if it is a view of one that can be."""
        source = self._sources.get(tensor.untyped_storage()) if _is_dense(tensor) else None
        if source is None or source.dtype != tensor.dtype:
            return None
        layout, shift = (tensor.shape, tensor.stride()), tensor.storage_offset() - source.offset

        def derive(given: Any) -> torch.Tensor:
            base: torch.Tensor = source.derive(given)
            return base.as_strided(*layout, base.storage_offset() + shift)

        return source.record, source.value, derive

    def _pack(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        if not (found := self._origin(tensor)):
            return tensor.detach().detach
        record, origin, derive = found
        if record is None:
            return partial(derive, origin)
        dropped = _Dropped(self)
        record.wanted.append((weakref.ref(dropped), origin, derive))
        return dropped.get


def _held(given: Any, changes: bool) -> Any:
    """Detaches an input: its node may lead back to the tape, and a replay must not add hooks to it."""

    def detached(tensor: torch.Tensor) -> torch.Tensor:
        return (tensor.detach().clone() if changes else tensor.detach()).requires_grad_(tensor.requires_grad)

    return (
        detached(given) if isinstance(given, torch.Tensor) else tree_map_only(torch.Tensor, detached, given)
    )


def _converted(tensor: torch.Tensor, to_bf16: bool, flattened: bool) -> torch.Tensor:
    tensor = tensor.bfloat16() if to_bf16 and tensor.dtype == torch.float32 else tensor
    return tensor.contiguous() if flattened and tensor.ndim > 2 else tensor


def _is_dense(given: Any) -> bool:
    return (
        isinstance(given, torch.Tensor)
        and given.layout == torch.strided
        and not (given.is_nested or given.is_conj() or given.is_neg())
    )


def _leaves(output: Any) -> list[Any]:
    return [output] if isinstance(output, torch.Tensor) else tree_flatten(output)[0]


def _leaf(at: int, output: Any) -> torch.Tensor:
    leaf: torch.Tensor = _leaves(output)[at]
    return leaf
