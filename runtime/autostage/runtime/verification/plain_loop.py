"""The reference: a training loop in one process, with none of the runtime's steps in it."""

import copy
import inspect
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from autostage.api.resources.job import TrainingSettings
from autostage.runtime.training import Training
from autostage.runtime.verification.plain_model import plain_model, seed_everything

Tensors = dict[str, torch.Tensor]


@dataclass
class PlainRun:
    """The results of the reference loop."""

    initial: Tensors
    keys: dict[str, list[str]]
    """The `state_dict` keys of each weight and buffer. A tied one has several."""
    losses: list[float] = field(default_factory=list)
    gradients: Tensors = field(default_factory=dict)
    """The gradients of the first step."""
    updates: Tensors = field(default_factory=dict)
    buffers: Tensors = field(default_factory=dict)
    is_linear: bool = False
    """Whether the update is linear in the gradients. Adam turns a mere rounding error into a whole step."""
    draws_noise: bool = False
    optimizer_error: Exception | None = None
    """The error with which the optimizer ended the run in its first step, if any."""


def run_plain_loop(
    training: Training, settings: TrainingSettings, steps: Sequence[Sequence[Any]], perturbation: int = 0
) -> PlainRun:
    """Trains in one process.

    `steps` holds each step's micro-batches. A non-zero `perturbation` seeds a change of the first weights by
    a rounding error.
    """
    model = plain_model(training, settings.seed)
    weights = dict(model.named_parameters())
    if perturbation:
        _perturb(model, perturbation)
    run = PlainRun({name: weight.detach().clone() for name, weight in weights.items()}, _keys(model))

    def compute_gradients(groups: Sequence[Any]) -> torch.Tensor:
        model.zero_grad()
        before, total = _random_state(), torch.zeros((), dtype=torch.float64)
        for group in copy.deepcopy(groups):
            loss = training.compute_loss(model, group).reshape(()) / len(groups)
            loss.backward()
            total += loss.detach()
        run.draws_noise |= _random_state() != before
        if not run.gradients:
            run.gradients = {name: _gradient(weight) for name, weight in weights.items()}
        if settings.max_grad_norm:
            _clip(list(weights.values()), settings.max_grad_norm)
        return total

    optimizer: Any = training.optimizer(list(weights.items()))
    scheduler = training.scheduler(optimizer) if training.scheduler else None
    run.is_linear = type(optimizer) is torch.optim.SGD
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    for index, groups in enumerate(steps):
        seed_everything(index)
        if closure and closure.default is closure.empty:
            run.losses.append(float(optimizer.step(partial(compute_gradients, groups))))
        else:
            run.losses.append(float(compute_gradients(groups)))
            try:
                optimizer.step()
            except Exception as error:
                if index:
                    raise
                run.optimizer_error = error
                return run
        if scheduler:
            scheduler.step()
    run.updates = {name: wide(weight.detach()) - wide(run.initial[name]) for name, weight in weights.items()}
    run.buffers = {name: buffer.detach() for name, buffer in model.named_buffers() if name in run.keys}
    return run


def wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_dense().to(torch.promote_types(tensor.dtype, torch.float32))


def _keys(model: nn.Module) -> dict[str, list[str]]:
    keys: dict[int, list[str]] = {}
    state = model.state_dict(keep_vars=True)
    for key, value in state.items():
        keys.setdefault(id(value), []).append(key)
    named = (*model.named_parameters(), *model.named_buffers())
    return {name: keys[id(tensor)] for name, tensor in named if id(tensor) in keys}


def _gradient(weight: nn.Parameter) -> torch.Tensor:
    return torch.zeros_like(weight) if weight.grad is None else weight.grad.detach().to_dense().clone()


def _clip(weights: list[nn.Parameter], limit: float) -> None:
    """Does what `clip_grad_norm_` does, for sparse gradients too."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    norm = sum(float(wide(gradient).norm()) ** 2 for gradient in gradients) ** 0.5
    for gradient in gradients:
        gradient.mul_(min(1.0, limit / (norm + 1e-6)))


@torch.no_grad()
def _perturb(model: nn.Module, perturbation: int) -> None:
    generator = torch.Generator().manual_seed(perturbation - 1)
    for weight in (weight for weight in model.parameters() if weight.is_floating_point()):
        noise = torch.randn(weight.shape, generator=generator) * torch.finfo(weight.dtype).eps / 2
        weight.copy_(wide(weight) + wide(weight) * noise)


def _random_state() -> tuple[Any, ...]:
    return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().numpy().tobytes()
