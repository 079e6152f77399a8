"""FSDP for a model without a graph, whose replicas may take different branches.

FSDP reduces the gradients that a replica happens to have, and gathers a block when a replica enters it.
Replicas that differ in either would mix up different weights, or hang.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from autostage.api.errors import UserError
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.torch_private import before_fsdp_backward, gathered_weights

_FORWARD, _BACKWARD, _REDUCTION = range(3)


def cannot_shard(cause: str) -> UserError:
    return UserError(
        f"{cause}, which sharding cannot follow; pin parallelism.sharded to false", "CannotShard"
    )


class ShardedBranches:
    """Keeps FSDP's collectives matched when the replicas take different branches.

    A replica that did not reach a weight contributes zeros. Replicas that enter different blocks raise.
    """

    def __init__(self, units: Sequence[nn.Module], parallel: ParallelContext) -> None:
        """The last of the units is the root."""
        *blocks, root = units
        self._has_blocks = bool(blocks)
        self._group = parallel.new_host_group()
        self._reached: set[int] = set()
        self._weights = [weight for weight in root.parameters() if isinstance(weight, DTensor)]
        self._in_forward = False
        root.register_forward_pre_hook(self._begin_forward)
        root.register_forward_hook(partial(self._end_forward, len(blocks)))
        for index, unit in enumerate(units):
            if unit is not root:
                unit.register_forward_pre_hook(self._agreeing(_FORWARD, index), prepend=True)
            before_fsdp_backward(
                unit, partial(self._before_backward, index), partial(self._fill, index, unit)
            )

    def end_step(self) -> None:
        """Clears the gradients of weights that no replica reached, so that the optimizer skips them."""
        weights = self._weights
        reached = torch.tensor([id(weight) in self._reached for weight in weights], dtype=torch.uint8)
        if weights:
            dist.all_reduce(reached, dist.ReduceOp.MAX, self._group)
        for weight, is_reached in zip(weights, reached.tolist(), strict=True):
            if not is_reached:
                weight.grad = None
        self._reached.clear()

    def _begin_forward(self, *_: Any) -> None:
        self._in_forward = True

    def _end_forward(self, index: int, *_: Any) -> None:
        self._in_forward = False
        self._agree(_FORWARD, index)

    def _before_backward(self, index: int) -> None:
        if self._in_forward:
            raise cannot_shard("the loss calls autograd itself through a block of the model")
        self._agree(_BACKWARD, index)

    def _fill(self, index: int, unit: nn.Module) -> None:
        self._agree(_REDUCTION, index)
        for shard, whole in gathered_weights(unit):
            if whole.grad is not None:
                self._reached.add(id(shard))
                whole.grad = whole.grad.to_dense()
            elif whole.requires_grad:
                whole.grad = torch.zeros_like(whole)

    def _agreeing(self, event: int, index: int) -> Callable[..., None]:
        return lambda *_: self._agree(event, index)

    def _agree(self, event: int, index: int) -> None:
        if self._has_blocks:
            extremes = torch.tensor([1, -1]) * (3 * index + event)
            dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group)
            if extremes.sum():
                raise cannot_shard("the replicas run different layers of the model")
