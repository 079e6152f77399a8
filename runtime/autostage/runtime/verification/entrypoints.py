"""The user's job as `autostage verify` runs it."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from autostage.runtime.cuda import gpus
from autostage.runtime.entrypoint import call_for_trial
from autostage.runtime.settings import resolve_settings
from autostage.runtime.training import Training
from autostage.runtime.verification.fixed_noise import FixedNoise, switch_off_dropout


def without_noise(entrypoint: str, params: dict[str, Any], settings: dict[str, Any]) -> Training:
    """Returns the job with dropout off and other noise fixed.

    It evaluates nothing, and so leaves out a scheduler that waits for evaluations.
    """
    training = call_for_trial(entrypoint, params, settings)
    gpus.disable_tf32()

    def model() -> nn.Module:
        built = training.model()
        if isinstance(built, nn.Module):
            switch_off_dropout(built)
        return built

    def loss(model: nn.Module, batch: Any) -> torch.Tensor:
        with FixedNoise():
            return training.compute_loss(model, batch)

    def scheduler(optimizer: torch.optim.Optimizer) -> LRScheduler:
        assert training.scheduler
        built = training.scheduler(optimizer)
        return LambdaLR(optimizer, lambda _: 1.0) if isinstance(built, ReduceLROnPlateau) else built

    loss.__module__ = getattr(training.loss, "__module__", __name__)  # so that it traces as the real one does
    return replace(training, model=model, loss=loss, scheduler=scheduler if training.scheduler else None)


def gradients_as_weights(entrypoint: str, params: dict[str, Any], settings: dict[str, Any]) -> Training:
    """Returns a job whose step overwrites each weight with its gradient, so any plan saves its gradients."""
    training = without_noise(entrypoint, params, settings)
    return replace(
        training,
        configure=lambda trial: resolve_settings(training, trial).model_copy(update={"max_grad_norm": None}),
        optimizer=lambda named: _KeepGradients([parameter for _, parameter in named], {}),
        scheduler=None,
    )


class _KeepGradients(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for parameter in self.param_groups[0]["params"]:
            parameter.zero_()
            if parameter.grad is not None:
                parameter.add_(parameter.grad)
