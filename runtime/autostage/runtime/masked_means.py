"""Finds the means over unmasked labels in a loss.

The average of the micro-batches' means is not the batch's mean when their label counts differ.
So each such mean is taken apart into its total and its count, and the caller says how to divide.
The same code runs under the tracer and around a model that trains whole.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

MAX_MEANS = 128

Divide = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""(total, count) -> the value that stands for total / count."""

_CLASS_LOSSES = {loss: inspect.signature(loss) for loss in (F.cross_entropy, F.nll_loss)}
_PAIR_LOSSES = {
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
}
_SUMS = {"sum", "count_nonzero"}
_CASTS = {"to", "float", "double", "type_as", "detach"}
_FLOORS = {"clamp", "clamp_min", "clip"}
_ADDS = {"add", "__add__", "__radd__"}
_DIVIDES = {"div", "divide", "true_divide", "__truediv__", "__div__"}


class MaskedMeans(TorchFunctionMode):
    """Recognises `ignore_index`, `total / mask.sum()` and `values[mask].mean()`."""

    def __init__(self, divide: Divide) -> None:
        super().__init__()
        self._divide = divide
        self._counts = WeakTensorKeyDictionary()  # a scalar -> the sum that it was made from
        self._selections = WeakTensorKeyDictionary()  # a tensor -> the mask that chose its rows
        self.findings = 0
        """How many calls so far were a mean, or made what may become one."""

    def follows(self, value: Any) -> bool:
        return _tagged(self._counts, value) or _tagged(self._selections, value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if parts := self._total_and_count(func, name, args, kwargs):
            self.findings += 1
            return self._divide(*parts)
        result = func(*args, **kwargs)
        if args and isinstance(result, torch.Tensor):
            self._track(name, args, kwargs, result)
            self.findings += bool(self._counts or self._selections) and self.follows(result)
        return result

    def _total_and_count(
        self, func: Any, name: str, args: Any, kwargs: dict[str, Any]
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        if func in _CLASS_LOSSES:
            return _class_loss_parts(func, args, kwargs)
        if name in _DIVIDES and len(args) == 2 and not kwargs and _tagged(self._counts, args[1]):
            is_total = isinstance(args[0], torch.Tensor) and args[0].ndim == 0 and args[0].is_floating_point()
            return (args[0], self._counts[args[1]]) if is_total else None
        if not (args and _tagged(self._selections, args[0])):
            return None
        if name == "mean" and len(args) == 1 and not kwargs:
            values = args[0]
        elif func in _PAIR_LOSSES and kwargs.get("reduction") == "mean":
            values = func(*args, **{**kwargs, "reduction": "none"})
        else:
            return None
        return values.sum() / math.prod(values.shape[1:]), self._selections[args[0]].sum()

    def _track(self, name: str, args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> None:
        if result.ndim == 0:
            if name in _SUMS and not result.requires_grad:
                self._counts[result] = result
            elif _tagged(self._counts, args[0]) and _only_guards_zero(name, [*args[1:], *kwargs.values()]):
                self._counts[result] = self._counts[args[0]]
        elif name in ("__getitem__", "masked_select") and len(args) > 1 and _is_mask(args[1]):
            if name == "__getitem__" or args[1].shape == args[0].shape:
                self._selections[result] = args[1]
        elif self._selections:
            for source in args:
                # Compared as text, since comparing traced sizes would make the tracer guess.
                if _tagged(self._selections, source) and str(source.shape[0]) == str(result.shape[0]):
                    self._selections[result] = self._selections[source]


class MeanTerms:
    """A `Divide` that records one forward pass's counts, and may weight each mean."""

    def __init__(self, weigh: Callable[[int, torch.Tensor], float] | None = None) -> None:
        """`weigh` gets a mean's place in the order of calls, and its count."""
        self.counts: list[torch.Tensor] = []
        self._weigh = weigh

    def __call__(self, total: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        weight = self.weight(len(self.counts), count)
        self.counts.append(count)
        return total * (reciprocal(count) * weight)

    def weight(self, place: int, count: torch.Tensor) -> float:
        return self._weigh(place, count) if self._weigh else 1.0


def _tagged(tags: WeakTensorKeyDictionary, value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value in tags


def _is_mask(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.bool


def _only_guards_zero(name: str, rest: list[Any]) -> bool:
    """True for a cast, `.clamp(min=1)` and `+ 1e-8`, which leave a count of one or more as it is."""
    if name in _CASTS:
        return True
    if len(rest) != 1 or not isinstance(rest[0], int | float):
        return False
    return (name in _FLOORS and rest[0] <= 1) or (name in _ADDS and 0 <= rest[0] <= 1e-5)


def _class_loss_parts(
    func: Any, args: Any, kwargs: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor] | None:
    bound = _CLASS_LOSSES[func].bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    target = given["target"]
    legacy = given["size_average"] is not None or given["reduce"] is not None
    if given["reduction"] != "mean" or legacy or target.is_floating_point():
        return None
    counted = target != given["ignore_index"]
    if given["weight"] is not None:
        counted = given["weight"][target * counted] * counted
    return func(**{**given, "reduction": "sum"}), counted.sum()


def reciprocal(counts: torch.Tensor) -> torch.Tensor:
    """1 / count, and 0 where nothing was counted, so that a fully masked batch adds nothing."""
    return torch.where(counts == 0, 0.0, 1 / counts)
