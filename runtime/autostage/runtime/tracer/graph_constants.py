"""Notices that a step hook or the scheduler has changed a Python number that a traced graph holds."""

from functools import cached_property
from numbers import Number

from torch import nn

from autostage.runtime.tracer.read_variables import Variable, holders_reached_by, variables_read_by
from autostage.runtime.training import Training


class GraphConstants:
    """The numbers that the loss reads, as they were at the trace."""

    def __init__(self, training: Training, model: nn.Module) -> None:
        self._training, read = training, variables_read_by([training.loss, model])
        self._traced = [(each, str(each.now())) for each in read if issubclass(type(each.now()), Number)]

    def first_changed(self) -> Variable | None:
        """Call it only once the optimizer is built."""
        return next((variable for variable, text in self._exposed if str(variable.now()) != text), None)

    @cached_property
    def _exposed(self) -> list[tuple[Variable, str]]:
        """Those that the update can reach. Most jobs have none, so their steps cost nothing more."""
        holders = holders_reached_by([self._training.optimizer, self._training.scheduler])
        return [(variable, text) for variable, text in self._traced if variable.may_be_in(holders)]
