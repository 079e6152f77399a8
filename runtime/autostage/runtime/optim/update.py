"""One rank's optimizer and scheduler."""

from collections.abc import Callable
from itertools import count
from numbers import Real
from typing import Any

import torch
from torch import nn

from autostage.api.resources.job import TrainingSettings
from autostage.runtime.data.samples import training_samples
from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.optim import local_update
from autostage.runtime.optim.factory import (
    build_optimizer,
    needs_closure,
    prefer_fused,
    watching_values,
)
from autostage.runtime.optim.known_optimizers import code_of, step_hooks, writable_shared_numbers
from autostage.runtime.optim.moving_average import MovingAverage
from autostage.runtime.optim.offload.average import OffloadedAverage
from autostage.runtime.optim.offload.host_memory import HostTensors
from autostage.runtime.optim.offload.stepping import OffloadedOptimizer
from autostage.runtime.optim.offload.streaming import StateStreams
from autostage.runtime.optim.plateau import PlateauStepper
from autostage.runtime.tensor_io.pieces import whole_shape
from autostage.runtime.training import Training
from autostage.runtime.user_code.frames import blame_user
from autostage.runtime.user_code.seeding import seed_device, seeded_entropy, stable_hash
from autostage.runtime.user_code.stale_models import relink

Gradients = Callable[[], tuple[float, float]]
"""Computes the step's gradients at the weights as they are now. Returns the loss and their norm."""


class WeightUpdate:
    """Takes a rank's optimizer step: clips the gradients, then steps the optimizer and the scheduler."""

    def __init__(
        self, training: Training, settings: TrainingSettings, model: nn.Module, local: LocalState
    ) -> None:
        self._settings, self._local, own = settings, local, local.parameters
        relink([training.optimizer, training.scheduler, training.loss, training.on_save], model)
        self._seed("optimizer")
        device = local.parallel.device
        offloads = local.parallel.plan.offload and device.type == "cuda"
        shapes = {name: whole_shape(local, name) for name in own if local.is_split(name)}
        with watching_values(own.values()) as reads:
            self.optimizer, self.scheduler = build_optimizer(
                training, dict(model.named_parameters()), own, shapes, offloads
            )
        self.reads_weights = bool(reads)
        """Whether the factories read the weights' values, and so may have taken settings from them."""
        relink([*code_of(self.optimizer), self.scheduler], model)
        prefer_fused(self.optimizer)
        self.average = MovingAverage(local, settings.ema_decay) if settings.ema_decay else None
        self.offloaded: OffloadedOptimizer | None = None
        if offloads:
            host, streams = HostTensors(device), StateStreams(device, local_update.BATCH_BYTES)
            self.offloaded = OffloadedOptimizer(self.optimizer, host, streams)
            if settings.ema_decay:
                self.average = OffloadedAverage(local, settings.ema_decay, host, streams)
        self._needs_closure = needs_closure(self.optimizer)
        if device.type == "cuda" or settings.loader_workers:
            running = [*step_hooks(self.optimizer), self.scheduler, training.loss]
            samples = training_samples(training, settings)
            samples.changed_by_training = writable_shared_numbers(
                running, [samples.dataset, samples.collate_fn]
            )
        self._plateau = PlateauStepper.of(self.scheduler, training, settings)

    def apply(self, step: int, loss: float, norm: float, again: Gradients) -> None:
        """Takes step number `step`, counted from 1, with the gradients that the weights hold."""
        self._clip(norm)
        self._seed("update", step)
        with blame_user("the optimizer step"), seeded_entropy():
            if self._needs_closure:
                self.optimizer.step(self._closure(step, loss, again))
            else:
                (self.offloaded or self.optimizer).step()
        if self.average:
            self.average.update()
        with blame_user("the scheduler step"), seeded_entropy():
            if self._plateau:
                self._plateau.after_step(step, loss)
            elif self.scheduler is not None:
                self.scheduler.step()
        self._drop_gradients()

    @property
    def learning_rate(self) -> float | None:
        """That of the first parameter group, for the next step."""
        groups = self.optimizer.param_groups
        rate = groups[0].get("lr") if groups else None
        return float(rate) if isinstance(rate, Real | torch.Tensor) else None

    def wants_evaluation(self, step: int) -> bool:
        return self._plateau is not None and self._plateau.evaluates and self._plateau.is_due(step)

    def after_evaluation(self, step: int, loss: float) -> None:
        if self._plateau:
            with blame_user("the scheduler step"):
                self._plateau.after_evaluation(step, loss)

    def _closure(self, step: int, loss: float, again: Gradients) -> Callable[[], Any]:
        # L-BFGS first asks for what the step has computed already. Another may have moved the weights.
        known, calls = [loss] if isinstance(self.optimizer, torch.optim.LBFGS) else [], count()

        def closure() -> torch.Tensor:
            if known:
                return torch.tensor(known.pop())
            self._drop_gradients()
            with torch.enable_grad():
                loss, norm = again()
            self._clip(norm)
            self._seed("update", step, next(calls))
            return torch.tensor(loss)

        return closure

    def _seed(self, *position: object) -> None:
        """Seeds every rank alike, so that replicas stay equal if the update draws random numbers."""
        seed_device(stable_hash(self._settings.seed, *position), self._local.parallel.device)

    def _clip(self, norm: float) -> None:
        limit = self._settings.max_grad_norm
        if limit and (factor := limit / (norm + 1e-6)) < 1:
            self._local.scale_gradients(factor)

    def _drop_gradients(self) -> None:
        for parameter in self._local.parameters.values():
            parameter.grad = None
