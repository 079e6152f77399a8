"""How the loss's named values follow from small tensors that each pass over a part of the batch gives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import fx

from autostage.runtime.capture.sizes import SizeValues

Rule = Literal["sum", "mean", "max", "min", "same", "first"]
"""How the passes' terms give the whole batch's. `same` also checks that all are equal."""


@dataclass
class PassValues:
    """What one forward pass adds to the named values. Its tensors reach rank 0 as NumPy arrays."""

    samples: int = 0
    sizes: SizeValues = ()
    terms: dict[int, Any] = field(default_factory=dict)
    """By their index in `ValueFormulas.terms`."""
    returned: dict[str, Any] = field(default_factory=dict)
    """The values of this pass alone, where the user's module ran."""
    expressions: dict[str, dict[Any, Any]] = field(default_factory=dict)
    """Without a graph, the ways in which each value may have been computed, by their form."""
    rows: dict[str, Any] = field(default_factory=dict)
    """For `Training.compute_metrics`."""


Operand = Callable[[Sequence[PassValues]], Any]


@dataclass
class Formula:
    """The end of one value's computation, which runs once on the host."""

    function: Callable[..., Any]
    operands: list[Operand]
    terms: list[int]
    per_pass: bool
    """The value is the mean of each pass's own, weighted by samples."""

    def of(self, passes: Sequence[PassValues]) -> float:
        """Returns the value for the passes taken as one batch, or NaN if it has none."""
        if not all(index in each.terms for each in passes for index in self.terms):
            return math.nan
        try:
            with torch.no_grad():
                return float(self.function(*(operand(passes) for operand in self.operands)))
        except (ArithmeticError, ValueError, IndexError, RuntimeError):  # as with the maximum of no rows
            return math.nan


@dataclass
class ValueFormulas:
    """A traced loss's named values: the terms that a pass must hand over, and what to do with them."""

    terms: list[fx.Node] = field(default_factory=list)
    outputs: list[fx.Node] = field(default_factory=list)
    """The op that copies each term, without its gradient."""
    formulas: dict[str, Formula] = field(default_factory=dict)
    rows: dict[str, int] = field(default_factory=dict)
    """The terms for `Training.compute_metrics`."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each other value cannot be had from the parts of a batch."""


def combined(rule: Rule, terms: Sequence[Any], samples: Sequence[int]) -> Any:
    """Returns the whole batch's term as an array. Raises `ValueError` if the rule does not hold."""
    stacked = np.stack(terms)
    wide = stacked.astype(np.float64) if stacked.dtype.kind == "f" else stacked
    if rule == "sum":
        whole = wide.sum(0)
    elif rule == "mean":
        whole = np.average(wide, 0, samples)
    elif rule in ("max", "min"):
        whole = wide.max(0) if rule == "max" else wide.min(0)
    elif rule == "first" or np.allclose(wide, wide[0], 1e-6, 0):
        whole = wide[0]
    else:
        raise ValueError("the passes differ")
    return np.array(whole, stacked.dtype)
