"""What the training loop needs from a way of computing gradients."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn

from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from autostage.runtime.capture.analysis.ordering import why_order_is_illegal
from autostage.runtime.capture.errors import Uncapturable
from autostage.runtime.capture.export.exporter import LossExporter
from autostage.runtime.capture.fusion.table import with_fusion
from autostage.runtime.capture.program import FUSED_SUFFIX, Program
from autostage.runtime.compile.speedups import Speedups
from autostage.runtime.data.batch import Batch
from autostage.runtime.data.layout import BatchLayout
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.division.exchange.batch_norm import make_sync_batch_norm_plain
from autostage.runtime.parallel.grad_sync.exchange import GradSync
from autostage.runtime.parallel.named_values import ValueLog
from autostage.runtime.tracer.trace import capture
from autostage.runtime.training import Training


@dataclass
class EngineSetup:
    """What every engine is built from: the job, and this rank's place in the plan."""

    training: Training
    spec: JobSpec
    layout: BatchLayout
    parallel: ParallelContext
    grad_sync: GradSync
    speedups: Speedups | None = None

    def __post_init__(self) -> None:
        make_sync_batch_norm_plain()
        self.spec = with_fusion(self.spec, self.parallel.plan.fingerprint.endswith(FUSED_SUFFIX))

    def trace(self, model: nn.Module) -> Program:
        """Traces the model again, and raises unless that gives the program that the plan was made for."""
        try:
            program, _ = capture(LossExporter.of_job(self.training, model, self.layout, self.spec), self.spec)
            if program.fingerprint == self.parallel.plan.fingerprint:
                return self._in_planned_order(program)
            cause = "its ops differ"
        except Uncapturable as reason:
            cause = str(reason)
        raise UserError(
            f"the model traces differently than when it was planned ({cause}); if its code has changed, "
            "apply the job again, and else remove what makes its structure differ between runs",
            "GraphChanged",
        )

    def _in_planned_order(self, program: Program) -> Program:
        plan = self.parallel.plan
        if not plan.op_order and not plan.branched:
            return program
        order = plan.op_order or range(len(program.ops))
        if fault := why_order_is_illegal(order, [chunk.start for chunk in plan.chunks[1:]], program):
            field = "opOrder" if plan.op_order else "split"
            raise UserError(
                f"the plan's {field} does not suit the model: {fault}; plan the job again", "GraphChanged"
            )
        return program.reordered(order)


class Engine(Protocol):
    """Runs one rank's forward and backward passes, and exchanges its gradients."""

    model: nn.Module
    """The user's model. Weights that are not in `local` may be deferred."""
    identity: str
    """See `model_identity`."""
    local: LocalState
    evaluation_log: ValueLog
    """What this rank's passes of the latest `evaluate` add to the named values. Empty without any."""

    def warm_up(self, microbatches: list[Batch] | None) -> None:
        """Compiles or captures code. It changes no weight, buffer or gradient, but draws random numbers."""

    def accumulate(self, microbatches: list[Batch] | None) -> torch.Tensor:
        """Leaves one step's gradients in the weights. Only the first stage is given data.

        Returns this rank's term of the loss, on its device: the terms of all ranks add up to it.
        """

    @property
    def has_named_values(self) -> bool:
        """Whether this rank's loss gives values to log. Without a graph, only some replicas' may."""

    def take_named_values(self) -> dict[str, float]:
        """Returns what the loss gave beside itself in the latest `accumulate`, for the whole batch.

        If any rank has values, all must call it once the loss has reached the host. Only rank 0 gets them.
        """

    def evaluate(self, batches: Iterator[tuple[Batch, int]] | None) -> Iterator[tuple[float, float]]:
        """Yields each batch's loss and its weight in the mean. The weight is zero on all but one rank."""
