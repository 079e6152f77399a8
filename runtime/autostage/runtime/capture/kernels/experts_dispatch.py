"""How tokens reach their experts. A *pair* is a token with one of the experts that it chose."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from autostage.runtime.capture.kernels.experts_products import ExpertRuns


@dataclass
class Round:
    """Some pairs' way to their experts and back. Here the experts are on the same device."""

    pairs: Tensor
    """The pairs that set out, sorted by expert. Token t's j-th choice of k is number t * k + j."""
    experts: slice
    """The device's experts that get rows."""
    runs: ExpertRuns
    """Where each of those has its rows, among what `dispatch` returns."""

    def dispatch(self, rows: Tensor) -> Tensor:
        """Takes a row for each of the `pairs`, and returns the rows for this device's experts."""
        return rows

    def combine(self, rows: Tensor) -> Tensor:
        """The inverse of `dispatch`."""
        return rows


class Dispatcher:
    """Divides the pairs into rounds. A device that has all the experts needs only one."""

    ranks = 1
    """The devices that divide the experts."""

    def count(self, ends: Tensor) -> Tensor:
        """Takes the end of each expert's run among the sorted pairs, and returns what `rounds` needs."""
        return ends

    def rounds(self, pairs: Tensor, counts: Tensor) -> Iterator[Round]:
        """There is always a first round, and it has all of the device's experts."""
        yield Round(pairs, slice(None), ExpertRuns(counts))
