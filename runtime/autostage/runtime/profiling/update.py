"""Times the job's own optimizer on a sample of the model's parameters."""

from statistics import median

import torch
from torch import nn

from autostage.runtime.optim.factory import build_optimizer, prefer_fused
from autostage.runtime.optim.known_optimizers import without_hooks
from autostage.runtime.optim.trial import small_copies
from autostage.runtime.timing.stopwatch import spare_bytes, timed
from autostage.runtime.training import Training

# With gradients and state, the larger sample outgrows the caches.
_SAMPLE_BYTES = {"cpu": (2**19, 2**24), "cuda": (2**23, 2**28)}
_STEPS = 3


def update_seconds_per_byte(
    training: Training, model: nn.Module, device: torch.device, budget_seconds: float
) -> float | None:
    """Returns the optimizer's time for each byte of weights, or None if it cannot be timed.

    A small sample goes first, as an optimizer that works on whole matrices can be very slow.
    """
    rate = None
    for limit in _SAMPLE_BYTES[device.type]:
        if limit > spare_bytes(device) / 4 or (rate and rate * limit * (_STEPS + 1) > 2 * budget_seconds):
            break
        try:
            rate = _rate(training, dict(model.named_parameters()), device, limit) or rate
        except Exception:  # It may need sparse gradients, or a closure.
            break
    return rate


def _rate(
    training: Training, named: dict[str, nn.Parameter], device: torch.device, limit: int
) -> float | None:
    sample: dict[str, nn.Parameter] = {}
    room = limit
    for name, parameter in named.items():
        if parameter.requires_grad and parameter.nbytes <= room:
            room -= parameter.nbytes
            sample[name] = nn.Parameter(torch.full_like(parameter, 0.1, device=device))
            sample[name].grad = torch.full_like(sample[name], 0.01)
            vars(sample[name]).update(vars(parameter))
    # A few biases say nothing about the large matrices that were left out.
    if limit - room < min(limit / 4, sum(p.nbytes for p in named.values() if p.requires_grad)) or not sample:
        return None
    optimizer = build_optimizer(training, small_copies(named), sample).optimizer
    prefer_fused(optimizer)
    with without_hooks(optimizer):
        optimizer.step()
        return median(timed(device, optimizer.step)[0] for _ in range(_STEPS)) / (limit - room)
