"""Records how a pass of a model without a graph computes single numbers from reductions of its tensors."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from autostage.runtime.model.masked_means import CountGuard, Divide, MaskedMeans
from autostage.runtime.model.named_values import is_single, numbers_of_result, rows_of_result
from autostage.runtime.torch_private import version_of

Form = tuple[Any, ...]
"""A function's name and its operands' forms, or only the kind of a leaf."""

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "exp", "exp2", "log", "log2", "log10", "sqrt", "square")},
    **{name: getattr(np, name) for name in ("abs", "reciprocal", "maximum", "minimum")},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power, "neg": np.negative},
    "ratio": lambda total, count, floor, epsilon: total / (np.maximum(count, floor or -np.inf) + epsilon),
}
_SYNONYMS = {"truediv": "div", "true_divide": "div", "divide": "div", "clamp_min": "maximum"}
_UNCHANGED = {"detach", "clone", "float", "double", "cpu", "cuda", "squeeze", "view", "reshape", "to"}
_REDUCTIONS = {"count_nonzero": "sum", "amax": "max", "amin": "min", "any": "max", "all": "min"}
_READS = {"item", "float", "int", "tolist", "numpy"}
_MAX_LEAVES, _LAST_READS = 64, 16


class Expression(NamedTuple):
    """One number of a pass, as a function of its leaves.

    A leaf's kind is `sum`, `mean`, `max` or `min` for a reduction, `number` for one of Python's, or `other`.
    """

    form: Form
    leaves: tuple[Any, ...]

    @classmethod
    def of(cls, function: str, *operands: "Expression | float") -> "Expression":
        parts = [part if isinstance(part, Expression) else cls(("number",), (part,)) for part in operands]
        return cls((function, *(part.form for part in parts)), sum((part.leaves for part in parts), ()))


def leaf_kinds(form: Form) -> list[str]:
    return [kind for operand in form[1:] for kind in leaf_kinds(operand)] or [form[0]]


def evaluated(form: Form, leaves: Iterator[Any]) -> float:
    if len(form) == 1:
        return np.float64(next(leaves))
    with np.errstate(all="ignore"):
        return FUNCTIONS[form[0]](*(evaluated(operand, leaves) for operand in form[1:]))


class ScalarTape(MaskedMeans):
    """Also keeps an `Expression` for each tensor of one element. It changes no result."""

    def __init__(self, divide: Divide) -> None:
        super().__init__(divide)
        self._expressions = WeakTensorKeyDictionary()
        self._stacked_means = WeakTensorKeyDictionary()
        self._reads = deque[tuple[float, Expression]](maxlen=_LAST_READS)
        self._means: list[Expression] = []

    def expressions_in(self, result: Any, samples: int) -> dict[str, dict[Any, Expression]]:
        """Returns the ways in which each of the loss's values may have been computed.

        A tensor with rows has none, so that a pass of one sample cannot make a number of it.
        """
        numbers = numbers_of_result(result, None)
        found = {name: self._expressions_of(number, samples) for name, number in numbers.items()}
        return {name: {} for name in rows_of_result(result, samples)} | found

    def means_for_values(self, loss: torch.Tensor, values: dict[str, dict[Any, Expression]]) -> set[int]:
        """Returns the places of the masked means that only the values are known to use."""
        read = {id(leaf) for ways in values.values() for way in ways.values() for leaf in way.leaves}
        read -= set(map(id, self._of(loss).leaves))
        return {place for place, mean in enumerate(self._means) if id(mean.leaves[0]) in read}

    def _expressions_of(self, value: Any, samples: int) -> dict[Any, Expression]:
        if isinstance(value, torch.Tensor):
            expression = self._of(value)
            return {expression.form: expression}
        found: dict[Any, Expression] = {("number",): Expression(("number",), (value,))}
        # Python's arithmetic cannot be watched, so the usual ways to finish a number are tried.
        for key, own, expression in self._guesses(samples):
            for scale in (1, 100):
                if math.isclose(own * scale, value, rel_tol=1e-12) or (math.isnan(own) and not value):
                    found[key, scale, expression.form] = Expression.of("mul", expression, _constant(scale))
        return found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, means = getattr(func, "__name__", "").strip("_"), len(self._means)
        # Read before the call, which may be in place.
        computed = self._computed(name, args, kwargs or {}) if args and is_single(args[0]) else None
        result = super().__torch_function__(func, types, args, kwargs)
        if not isinstance(result, torch.Tensor):
            if name in _READS and args and is_single(args[0]):
                self._reads.append((float(np.asarray(result).item()), self._of(args[0])))
        elif name in ("stack", "cat") and args and any(map(self._has_masked_mean, args[0])):
            self._stacked_means[result] = True
        elif is_single(result):
            is_rounded = (
                computed and name == "to" and args[0].is_floating_point() > result.is_floating_point()
            )
            expression = self._means[-1] if len(self._means) > means else None if is_rounded else computed
            if expression is None or len(expression.leaves) > _MAX_LEAVES:
                expression = _leaf(self._kind_of(name, args, kwargs or {}), result)
            self._expressions[result] = version_of(result), expression
        return result

    def _found_mean(self, total: torch.Tensor, count: torch.Tensor, guard: CountGuard) -> None:
        parts = self._of(total, "sum"), self._of(count, "sum"), *map(_constant, guard)
        self._means.append(Expression.of("ratio", *parts))

    def _of(self, tensor: torch.Tensor, kind: str = "other") -> Expression:
        version, expression = self._expressions.get(tensor, (None, None))
        return expression if version == version_of(tensor) else _leaf(kind, tensor)

    def _has_masked_mean(self, tensor: Any) -> bool:
        return is_single(tensor) and "ratio" in str(self._expressions.get(tensor, (0, [()]))[1][0])

    def _computed(self, name: str, args: Any, kwargs: dict[str, Any]) -> Expression | None:
        """Returns the expression for a known function of single numbers."""
        if name in _UNCHANGED or (name in ("mean", "sum") and not args[0].ndim):
            return self._of(args[0])
        if name in ("clamp", "clip") and len(args) == 1 and len(kwargs) == 1:
            name, args, kwargs = "maximum" if "min" in kwargs else "minimum", (*args, *kwargs.values()), {}
        if name[:1] in ("r", "i") and name != "rsqrt" and _SYNONYMS.get(name[1:], name[1:]) in FUNCTIONS:
            name, args = name[1:], args[::-1] if name[0] == "r" else args
        name = _SYNONYMS.get(name, name)
        if (
            name not in FUNCTIONS
            or kwargs
            or not all(isinstance(a, int | float) or is_single(a) for a in args)
        ):
            return None
        return Expression.of(name, *(self._of(a) if isinstance(a, torch.Tensor) else a for a in args))

    def _kind_of(self, name: str, args: Any, kwargs: dict[str, Any]) -> str:
        given = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if not any(tensor.ndim for tensor in given) or given[0] in self._stacked_means:
            return "other"
        kind = kwargs.get("reduction", _REDUCTIONS.get(name, name))
        kind = "mean" if kind == "batchmean" else kind
        return kind if kind in ("sum", "mean", "max", "min") else "other"

    def _guesses(self, samples: int) -> Iterator[tuple[Any, float, Expression]]:
        """Yields a key, a number and its expression for each usual function of the numbers that were read."""
        reads = list(enumerate(reversed(self._reads)))
        for at, (number, expression) in reads:
            yield at, number, expression
            yield at, number / samples, Expression.of("div", expression, Expression(("sum",), (samples,)))
            for function in ("exp", "sqrt"):
                own = evaluated((function, ("number",)), iter([number]))
                yield at, own if number >= 0 else math.inf, Expression.of(function, expression)
        for (at, (total, above)), (other, (count, below)) in permutations(reads, 2):
            yield (at, other), total / count if count else math.nan, Expression.of("div", above, below)


def _constant(number: float) -> Expression:
    return Expression(("other",), (number,))


def _leaf(kind: str, tensor: torch.Tensor) -> Expression:
    return Expression((kind,), (tensor.detach().clone(),))
