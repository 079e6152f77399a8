"""Notices that a step hook or the scheduler has changed something that a traced graph holds fixed."""

from collections.abc import Callable
from functools import cached_property
from itertools import chain
from numbers import Number
from typing import Any

import torch
from torch import nn

from autostage.runtime.tracer.read_variables import Variable, holders_reached_by, variables_read_by
from autostage.runtime.training import Training
from autostage.runtime.user_code.stale_models import relink


class GraphConstants:
    """The variables that the loss reads, and the frozen weights, as they were at the trace."""

    def __init__(self, training: Training, model: nn.Module) -> None:
        relink([training.loss], model)
        self._training, read = training, variables_read_by([training.loss, model])
        self._traced = [(each, each.now()) for each in read if is_held_fixed(each.now())]
        self._frozen = {name: weight for name, weight in model.named_parameters() if not weight.requires_grad}

    def first_changed(self) -> str | None:
        """Returns its name. Call it only once the optimizer is built."""
        thawed = (f"{name}.requires_grad" for name, weight in self._frozen.items() if weight.requires_grad)
        replaced = (each.name for each, traced in self._exposed if _differs(each.now(), traced))
        return next(chain(thawed, replaced), None)

    @cached_property
    def _exposed(self) -> list[tuple[Variable, Any]]:
        """Those that the update can reach. Most jobs have none, so their steps cost nothing more."""
        holders = holders_reached_by([self._training.optimizer, self._training.scheduler])
        return [(variable, traced) for variable, traced in self._traced if variable.may_be_in(holders)]


def is_held_fixed(value: Any) -> bool:
    """Whether a graph would miss that this is replaced. It does see a write into a tensor."""
    return value is None or issubclass(type(value), (Number, str, torch.Tensor, Callable))  # type: ignore[arg-type]


def _differs(value: Any, traced: Any) -> bool:
    if issubclass(type(traced), Number | str):
        return str(value) != str(traced)
    return value is not traced and is_held_fixed(value)
