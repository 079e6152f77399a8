"""Tells on the host whether an attention mask is causal, or hides nothing, mostly without building it.

A mask is taken as a conjunction of terms. One that compares a number for each key with a number for each
query, as positions and the documents of a packed batch do, is judged from those two vectors.
"""

import sys
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import fx

from autostage.runtime.capture.program import Program, ancestors, kind, shape_of, value
from autostage.runtime.capture.sizes import SizeValues, expression
from autostage.runtime.data.batch import Batch

_CONJUNCTIONS = {"__and__", "bitwise_and", "logical_and", "mul"}
_COPIES = {"to", "expand", "alias", "clone", "contiguous", "slice", "unsqueeze"}
_COMPARISONS = {"le": ["le"], "lt": ["lt"], "ge": ["ge"], "gt": ["gt"], "eq": ["le", "ge"]}
_MIRRORED = {"le": "ge", "lt": "gt", "ge": "le", "gt": "lt"}
_LONGEST_REACH = 2**40


class MaskPattern(IntEnum):
    """What an attention mask amounts to. Only `OTHER` needs the mask itself."""

    OTHER = 0
    CAUSAL = 1
    FULL = 2
    """Every query sees every key."""


class _Term(NamedTuple):
    operands: tuple[fx.Node, ...]
    """The term itself, or the keys' and the queries' vector."""
    comparison: str | None = None


class _Visibility(NamedTuple):
    shows_all: bool
    shows_past: bool
    hides_future: bool
    reach: int = sys.maxsize
    """No query sees a key that is so many places before it, or more."""


def is_square(node: Any) -> bool:
    """Whether the value has an entry for each pair of positions, rather than for each position."""
    traced = value(node)
    return (
        isinstance(traced, torch.Tensor) and traced.ndim > 1 and not any(_is_one(node, d) for d in (-2, -1))
    )


class MaskClassifier:
    """Gives a micro-batch's `MaskPattern`.

    The mask must be computed from the batch and the sizes alone.
    """

    def __init__(self, program: Program, mask: fx.Node) -> None:
        self._program, self._order = program, {node: at for at, node in enumerate(mask.graph.nodes)}
        terms = {term: self._ancestors_of(term) for term in _terms(mask)}
        self._varying = {term: ops for term, ops in terms.items() if not set(program.inputs).isdisjoint(ops)}
        self._constant = {term: ops for term, ops in terms.items() if term not in self._varying}
        self._known: dict[SizeValues, list[_Visibility]] = {}
        self._is_boolean = value(mask).dtype == torch.bool
        self.reads_batch = bool(self._varying)
        self.is_quick = not any(is_square(term.operands[0]) for term in self._varying)
        """Whether a micro-batch can be classified without building a square tensor."""

    def __call__(self, batch: Batch, values: SizeValues) -> MaskPattern:
        return MaskPattern(max(self.fact(batch, values), 0))

    def fact(self, batch: Batch, values: SizeValues) -> int:
        """A `BatchFact`: the pattern, or minus the reach of another mask that hides the future.

        A query then sees at most that many keys, up to its own. It is rounded up, so that few values occur.
        """
        if values not in self._known:
            self._known[values] = self._verdicts(self._constant, batch, values)
        verdicts = self._known[values] + self._verdicts(self._varying, batch, values)
        if all(verdict.shows_all for verdict in verdicts):
            return int(MaskPattern.FULL)
        if not any(verdict.hides_future for verdict in verdicts):
            return int(MaskPattern.OTHER)
        if all(verdict.shows_past for verdict in verdicts):
            return int(MaskPattern.CAUSAL)
        reach = min(_LONGEST_REACH, *(verdict.reach for verdict in verdicts))
        return -(1 << max(reach - 1, 0).bit_length()) * self._is_boolean

    def _ancestors_of(self, term: _Term) -> list[fx.Node]:
        return sorted(
            ancestors(*term.operands, stop=self._program.sizes.expressions), key=self._order.__getitem__
        )

    def _verdicts(
        self, terms: dict[_Term, list[fx.Node]], batch: Batch, values: SizeValues
    ) -> list[_Visibility]:
        program, sizes = self._program, self._program.sizes
        computed: dict[fx.Node, Any] = program.constants | dict(
            zip(program.inputs, batch.tensors, strict=False)
        )
        for op in (op for ops in terms.values() for op in ops if op not in computed):
            if op in sizes.expressions:
                computed[op] = sizes.evaluate(sizes.expressions[op], values)
            elif callable(op.target):
                args, kwargs = fx.map_arg((op.args, op.kwargs), computed.__getitem__)
                computed[op] = op.target(*args, **kwargs)
        return [_visibility([computed[node] for node in term.operands], term.comparison) for term in terms]


