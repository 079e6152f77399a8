"""Where the samples lie in a traced tensor."""

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from autostage.runtime.capture.sizes import SymbolicSizes, expression, symbols_in

SAMPLES = 1009
"""The batch size at which sizes are worked out. It is prime, so that it divides no width or length."""


class SampleAxis(NamedTuple):
    """The dimension of a tensor that holds the samples.

    It has outer x batch size x inner elements, as flattening and concatenating make them.
    """

    dim: int
    per_sample: int | None
    """outer x inner. None if a mask chose the rows, so that their number depends on the data."""
    inner: int | None = None
    """The consecutive rows of one sample. None also where all rows are alike, as in `zeros(n)`."""


class SampleAxes:
    """Finds a traced tensor's `SampleAxis` from how its symbolic shape grows with the batch."""

    def __init__(self, sizes: SymbolicSizes) -> None:
        self._sizes = sizes
        self._once, self._twice = sizes.values_at(SAMPLES), sizes.values_at(2 * SAMPLES)

    def number(self, size: Any, batches: int = 1) -> Any:
        """Evaluates a size, or a node that holds one, at `batches` times `SAMPLES`.

        None if data-dependent.
        """
        if isinstance(size, fx.Node):
            if size not in self._sizes.expressions:
                return None
            size = self._sizes.expressions[size]
        if not self._sizes.is_known(size):
            return None
        return self._sizes.evaluate(expression(size), self._sizes.values_at(batches * SAMPLES))

    def holds_batch_size(self, node: Any) -> bool:
        """True for a number that is computed from the batch size."""
        return self._sizes.batch_symbol in symbols_in(self._sizes.expressions.get(node))

    def growing(self, tensor: torch.Tensor) -> list[int]:
        """The dimensions that depend on the batch size or on the data."""
        sizes = self._sizes
        return [
            dim
            for dim, size in enumerate(tensor.shape)
            if sizes.batch_symbol in symbols_in(size) or not sizes.is_known(size)
        ]

    def is_ragged(self, tensor: torch.Tensor) -> bool:
        return not all(map(self._sizes.is_known, tensor.shape))

    def of(self, tensor: Any) -> SampleAxis | None:
        """Returns the sample axis, or None unless exactly one dimension grows, in proportion to the batch."""
        if not isinstance(tensor, torch.Tensor) or len(dims := self.growing(tensor)) != 1:
            return None
        size = expression(tensor.shape[dims[0]])
        if not self._sizes.is_known(size):
            return SampleAxis(dims[0], None)
        once, twice = (self._sizes.evaluate(size, values) for values in (self._once, self._twice))
        if twice != 2 * once or once % SAMPLES:
            return None
        return SampleAxis(dims[0], once // SAMPLES, 1 if once == SAMPLES else None)

    def elements_after(self, tensor: torch.Tensor, dim: int) -> int:
        return math.prod(self.number(size) for size in tensor.shape[dim + 1 :])

    def holds_length(self, size: Any) -> bool:
        """Whether the size depends on a length that varies between batches."""
        return bool(symbols_in(size) - {self._sizes.batch_symbol})
