"""Matrix products in which each run of rows meets the matrix of its own expert."""

from functools import cache, cached_property
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from autostage.runtime.cuda import gpus

_GROUPED_KERNEL_CAPABILITIES = (9, 10)
"""On other cards, torch's grouped product is a loop that waits for the GPU in each call."""
_GROUPED_KERNEL_EXPERTS = 1023
_ALIGNMENT_BYTES = 16


class ExpertRuns:
    """Says which rows belong to which expert, among rows that are sorted by expert."""

    def __init__(self, ends: Tensor, known_ends: list[int] | None = None) -> None:
        """`ends` has the end of each expert's run, in int32. `known_ends` is the same on the host."""
        self._ends, self._known_ends = ends, known_ends

    def product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """(rows, inputs) x (experts, inputs, outputs) -> (rows, outputs)"""
        if self._suits_grouped_kernel(rows, matrices):
            return F.grouped_mm(rows, matrices, offs=self._ends)
        result = rows.new_empty(len(rows), matrices.size(2))
        for expert, run in enumerate(self._runs):
            if run.start < run.stop:
                torch.mm(rows[run], matrices[expert], out=result[run])
        return result

    def matrix_gradients(self, rows: Tensor, gradient: Tensor, matrices: Tensor) -> Tensor:
        """Returns the gradient of `product` for its matrices, laid out in memory as they are."""
        if matrices.stride(2) != 1 and matrices.stride(1) == 1:
            return self.matrix_gradients(gradient, rows, matrices.mT).mT
        if self._suits_grouped_kernel(rows, gradient):
            result = F.grouped_mm(rows.T, gradient, offs=self._ends)
            # The kernel does not promise to write the result of an expert without rows.
            if self._known_ends is None or any(run.start == run.stop for run in self._runs):
                is_idle = self._ends == F.pad(self._ends[:-1], (1, 0))
                result.masked_fill_(is_idle[:, None, None], 0)
            return result
        result = rows.new_empty(len(self._ends), *matrices.shape[1:])
        for expert, run in enumerate(self._runs):
            torch.mm(rows[run].T, gradient[run], out=result[expert])
        return result

    def membership(self, rows: Tensor) -> Tensor:
        """Returns (rows, experts), with a 1 for each row's expert. Products with it add and sum biases."""
        numbers = torch.arange(len(rows), device=rows.device)[:, None]
        return ((numbers < self._ends) & (numbers >= F.pad(self._ends[:-1], (1, 0)))).to(rows.dtype)

    @cached_property
    def _runs(self) -> list[slice]:
        ends = [] if self._ends.is_meta else self._known_ends or self._ends.tolist()
        return [slice(*borders) for borders in pairwise([0, *ends])]

    def _suits_grouped_kernel(self, rows: Tensor, other: Tensor) -> bool:
        return (
            rows.is_cuda
            and rows.dtype == torch.bfloat16
            and len(rows) > 0
            and len(self._ends) <= _GROUPED_KERNEL_EXPERTS
            and _has_grouped_kernel(rows.device)
            and rows.is_contiguous()
            and (other.is_contiguous() or (other.ndim == 3 and other.mT.is_contiguous()))
            and all(_is_aligned(operand) for operand in (rows, other))
        )


def _is_aligned(operand: Tensor) -> bool:
    widths = (width * operand.itemsize for width in operand.shape[1:])
    return not any(size_bytes % _ALIGNMENT_BYTES for size_bytes in (operand.data_ptr(), *widths))


@cache
def _has_grouped_kernel(device: torch.device) -> bool:
    return not torch.version.hip and gpus.compute_capability(device.index)[0] in _GROUPED_KERNEL_CAPABILITIES
