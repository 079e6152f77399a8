"""The user's loss as a module, since DDP and FSDP hook into a forward call."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from autostage.runtime.capture.export.exporter import autocast, checked_loss
from autostage.runtime.cuda.rank_device import RankDeviceMode
from autostage.runtime.data.batch import Batch
from autostage.runtime.model.masked_means import MeanTerms
from autostage.runtime.parallel.data_parallel.module_values import ModuleValues
from autostage.runtime.parallel.data_parallel.traced_loss import TracedLoss
from autostage.runtime.parallel.engine import EngineSetup
from autostage.runtime.training import loss_in

_NO_AUTOGRAD = "does not require grad"


class ModuleLoss(nn.Module):
    """Computes the loss of one micro-batch, on the rank's device and under autocast."""

    def __init__(self, model: nn.Module, setup: EngineSetup, has_graph: bool, values: ModuleValues) -> None:
        super().__init__()
        self.model, self._setup, self._has_graph = model, setup, has_graph
        self.values = values
        self.traced: TracedLoss | None = None
        """Takes the module's place in training, for the batches that it covers."""
        self._device = setup.parallel.device
        self._device_mode = RankDeviceMode(self._device) if self._device.type == "cuda" else None
        self._has_run = False
        self._needs_autograd = False
        """The loss calls `autograd.grad`, so evaluation cannot do without."""

    def forward(self, batch: Batch, terms: MeanTerms | None) -> torch.Tensor:
        if self.traced and torch.is_grad_enabled() and (loss := self.traced(batch, terms)) is not None:
            self.values.latest = replace(self.traced.values, samples=self.values.samples)
            return loss
        if torch.is_grad_enabled():
            loss = self._run(batch, terms)
            # This part of the batch may reach no weight, and the other replicas still wait for its exchanges.
            return loss if loss.requires_grad or self._has_graph else loss.detach().requires_grad_().clone()
        if not self._needs_autograd:
            try:
                return self._run(batch, terms)
            except RuntimeError as error:
                if self._has_graph or _NO_AUTOGRAD not in str(error):
                    raise
            if terms is not None:
                terms.clear()
            self._needs_autograd = True
        with torch.enable_grad():
            return self._run(batch, terms).detach()

    def _run(self, batch: Batch, terms: MeanTerms | None) -> torch.Tensor:
        setup, inputs = self._setup, batch.to(self._device).rebuild()
        means = self.values.mode(terms) or nullcontext()
        with autocast(setup.spec.training.precision, self._device.type), self._device_mode_if_needed(), means:
            result = setup.training.compute_result(self.model, inputs)
            loss = checked_loss(loss_in(result))
        self.values.read(result, batch)
        self._has_run |= self.model.training
        return loss.to(self._device)

    def backward(self, loss: torch.Tensor) -> None:
        if not (self._device_mode and self._device_mode.is_needed and loss.requires_grad):
            loss.backward()
            return
        # A recomputed pass needs the mode too, and a call that is given a tensor runs outside of it.
        edge, seed = get_gradient_edge(loss), torch.ones_like(loss)
        with self._device_mode:
            torch.autograd.backward([edge], [seed])

    def _device_mode_if_needed(self) -> AbstractContextManager[Any]:
        """Returns `RankDeviceMode` unless it is known to change nothing, since it costs time at each op.

        A model with a graph does the same in every training pass, so one pass shows that.
        """
        mode = self._device_mode
        is_known = self._has_graph and self._has_run and self.model.training and not self.traced
        return mode if mode and (mode.is_needed or not is_known) else nullcontext()
