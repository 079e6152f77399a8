"""Keeps the hooks around a validation from changing what the module's steps read.

They run on the skeleton, in one process, so the module that trains would never see the change.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any

import torch

from autostage.api.errors import UserError
from autostage.runtime.adapters.lit.metrics import outer_metrics
from autostage.runtime.torch_private import version_of
from autostage.runtime.tracer.read_variables import variables_read_by

_IN_A_PASS = (
    *("training_step", "validation_step"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
)


class HookGuard:
    """Watches all but a module's metrics, its lists of outputs, and its modes, which Lightning restores.

    Make it before the first validation, since it knows the lists of outputs by their being empty.
    """

    def __init__(self, skeleton: Any, optimizer: torch.optim.Optimizer | None) -> None:
        self._name = type(skeleton).__name__
        metrics = {id(vars(part)) for _, metric in outer_metrics(skeleton) for part in metric.modules()}
        roots = [skeleton.hparams, optimizer, *(getattr(skeleton, name) for name in _IN_A_PASS)]
        self._watched = [
            variable
            for variable in variables_read_by(roots)
            if id(variable.holder) not in metrics
            and variable.key != "training"
            and not (type(held := variable.now()) is list and not held)
        ]

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = [(variable, value := variable.now(), _state(value)) for variable in self._watched]
        yield
        for variable, _, state in before:  # The old value is kept, so that no new one gets its id.
            if _state(variable.now()) != state:
                raise UserError(
                    f"{self._name}.on_validation_epoch_start or on_validation_epoch_end changed "
                    f"`{variable.name:.100}`, which training reads, but they run in one process only; let "
                    "training_step compute it from self.current_epoch, or use a scheduler",
                    "InvalidEntrypoint",
                )


def _state(value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return id(value), value.is_inference() or version_of(value), value.requires_grad
    if issubclass(kind, Number | str):
        return str(value)
    return id(value), issubclass(kind, list) and len(value)