def _is_one(node: fx.Node, dimension: int) -> bool:
    return value(node).ndim < -dimension or expression(value(node).shape[dimension]) == 1


def _terms(node: fx.Node) -> Iterator[_Term]:
    name, operands = (
        kind(node),
        [a for a in node.args if isinstance(a, fx.Node) and torch.is_tensor(value(a))],
    )
    of_masks = all(value(n).dtype == torch.bool for n in (node, *operands))
    if not is_square(node):
        yield _Term((node,))
    elif of_masks and name in _CONJUNCTIONS and len(operands) == 2:
        yield from (term for operand in operands for term in _terms(operand))
    elif of_masks and name in _COPIES and (name != "slice" or shape_of(node) == shape_of(operands[0])):
        yield from _terms(operands[0])
    elif name in _COMPARISONS and len(operands) == 2 and not any(map(is_square, operands)):
        mirrored = not _is_one(operands[0], -2)
        for comparison in _COMPARISONS[name]:
            yield _Term(
                tuple(operands[:: -1 if mirrored else 1]), _MIRRORED[comparison] if mirrored else comparison
            )
    else:
        yield _Term((node,))


def _visibility(operands: Sequence[torch.Tensor], comparison: str | None) -> _Visibility:
    if comparison is None:
        return _visibility_of_entries(torch.atleast_2d(operands[0]))
    # Negated if need be, a query sees the keys that are below it.
    sign, sees = 1 if comparison in ("le", "lt") else -1, torch.le if comparison in ("le", "ge") else torch.lt
    dtype = torch.promote_types(operands[0].dtype, operands[1].dtype)
    keys, queries = (sign * torch.atleast_2d(operand).to(dtype).double() for operand in operands)
    queries = queries.mT
    shows_all = bool(sees(keys.amax(-1, keepdim=True), queries).all())
    if keys.shape[-1] != queries.shape[-1]:
        return _Visibility(shows_all, shows_all, False)
    highest_past, lowest_future = keys.cummax(-1).values, keys.flip(-1).cummin(-1).values.flip(-1)[..., 1:]
    shows_past, reach = bool(sees(highest_past, queries).all()), sys.maxsize
    if not (shows_past or keys.isnan().any() or queries.isnan().any()):
        lowest, own = (
            -each.contiguous() for each in torch.broadcast_tensors(keys.cummin(-1).values, queries)
        )
        reach = _reach(torch.searchsorted(lowest, own, right=sees is torch.lt))
    hides_future = not (sees(lowest_future, queries[..., :-1]).any() or keys.isnan().any())
    return _Visibility(shows_all, shows_past, hides_future, reach)


def _reach(first_seen: torch.Tensor) -> int:
    """Takes the first key that each query sees."""
    return int((torch.arange(first_seen.shape[-1], device="cpu") - first_seen).max()) + 1


def _visibility_of_entries(mask: torch.Tensor) -> _Visibility:
    if mask.dtype == torch.bool:
        shown, hidden = mask, ~mask
    else:
        shown, hidden = mask == 0, mask <= torch.finfo(mask.dtype).min
    if mask.shape[-1] != mask.shape[-2] or mask.shape[-1] == 1:
        return _Visibility(bool(shown.all()), bool(shown.all()), False)
    shows_past = not (~shown).tril().any()
    reach = sys.maxsize if shows_past else _reach((~hidden).view(torch.uint8).argmax(-1))
    return _Visibility(bool(shown.all()), shows_past, not (~hidden).triu(1).any(), reach)
