"""The exponential moving average of the weights, for `training.emaDecay`."""

import torch
from torch import nn

from autostage.runtime.distributed.local_state import LocalState, local_values


class MovingAverage:
    """Averages this rank's trained weights as torch's `AveragedModel` does: the first update is a copy."""

    def __init__(self, local: LocalState, decay: float) -> None:
        self._local, self._decay = local, decay
        self.tensors: dict[str, torch.Tensor] = {}
        """By the weights' names, and divided among the ranks as they are."""

    def allocate(self, name: str) -> torch.Tensor:
        weight = self._local.tensors[name].detach()
        return torch.empty_like(weight, dtype=average_dtype(weight))

    def update(self) -> None:
        for name, weight in self._averaged().items():
            if name in self.tensors:
                average = local_values(self.tensors[name])
                average.lerp_(local_values(weight).to(average.dtype), 1 - self._decay)
            else:
                self.tensors[name] = self.allocate(name)
                local_values(self.tensors[name]).copy_(local_values(weight))

    def overwrite_weights(self) -> None:
        for name, average in self.tensors.items():
            local_values(self._local.tensors[name]).copy_(local_values(average))

    def _averaged(self) -> dict[str, nn.Parameter]:
        local = self._local
        return {
            name: weight
            for name, weight in local.parameters.items()
            if name in self.tensors or (weight.requires_grad and local.parallel.stage in local.stages[name])
        }


def size_factor(model: nn.Module) -> float:
    """Returns the average's bytes for each byte of trainable weights."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    size = sum(weight.numel() * average_dtype(weight).itemsize for weight in trained)
    return size / max(sum(weight.numel() * weight.itemsize for weight in trained), 1)


def average_dtype(weight: torch.Tensor) -> torch.dtype:
    """At least fp32, since in bf16 a thousandth of a change is rounded away."""
    return torch.promote_types(weight.dtype, torch.float32)
