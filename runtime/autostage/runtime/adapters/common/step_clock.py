"""Tells a script's loss which step it is in."""

import weakref
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from autostage.runtime.adapters.common.refusal import refused
from autostage.runtime.capture.errors import Uncapturable
from autostage.runtime.user_code.frames import current_user_line


class StepClock:
    """Reads the step from the scheduler, which every rank steps and a resume restores.

    A graph would keep the first value, so a loss that asks is not traced.
    """

    def __init__(self) -> None:
        self._scheduler: weakref.ref[Any] | None = None

    def follow(self, scheduler: Any) -> None:
        self._scheduler = weakref.ref(scheduler)

    def scheduler(self, asked_as: str) -> Any:
        """Returns the rank's scheduler, or None before it is built. `asked_as` is what the script reads."""
        if torch.compiler.is_exporting():
            raise Uncapturable(f"it reads {asked_as}, which changes between steps{current_user_line()}")
        return self._scheduler and self._scheduler()

    def step(self, asked_as: str) -> int:
        """Returns how many steps are done."""
        if (scheduler := self.scheduler(asked_as)) is None:
            return 0
        if isinstance(scheduler, ReduceLROnPlateau) or not hasattr(scheduler, "last_epoch"):
            raise refused(f"reading {asked_as} with {type(scheduler).__name__}", "use another scheduler")
        return scheduler.last_epoch
