"""Keeps `on_metrics` and `compute_metrics` from changing what training computes.

They run on rank 0 alone. Other ranks would go on with the old value, a traced graph would ignore the new one,
and a checkpoint would not hold it.
"""

from collections.abc import Callable
from functools import cached_property, update_wrapper
from typing import Any

from torch import nn

from autostage.runtime.tracer.read_variables import Variable, holders_reached_by, variables_read_by
from autostage.runtime.tracer.variable_changes import refusing_changes
from autostage.runtime.training import Training
from autostage.runtime.user_code.plain_numbers import HeldNumber
from autostage.runtime.user_code.stale_models import relink


class CallbackGuard:
    """Replaces a job's callbacks with ones that raise if they change a variable that training reads."""

    def __init__(self, training: Training, model: nn.Module) -> None:
        self._training, self._model = training, model
        self._callbacks = [training.on_metrics, training.compute_metrics]
        if training.on_metrics:
            training.on_metrics = self._guarded(training.on_metrics, "Training.on_metrics")
        if training.compute_metrics:
            training.compute_metrics = self._guarded(training.compute_metrics, "Training.compute_metrics")

    def is_callbacks_own(self, number: HeldNumber) -> bool:
        """Whether the callbacks may change the number, since training does not read it."""
        return id(number.holder) in self._holders and number.place not in self._watched

    def _guarded(self, callback: Callable[..., Any], name: str) -> Callable[..., Any]:
        def message(changed: str) -> str:
            return (
                f"{name} changed `{changed}`, which training reads, but it runs in one process only; change "
                "that from the scheduler or an optimizer's step hook, or give the callback a variable of its "
                "own"
            )

        def call(*arguments: Any) -> Any:
            with refusing_changes(self._watched.values(), message):
                return callback(*arguments)

        return update_wrapper(call, callback, assigned=(), updated=())

    @cached_property
    def _holders(self) -> dict[int, Any]:
        """What the callbacks can reach. Most reach little, and then a call costs nothing more."""
        relink(self._callbacks, self._model)
        return holders_reached_by(self._callbacks)

    @cached_property
    def _watched(self) -> dict[tuple[int, Any], Variable]:
        job, holders = self._training, self._holders
        roots = [job.loss, self._model, job.optimizer, job.scheduler, job.dataset, job.collate_fn]
        read = variables_read_by(roots if holders else ())
        return {each.place: each for each in read if each.may_be_in(holders) or id(each.now()) in holders}
