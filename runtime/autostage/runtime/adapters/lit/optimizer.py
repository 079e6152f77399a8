"""A LightningModule's `configure_optimizers`, as the factories that `Training` takes."""

import importlib
import math
import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from autostage.runtime.adapters.common.opaque import call_unreachably, release
from autostage.runtime.adapters.common.refusal import refused
from autostage.runtime.adapters.common.skeletons import holding, replace_weights
from autostage.runtime.adapters.common.step_clock import StepClock
from autostage.runtime.adapters.lit.arguments import is_lightnings
from autostage.runtime.optim.trial import small_copies


class ModuleOptimizer:
    """Calls `configure_optimizers` on a skeleton that holds the weights that it is asked about."""

    def __init__(self, clock: StepClock) -> None:
        self._clock, self._configs = clock, list[Any]()
        self.monitor: str | None = None
        """The value that a ReduceLROnPlateau follows."""

    def configure(self, skeleton: Any, epoch_steps: int | None, accumulation: int) -> None:
        self._skeleton, self._epoch_steps, self._accumulation = skeleton, epoch_steps, accumulation
        self.optimizer(list(small_copies(dict(skeleton.named_parameters())).items()))
        self.monitor = next((config.monitor for config in self._configs if config.reduce_on_plateau), None)
        self._configs = []

    def optimizer(self, named: Sequence[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
        base = next(kind for kind in type(self._skeleton).__mro__ if is_lightnings(kind))
        parser = importlib.import_module(f"{base.__module__.rpartition('.')[0]}.optimizer")
        with holding(self._skeleton, named) as replacements:
            returned = call_unreachably(self._skeleton, "configure_optimizers")
        optimizers, schedulers, monitor = (
            parser._configure_optimizers(returned) if returned else ([], [], None)
        )
        if len(optimizers) != 1:
            raise refused(
                f"configure_optimizers with {len(optimizers)} optimizers", "return one, with groups"
            )
        self._configs = parser._configure_schedulers_automatic_opt(schedulers, monitor)
        for config in self._configs:
            self._check(config)
            release(config.scheduler, self._skeleton)
        replace_weights(optimizers[0], replacements)
        return optimizers[0]

    def scheduler(self, optimizer: torch.optim.Optimizer) -> LRScheduler:
        configs, self._configs = self._configs, []
        if configs and configs[0].reduce_on_plateau:
            scheduler = configs[0].scheduler
        else:
            scheduler = IntervalScheduler(optimizer, configs, self._epoch_steps, self._accumulation)
        self._clock.follow(scheduler)
        return scheduler

    def _check(self, config: Any) -> None:
        name = type(config.scheduler).__name__
        if not isinstance(config.scheduler, LRScheduler):
            raise refused(f"the scheduler {name}", "use one of torch.optim.lr_scheduler")
        if config.reduce_on_plateau:
            if len(self._configs) > 1 or (config.interval, config.frequency) != ("epoch", 1):
                raise refused(
                    f"{name} with an interval, a frequency or another scheduler",
                    "it is stepped after each evaluation, which training.evalEverySteps spaces",
                )
            if "loss" not in config.monitor:
                raise refused(f"{name} with monitor={config.monitor!r}", "let it follow the validation loss")
        elif config.interval == "epoch" and not self._epoch_steps:
            raise refused(f"stepping {name} by epochs of a data set without a length", "set interval to step")


class IntervalScheduler(LRScheduler):
    """Is stepped after every step, and steps Lightning's schedulers at their own intervals."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, configs: list[Any], epoch_steps: int | None, passes: int
    ) -> None:
        """A step counts as `passes` of Lightning's batches."""
        self.optimizer, self.last_epoch = optimizer, 0
        self.schedulers = [config.scheduler for config in configs]
        self.intervals = [[config.interval, config.frequency] for config in configs]
        self.epoch_steps, self.passes = epoch_steps, passes

    @property
    def configs(self) -> list[Any]:
        return [SimpleNamespace(scheduler=weakref.proxy(scheduler)) for scheduler in self.schedulers]

    def step(self, epoch: int | None = None) -> None:
        self.last_epoch += 1
        epochs, steps = divmod(self.last_epoch, self.epoch_steps or math.inf)
        counts = {"step": (steps or self.epoch_steps or 0) * self.passes, "epoch": 0 if steps else epochs}
        for scheduler, (interval, frequency) in zip(self.schedulers, self.intervals, strict=True):
            if counts[interval] and counts[interval] % int(frequency) == 0:
                scheduler.step()
