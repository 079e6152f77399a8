"""Decides whether an optimizer may be stepped for a few weights at a time, as offloading its state needs."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from autostage.runtime.model.deferred_init import SMALLEST_DEFERRED_BYTES
from autostage.runtime.optim.factory import BuiltOptimizer
from autostage.runtime.optim.known_optimizers import (
    counts_steps_by_weight,
    hooks_around_step,
    is_per_weight,
    step_hooks,
)
from autostage.runtime.optim.offload.host_memory import HostTensors
from autostage.runtime.optim.offload.stepping import OffloadedOptimizer, is_plain_array
from autostage.runtime.optim.offload.streaming import StateStreams
from autostage.runtime.optim.state import OptimizerState
from autostage.runtime.optim.trial import steps_identically
from autostage.runtime.torch_private import tree_leaves
from autostage.runtime.training import Training
from autostage.runtime.user_code.frames import summary


def why_no_offload(
    training: Training, real: Mapping[str, nn.Parameter], built: BuiltOptimizer, tried: BuiltOptimizer | None
) -> str | None:
    """For an optimizer that treats each weight by itself. `tried` has taken a step on small weights."""
    optimizer, kind = built.optimizer, type(built.optimizer).__name__
    if any(
        is_plain_array(v) and v.nbytes >= SMALLEST_DEFERRED_BYTES and any(v.stride()) for v in _state(built)
    ):
        return f"{kind} fills its whole state when it is built"
    if counts_steps_by_weight(optimizer):
        return None
    if is_per_weight(optimizer) or tried is None:
        return f"{kind} could not be tried on a few weights at a time"
    own = [hook for hooks in hooks_around_step(optimizer) for hook in hooks]
    if any(hook not in own for hook in step_hooks(optimizer)):
        return f"an optimizer inside {kind} has a step hook, which would run several times in a step"
    for value in _state(tried):
        if not is_plain_array(value) and any(torch.is_tensor(v) and v.ndim for v in tree_leaves(value)):
            return f"{kind} keeps state in a {type(value).__name__}, and not in plain tensors"
    try:
        if steps_identically(training, real, _offloaded_step):
            return None
    except Exception as error:
        return f"{kind} could not be tried on a few weights at a time ({summary(error):.200})"
    return f"{kind} gives another result when it steps a few weights at a time, as if it counted its calls"


def _state(built: BuiltOptimizer) -> list[Any]:
    state, groups = OptimizerState(built.optimizer), built.optimizer.param_groups
    return [value for group in groups for weight in group["params"] for _, value in state.slots(weight)]


def _offloaded_step(optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    device = torch.device("cpu")
    return OffloadedOptimizer(optimizer, HostTensors(device), StateStreams(device, batch_bytes=1)).step
