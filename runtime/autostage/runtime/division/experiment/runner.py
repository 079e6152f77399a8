"""Sets up the experiment on a job, and repeats it where a first result may mislead."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import nn

from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from autostage.runtime.capture.formulas import PassValues
from autostage.runtime.data.layout import BatchLayout
from autostage.runtime.distributed.weight_hooks import drop_weight_hooks
from autostage.runtime.division.experiment.comparison import ExperimentResult, Inconclusive, compare_passes
from autostage.runtime.division.experiment.trial_batches import TrialBatches, doubling_sizes
from autostage.runtime.division.experiment.trial_passes import TrialPasses
from autostage.runtime.training import Training
from autostage.runtime.user_code.frames import summary
from autostage.runtime.user_code.seeding import HostRandomState

_WEIGHTS_FOR_ONE_THREAD = 2**25
"""Smaller models are tried on one thread.

On a busy node, threads that share a small op wait for each other far longer than it takes.
"""


@dataclass
class DivisionExperiment:
    """Tests on the CPU, with a proxy of the model and a few samples, whether a batch can be divided."""

    training: Training
    spec: JobSpec
    layout: BatchLayout
    build: Callable[[], nn.Module]
    """Makes a new deferred model."""
    trains: bool = True
    """Whether the model is tried in training mode, or else in evaluation mode."""
    smallest_part: int = 1
    is_proven: bool = False
    """The graph shows that no op ranks or pairs samples, so shapes that look like it are a coincidence."""

    def run(
        self, samples: int, powers: Sequence[float] = (0, 1), may_run_long: bool = True
    ) -> ExperimentResult:
        """Compares whole and divided passes.

        `powers` are the candidates for `Division.power`. Raises `Inconclusive`.
        """
        before, threads = HostRandomState.current(), torch.get_num_threads()
        try:
            batches = TrialBatches(
                self.layout, min(samples, self.spec.training.global_batch_size), self.smallest_part
            )
            batches.checks_shapes = self.layout.regular and not self.is_proven
            result = self._first_that_runs(batches, powers, may_run_long)
            if result.coupling:  # Rounding can flip a ReLU or a router's choice.
                result = self._in_double(batches, powers) or result
            return result
        finally:
            before.restore()
            torch.set_num_threads(threads)

    def record_values(self, samples: int) -> list[PassValues]:
        """Returns the loss's values in a pass over all samples and, if it has any, in each of unequal parts.

        Raises `Inconclusive`.
        """
        with ExitStack() as stack:
            stack.callback(HostRandomState.current().restore)
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            batches, passes = TrialBatches(self.layout, samples, 2), self._passes(torch.float32)
            stack.callback(passes.start.restore)
            try:
                whole, sizes = passes.record_values(batches.whole(), samples), doubling_sizes(samples, 2)
                parts = batches.parts(sizes) if any(whole.expressions.values()) else []
                return [whole, *map(passes.record_values, parts, sizes)]
            except Exception as error:
                if isinstance(error, UserError) and error.reason == "InvalidLoss":
                    raise
                raise Inconclusive(summary(error)) from error

    def _first_that_runs(
        self, batches: TrialBatches, powers: Sequence[float], may_run_long: bool
    ) -> ExperimentResult:
        passes = self._passes(torch.float32)
        try:
            return compare_passes(passes, batches, torch.float32, powers)
        except Inconclusive:
            if not (batches.is_subsampled and may_run_long):
                raise
            batches.subsamples = False
            return compare_passes(passes, batches, torch.float32, powers)
        finally:
            passes.start.restore()

    def _in_double(self, batches: TrialBatches, powers: Sequence[float]) -> ExperimentResult | None:
        passes = self._passes(torch.float64)
        try:
            return compare_passes(passes, batches, torch.float64, powers)
        except Inconclusive:
            return None
        finally:
            passes.start.restore()

    def _passes(self, dtype: torch.dtype) -> TrialPasses:
        model = drop_weight_hooks(self.build() if self.trains else self.build().eval())
        if sum(weight.numel() for weight in model.parameters()) <= _WEIGHTS_FOR_ONE_THREAD:
            torch.set_num_threads(1)
        return TrialPasses(self.training, model, self.spec.devices.type, dtype, self.trains)
