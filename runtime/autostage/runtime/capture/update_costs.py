"""What the optimizer's step needs beside the weights, their gradients and its state."""

from torch import nn

from autostage.runtime.model.optimizer import build_optimizer, prefer_fused, stand_ins
from autostage.runtime.training import Training


def is_fused(training: Training, model: nn.Module) -> bool:
    """Whether the ranks will take a kernel that needs no temporaries."""
    small = stand_ins(dict(model.named_parameters()))
    optimizer = build_optimizer(training, small, small)
    prefer_fused(optimizer)
    return all(group.get("fused") for group in optimizer.param_groups)
