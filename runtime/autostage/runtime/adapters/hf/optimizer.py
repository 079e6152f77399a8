"""A Trainer's optimizer and scheduler, as the factories that `Training` takes."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from autostage.runtime.adapters.common.opaque import call_unreachably, release
from autostage.runtime.adapters.common.refusal import refused
from autostage.runtime.adapters.common.skeletons import holding, replace_weights
from autostage.runtime.adapters.common.step_clock import StepClock


class TrainerOptimizer:
    """Has the Trainer's own methods build them, or copies the ones that it was given."""

    def __init__(self, trainer: Any, skeleton: nn.Module, clock: StepClock) -> None:
        self._trainer, self._skeleton, self._clock = trainer, skeleton, clock
        self.steps = max(trainer.args.max_steps, 1)
        self._given = trainer.optimizer, trainer.lr_scheduler
        trainer.optimizer = trainer.lr_scheduler = None
        self._copied_scheduler = None
        if self._given[0] is None and self._given[1] is not None:
            raise refused("a scheduler in `optimizers` without its optimizer", "pass both")
        if self._given[0] is not None and self._given[0].state:
            raise refused(
                "an optimizer in `optimizers` that already has state", "use optimizer_cls_and_kwargs"
            )

    def optimizer(self, named: Sequence[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
        trainer = self._trainer
        with holding(self._skeleton, named) as replacements:
            optimizer = self._created() if self._given[0] is None else self._copied(replacements)
        replace_weights(optimizer, replacements)
        if callable(getattr(optimizer, "eval", None)):
            raise refused(f"{type(optimizer).__name__}, which has a mode for evaluation,", "choose another")
        if trainer.args.optim == "adamw_torch_fused" and type(optimizer) is torch.optim.AdamW:
            for group in optimizer.param_groups:
                group["fused"] = None  # The runtime picks the kernel, once it knows the device.
        return optimizer

    def scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        trainer, scheduler, self._copied_scheduler = self._trainer, self._copied_scheduler, None
        if scheduler is None:
            trainer.optimizer = optimizer
            try:
                scheduler = call_unreachably(trainer, "create_scheduler", num_training_steps=self.steps)
                scheduler = trainer.lr_scheduler or scheduler
            finally:
                trainer.optimizer = trainer.lr_scheduler = None
        metric = trainer.args.metric_for_best_model
        if isinstance(scheduler, ReduceLROnPlateau) and metric not in (None, "loss", "eval_loss"):
            raise refused(f"ReduceLROnPlateau with metric_for_best_model={metric!r}", "it follows eval_loss")
        release(scheduler, trainer)
        self._clock.follow(scheduler)
        return scheduler

    def _created(self) -> torch.optim.Optimizer:
        trainer, chosen = self._trainer, self._trainer.optimizer_cls_and_kwargs
        if chosen:  # The Trainer takes entries out of it.
            trainer.optimizer_cls_and_kwargs = chosen[0], dict(chosen[1])
        try:
            returned = call_unreachably(trainer, "create_optimizer")
            return trainer.optimizer or returned
        finally:
            trainer.optimizer, trainer.optimizer_cls_and_kwargs = None, chosen

    def _copied(self, replacements: dict[int, Any]) -> torch.optim.Optimizer:
        """`deepcopy` alone would drop the optimizer's hooks and attributes."""
        given, scheduler = self._given
        if any(id(weight) not in replacements for group in given.param_groups for weight in group["params"]):
            raise refused("an optimizer with a weight outside Trainer.model", "make it a part of the model")
        optimizer = object.__new__(type(given))
        memo = {**replacements, id(given): optimizer}
        # A scheduler has wrapped `step`, only to warn of a wrong order of calls.
        vars(optimizer).update(copy.deepcopy({k: v for k, v in vars(given).items() if k != "step"}, memo))
        warnings.filterwarnings("ignore", r"Seems like `optimizer.step\(\)` has been overridden")
        self._copied_scheduler = copy.deepcopy(scheduler, memo)
        return optimizer
