"""Runs forward and backward passes of the user's model on the host, each from the same state."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from autostage.api.resources.job import DeviceType
from autostage.runtime.capture.export.exporter import checked_loss, gpu_calls
from autostage.runtime.capture.formulas import PassValues
from autostage.runtime.cuda.host_only import HostOnlyMode
from autostage.runtime.data.batch import Batch
from autostage.runtime.division.exchange.batch_norm import replacing_batch_norm
from autostage.runtime.division.experiment.locating import ResultLog
from autostage.runtime.division.experiment.noise import RepeatableOps, ScalarDraws, repeatable_numpy
from autostage.runtime.division.experiment.proxy_model import ProxyModel
from autostage.runtime.division.experiment.rankings import RankingLog
from autostage.runtime.division.experiment.snapshot import StateSnapshot
from autostage.runtime.model.masked_means import MaskedMeans, MeanTerms
from autostage.runtime.model.named_values import numbers_of_result
from autostage.runtime.model.scalar_tape import ScalarTape
from autostage.runtime.training import Training, loss_in
from autostage.runtime.user_code.frames import current_user_line
from autostage.runtime.user_code.seeding import seed_host


@dataclass
class PassResult:
    """The loss and gradients of one trial pass, and what was recorded during it."""

    loss: float
    gradients: dict[str, torch.Tensor]
    terms: MeanTerms
    rankings: RankingLog
    has_values: bool
    """Whether the loss returned numbers to log."""


class TrialPasses:
    """Runs repeatable passes on a `ProxyModel`.

    BatchNorm is replaced by a norm over each sample, since replicas can exchange its statistics.
    """

    def __init__(
        self, training: Training, model: nn.Module, device_type: DeviceType, dtype: torch.dtype, trains: bool
    ) -> None:
        """This overwrites the model's weights, so it cannot be used for anything else."""
        self._training, self._device_type, self._dtype = training, device_type, dtype
        self._trains, self.draws = trains, ScalarDraws()
        self.log: ResultLog | None = None
        """Gets the results of the next forward pass."""
        self.proxy = ProxyModel(model, dtype)
        self.start = self.snapshot()
        self.norm_line: str | None = None
        """Where a BatchNorm was called in training mode, if any was."""

    def snapshot(self) -> StateSnapshot:
        return StateSnapshot(self.proxy.model, self._training.loss, self._is_too_large)

    def run(
        self, batch: Batch, terms: MeanTerms | None = None, scale: float = 1.0, fresh: bool = True
    ) -> PassResult:
        """Runs one pass, from the start state if `fresh`. The backward pass is of `scale` times the loss."""
        terms, model = terms or MeanTerms(by_site=True), self.proxy.model
        if fresh:
            self.start.restore()
        seed_host(0)
        self.proxy.take_gradients()
        inputs = self._inputs(batch)
        with (
            self._repeatable(),
            torch.enable_grad(),
        ):
            with (
                self.proxy,
                MaskedMeans(terms),
                RankingLog() as rankings,
                self.log or nullcontext(),
                self._gpu_calls(),
            ):
                result = self._training.compute_result(model, inputs)
                loss = checked_loss(loss_in(result))
            if has_values := bool(numbers_of_result(result, None)):
                rankings.forget_after(loss_in(result))
            if loss.requires_grad and self._trains:
                with self.proxy:  # Recomputed passes need it too, and a call with a tensor would leave it.
                    edge = torch.autograd.graph.get_gradient_edge(loss)
                    torch.autograd.backward([edge], [torch.full_like(loss, scale)])
        gradients = {name: gradient / scale for name, gradient in self.proxy.take_gradients().items()}
        return PassResult(float(loss.detach()), gradients, terms, rankings, has_values)

    def record_values(self, batch: Batch, samples: int) -> PassValues:
        """Runs a forward pass from the start state, and returns how it computed the loss's values."""
        self.start.restore()
        seed_host(0)
        inputs, tape = self._inputs(batch), ScalarTape(MeanTerms())
        with self._repeatable(), torch.enable_grad(), self.proxy, tape, self._gpu_calls():
            result = self._training.compute_result(self.proxy.model, inputs)
        return PassValues(samples, expressions=tape.expressions_in(result, samples))

    def fast_forward(self, batch: Batch, passes: int) -> None:
        """Moves the start state on by one pass, and each counter as far as `passes` passes would."""
        if passes:
            self.run(batch)
            self.snapshot().extrapolate(self.start, passes)
            self.start = self.snapshot()

    def _inputs(self, batch: Batch) -> Any:
        copies = [t.to(self._dtype, copy=True) if t.is_floating_point() else t.clone() for t in batch.tensors]
        return batch.with_tensors(copies).rebuild()

    def _gpu_calls(self) -> AbstractContextManager[None]:
        return gpu_calls(self._device_type, HostOnlyMode(tensors_claim_gpu=False))

    def _is_too_large(self, tensor: torch.Tensor) -> bool:
        return self.proxy.is_view(tensor) or tensor.numel() > 2**24

    @contextmanager
    def _repeatable(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._dtype)
            stack.enter_context(repeatable_numpy(self.draws))
            stack.enter_context(replacing_batch_norm(self._norm_of_each_sample))
            stack.enter_context(RepeatableOps(self._dtype, self.proxy.note_write, self.draws))
            yield

    def _norm_of_each_sample(
        self, x: torch.Tensor, weight: Any, bias: Any, running_mean: Any, *_: Any
    ) -> torch.Tensor:
        self.norm_line = current_user_line() if self.norm_line is None else self.norm_line
        if running_mean is not None:  # A loss that reads it then changes from pass to pass.
            running_mean.data.add_(0.1)
        channels = (-1, *[1] * (x.ndim - 2))
        x = F.layer_norm(x, x.shape[1:]) if x.shape[1:].numel() > 2 else x.tanh()
        x = x if weight is None else x * weight.view(channels)
        return x if bias is None else x + bias.view(channels)
