"""Runs an elementwise optimizer's update on plain local tensors, a bounded number of bytes at a time.

torch's multi-tensor kernels refuse a list that mixes DTensors and tensors, and without a fused kernel
they make temporaries as large as the whole list. Outside the update, the optimizer shows the user's own
groups, and state that is keyed by each parameter and sharded like it.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

BATCH_BYTES = 2**27
"""The bytes updated at once, enough to hide kernel launches. A larger parameter is a batch by itself."""


class LocalUpdate:
    """Step hooks that give the optimizer local tensors for its update, and its own groups back afterwards."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        """Registers the hooks. The user's earlier hooks run outside them, and so see the real parameters."""
        optimizer.register_step_pre_hook(self._enter)
        handle = optimizer.register_step_post_hook(self._leave)
        handle.hooks_dict_ref().move_to_end(handle.id, last=False)  # type: ignore[union-attr]

    @torch.no_grad()
    def _enter(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._groups, self._state = optimizer.param_groups, optimizer.state
        self._locals: dict[torch.Tensor, torch.Tensor] = {}
        optimizer.param_groups, optimizer.state = [], defaultdict(dict)
        for group in self._groups:
            tensors = [self._local(p, optimizer.state) for p in group["params"] if p.grad is not None]
            batches = [tensors] if group.get("fused") else _batches(tensors)
            optimizer.param_groups += [{**group, "params": batch} for batch in batches]

    def _local(self, parameter: torch.Tensor, state: dict[torch.Tensor, Any]) -> torch.Tensor:
        local = parameter
        if isinstance(parameter, DTensor):
            local = parameter.to_local().detach()
            local.grad = _shard(parameter.grad)
        state[local] = {key: _shard(value) for key, value in self._state.get(parameter, {}).items()}
        self._locals[parameter] = local
        return local

    @torch.no_grad()
    def _leave(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for parameter, local in self._locals.items():
            for key, value in optimizer.state[local].items():
                if value is not _shard(self._state[parameter].get(key)):
                    self._state[parameter][key] = _sharded_like(parameter, value)
        optimizer.param_groups, optimizer.state = self._groups, self._state
        self._locals.clear()  # They hold the gradients, whose memory the next step needs.


def _batches(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    batch: list[torch.Tensor] = []
    size_bytes = 0
    for tensor in tensors:
        if batch and size_bytes + tensor.nbytes > BATCH_BYTES:
            yield batch
            batch, size_bytes = [], 0
        batch.append(tensor)
        size_bytes += tensor.nbytes
    yield batch


def _shard(value: Any) -> Any:
    return value.to_local() if isinstance(value, DTensor) else value


def _sharded_like(parameter: torch.Tensor, value: Any) -> Any:
    """Wraps a state tensor as a DTensor like its parameter. Counters, such as `step`, stay plain."""
    if not (isinstance(parameter, DTensor) and isinstance(value, torch.Tensor) and value.ndim):
        return value
    return DTensor.from_local(
        value, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )
