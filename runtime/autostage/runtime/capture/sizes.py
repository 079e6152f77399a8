"""The sizes in a program as formulas of the batch's dimensions.

A size is never sent between stages. Each stage works out the ones it needs from the few numbers
that describe a micro-batch, so a cut is legal wherever only tensors are live.
"""

import re
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress
from typing import Any

import sympy
import torch
from torch import fx

from autostage.api.errors import UserError
from autostage.runtime.data.batch import Batch, Dimension
from autostage.runtime.data.layout import BatchDimensions, same_extra
from autostage.runtime.data.samples import HOW_TO_PAD
from autostage.runtime.user_code.frames import is_user_file, user_line

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

SizeValues = tuple[int, ...]
"""A number for each of `SymbolicSizes.symbols`: the batch's dimensions, and then its facts."""
BatchFact = Callable[[Batch, SizeValues], int]
"""Computes on the host a number that describes a micro-batch. The value 0 must always be safe."""


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, SYMBOLIC) else size


def symbols_in(size: Any) -> set[Any]:
    return getattr(expression(size), "free_symbols", set())


@dataclass
class _Condition:
    """A branch on sizes that the trace took, and the user's line that has it."""

    holds: Any
    where: str


class SymbolicSizes:
    """The symbols of a trace, the formula of each size, and the conditions under which the trace holds."""

    def __init__(
        self, graph: fx.Graph, traced: list[torch.Tensor], example: Batch, batch: BatchDimensions
    ) -> None:
        self._example = example
        self._shapes = [[expression(size) for size in tensor.shape] for tensor in traced]
        self._sources: dict[Any, Dimension] = {}
        self._rows = {place: rows.per_sample for place, rows in batch.items()}
        for index, shape in enumerate(self._shapes):
            for dimension, size in enumerate(shape):
                symbol = sympy.sympify(size) / self._rows.get((index, dimension), 1)
                if symbol.is_Symbol:
                    self._sources.setdefault(symbol, (index, dimension))
        unread = {id(node.meta.get("val")) for node in graph.find_nodes(op="placeholder") if not node.users}
        self._is_read = [id(tensor) not in unread for tensor in traced]
        self.symbols = list(self._sources)
        self.example_values = self._read(example)
        self.batch_symbol = next((s for s in self.symbols if self._sources[s] in batch), None)
        """The number of samples, of which a batch dimension may be a multiple."""
        self.expressions = {
            node: expression(node.meta["val"])
            for node in graph.nodes
            if isinstance(node.meta.get("val"), SYMBOLIC) and self.is_known(node.meta["val"])
        }
        self._conditions = _user_conditions(traced, self)
        self.evaluate = lru_cache(maxsize=65536)(self._evaluate)
        self.facts: list[BatchFact] = []
        self.batch_dimensions = batch
        self.parts: dict[fx.Node, tuple[int, Callable[[SizeValues], int]]] = {}
        """For each value of which this rank has only some tokens: their dimension, and its size here."""

    def add_fact(self, fact: BatchFact) -> Any:
        """Registers a fact and returns its symbol. Every stage gets its value together with the sizes."""
        self.facts.append(fact)
        self.symbols.append(sympy.Symbol(f"fact{len(self.facts)}", integer=True))
        self.example_values += (0,)
        return self.symbols[-1]

    def is_known(self, size: Any) -> bool:
        """Whether the size follows from the batch's dimensions, rather than from the values in a tensor."""
        return symbols_in(size) <= self._sources.keys()

    def shape(self, tensor: torch.Tensor, values: SizeValues) -> list[int]:
        return [self.evaluate(expression(size), values) for size in tensor.shape]

    def local_shape(self, node: fx.Node, values: SizeValues) -> list[int]:
        """Returns the shape of this rank's tokens of a value."""
        shape = self.shape(node.meta["val"], values)
        if node in self.parts:
            dimension, size_at = self.parts[node]
            shape[dimension] = size_at(values)
        return shape

    def values_at(self, batch_size: int, lengths: Iterable[tuple[list[Dimension], int]] = ()) -> SizeValues:
        """Returns the symbols' values for a batch size and, optionally, sequence lengths."""
        given: dict[Any, int] = {dimension: size for group, size in lengths for dimension in group}
        return tuple(
            batch_size if symbol == self.batch_symbol else given.get(self._sources.get(symbol), traced)
            for symbol, traced in zip(self.symbols, self.example_values, strict=True)
        )

    def values_of(self, batch: Batch, ignored_extras: set[str]) -> SizeValues:
        """Returns the symbols' values for a batch, and refuses one that the program was not traced for."""
        example = self._example
        if [(p, t.ndim, t.dtype) for p, t in zip(batch.paths, batch.tensors, strict=True)] != [
            (p, t.ndim, t.dtype) for p, t in zip(example.paths, example.tensors, strict=True)
        ]:
            raise _refusal(
                f"a batch holds other tensors or types than the first ({', '.join(example.paths)})"
            )
        for path in example.extras.keys() - ignored_extras:
            if not same_extra(example.extras[path], batch.extras.get(path)):
                raise _refusal(f"{path} is not a tensor, yet changes between batches", "make it a tensor")
        dimensions = self._read(batch)
        values = dimensions + (0,) * len(self.facts)
        shaped = zip(batch.paths, batch.tensors, self._shapes, strict=True)
        for path, tensor, shape in compress(shaped, self._is_read):
            expected = [self.evaluate(size, values) for size in shape]
            if list(tensor.shape) != expected:
                raise _refusal(
                    f"{path} has shape {list(tensor.shape)}, but the traced model takes {expected}"
                )
        # Only a micro-batch has size one. Plain PyTorch would not take that branch, so it is ignored.
        pairs = zip(self.symbols, values, strict=True)
        checked = tuple(max(size, 2) if symbol == self.batch_symbol else size for symbol, size in pairs)
        for condition in self._conditions:
            if not self.evaluate(condition.holds, checked):
                shapes = [list(tensor.shape) for tensor in batch.tensors]
                raise _refusal(f"with shapes {shapes} the model takes another branch{condition.where}")
        return dimensions + tuple(fact(batch, values) for fact in self.facts)

    def branch_on(self, symbol: Any) -> str | None:
        """Returns where the user's code branches on the symbol, if a common size takes another branch."""
        for condition in self._conditions:
            if symbol in condition.holds.free_symbols:
                for size in (*range(2, 66), 128, 1024, 2**16):
                    if not self.evaluate(condition.holds, self.values_at(size)):
                        return condition.where
        return None

    def _read(self, batch: Batch) -> SizeValues:
        return tuple(
            batch.tensors[index].shape[dimension] // self._rows.get((index, dimension), 1)
            for index, dimension in self._sources.values()
        )

    def _evaluate(self, size: Any, values: SizeValues) -> Any:
        if not hasattr(size, "subs"):
            return size
        result = size.subs(dict(zip(self.symbols, values, strict=True)))
        if result.is_Boolean:
            return bool(result)
        return int(result) if result.is_Integer else float(result)


def _refusal(problem: str, remedy: str = HOW_TO_PAD) -> UserError:
    eager = "set training.fuse to false and pin parallelism.stages, context and tensor to 1"
    return UserError(f"{problem}; {remedy}, or {eager}", "InvalidData")


def _user_conditions(traced: list[torch.Tensor], sizes: SymbolicSizes) -> list[_Condition]:
    """Returns the user's branches on sizes in the trace. torch's own only choose a kernel or a layout."""
    symbolic: list[Any] = [
        size for tensor in traced for size in tensor.shape if isinstance(size, torch.SymInt)
    ]
    if not symbolic:
        return []
    environment, conditions = symbolic[0].node.shape_env, []
    for guard in environment.guards:
        place = guard.sloc.framework_loc
        if not isinstance(place, traceback.FrameSummary):
            found = re.match(r"(.*):(\d+) in ", str(place))
            place = traceback.FrameSummary(found[1], int(found[2]), "") if found else None
        holds = environment.replace(guard.expr)
        if place is not None and is_user_file(place.filename) and sizes.is_known(holds):
            conditions.append(_Condition(holds, user_line([place])))
    return conditions
