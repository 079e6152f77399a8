"""Keeps the hooks around a validation from changing what the module's steps read.

They run on the skeleton, in one process, so the module that trains would never see the change.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch

from autostage.runtime.adapters.lit.metrics import outer_metrics
from autostage.runtime.tracer.read_variables import variables_read_by
from autostage.runtime.tracer.variable_changes import refusing_changes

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

    def watching(self) -> AbstractContextManager[None]:
        return refusing_changes(self._watched, self._message)

    def _message(self, changed: str) -> str:
        return (
            f"{self._name}.on_validation_epoch_start or on_validation_epoch_end changed `{changed}`, which "
            "training reads, but they run in one process only; let training_step compute it from "
            "self.current_epoch, or use a scheduler"
        )
