"""PowerSGD (Vogels et al., 2019): replicas exchange two thin factors of each gradient, and carry the rest.

torch's hook keeps its state by DDP's bucket, which another plan or even another attempt lays out
differently. Here it is kept by weight, so a checkpoint can hold it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from autostage.runtime.distributed.context import ParallelContext

_EXACT_STEPS = 2
"""The first steps are not compressed, since their gradients are the furthest from low rank."""
_LEAST_GAIN = 2
"""A matrix whose factors are not this much smaller goes whole."""


@dataclass
class PowerSgdState:
    """What PowerSGD carries from one step to the next, by weight."""

    step: int = 0
    """The steps that the run has taken."""
    errors: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    """For each weight, what has not been sent yet."""
    right_factors: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    """The last step's, from which the next step's iteration starts."""
    restored: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    """A checkpoint's errors, until the first exchange takes them over."""

    @property
    def sends_exactly(self) -> bool:
        return self.step < _EXACT_STEPS

    def average_errors(self, weights: Sequence[torch.Tensor], parallel: ParallelContext) -> None:
        """Replaces each error with the replicas' mean, so that any number of replicas can resume it.

        The method is linear, so this changes no later step.
        """
        for weight in filter(self.errors.__contains__, weights):
            dist.all_reduce(
                _in_memory_order(self.errors[weight]).div_(parallel.dims.gradient_ranks),
                group=parallel.gradient_group,
            )

    def release_restored(self) -> None:
        """Adds a checkpoint's errors to the gradients of the weights that this plan does not compress."""
        while self.restored:
            weight, error = self.restored.popitem()
            if weight.grad is not None and not weight.grad.is_sparse:
                weight.grad.add_(error)


class PowerSgdBucket:
    """Averages one bucket in place. Its first all-reduce overlaps the rest of the backward pass."""

    def __init__(
        self,
        state: PowerSgdState,
        parallel: ParallelContext,
        weights: Sequence[torch.Tensor],
        gradients: Sequence[torch.Tensor],
    ) -> None:
        self._state, self._parallel, rank = state, parallel, parallel.plan.exchange.compression_rank or 1
        self._matrices: dict[torch.Tensor, torch.Tensor] = {}
        self._whole, self._lefts = list[torch.Tensor](), list[torch.Tensor]()
        for weight, gradient in zip(weights, gradients, strict=True):
            rows = len(weight) if weight.ndim else 1
            columns = weight.numel() // max(rows, 1)
            if weight.is_complex() or (rows + columns) * rank * _LEAST_GAIN >= rows * columns:
                self._whole.append(gradient)
                continue
            self._matrices[weight] = matrix = gradient.view(rows, columns)
            if weight not in state.errors:
                restored = state.restored.pop(weight, None)
                state.errors[weight] = torch.zeros_like(weight) if restored is None else restored
            matrix.add_(_in_memory_order(state.errors[weight]).view_as(matrix))
            right = state.right_factors.get(weight)
            if right is None or right.shape != (columns, rank):
                drawn = torch.randn(columns, rank, generator=torch.Generator().manual_seed(rows))
                right = drawn.to(matrix, non_blocking=True)
            self._lefts.append(matrix @ _orthonormal(right))
        self._start([*self._lefts, *self._whole])

    def send_right_factors(self) -> None:
        means, count = self._means(), len(self._lefts)
        for gradient, mean in zip(self._whole, means[count:], strict=True):
            gradient.copy_(mean)
        self._lefts = [_orthonormal(left) for left in means[:count]]
        self._start(
            [matrix.T @ left for matrix, left in zip(self._matrices.values(), self._lefts, strict=True)]
        )

    def finish(self) -> None:
        for (weight, matrix), left, right in zip(
            self._matrices.items(), self._lefts, self._means(), strict=True
        ):
            error = _in_memory_order(self._state.errors[weight]).view_as(matrix).copy_(matrix)
            error.sub_(torch.mm(left, right.T, out=matrix))
            self._state.right_factors[weight] = right

    def _start(self, tensors: list[torch.Tensor]) -> None:
        self._shapes = [tensor.shape for tensor in tensors]
        if tensors:
            self._message = torch.cat([tensor.reshape(-1) for tensor in tensors]).div_(
                self._parallel.dims.gradient_ranks
            )
            self._work = dist.all_reduce(self._message, group=self._parallel.gradient_group, async_op=True)

    def _means(self) -> list[torch.Tensor]:
        if not self._shapes:
            return []
        self._work.wait()
        parts = self._message.split([shape.numel() for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """As DDP lays a gradient out in its bucket."""
    return tensor.as_strided([tensor.numel()], [1])


def _orthonormal(columns: torch.Tensor) -> torch.Tensor:
    wide = columns.to(torch.promote_types(columns.dtype, torch.float32))
    return torch.linalg.qr(wide).Q.to(columns.dtype)
