"""Counts the unmasked labels of micro-batches before they run, from the traced program."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from autostage.api.errors import UserError
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.export.lowering import needed_ops
from autostage.runtime.capture.program import Program, ancestors
from autostage.runtime.capture.sizes import SizeValues
from autostage.runtime.data.batch import Batch
from autostage.runtime.model.masked_means import MAX_MEANS, UNGUARDED
from autostage.runtime.parallel.chunks.fragments import Fragment


def buffers_for_counts(program: Program) -> list[str]:
    """Returns the buffers that counting reads, such as class weights. The first stage must hold them."""
    return [program.state[node] for node in ancestors(*program.counts) if node in program.state]


class LabelCounter:
    """Runs, on the host, only the ops that compute the denominators of the loss's masked means."""

    def __init__(self, dataflow: Dataflow, model: nn.Module) -> None:
        """By the first count, the model must hold the `buffers_for_counts`."""
        program = dataflow.program
        ops = needed_ops(program.loss.graph, program, program.counts, effects=False)
        self._count = Fragment(dataflow, ops, program.inputs[:-1], program.counts, torch.device("cpu"))
        self._model, self._buffers = model, dict[str, torch.Tensor]()
        self.guards = program.guards
        self.means, self._counted = len(program.counts), program.counted_means

    def __call__(self, batch: Batch, values: SizeValues) -> torch.Tensor:
        self._buffers = self._buffers or {
            name: self._model.get_buffer(name).cpu() for name in self._count.state_names
        }
        return count_vector(self._count(self._buffers, values, *(tensor.cpu() for tensor in batch.tensors)))

    def reciprocals(self, counts: torch.Tensor) -> torch.Tensor:
        """Returns one over each count, guarded against zero in the way that the user's code does it."""
        scales = UNGUARDED.reciprocal(counts)
        for index, guard in enumerate(self.guards):
            if guard != UNGUARDED:
                scales[..., index] = guard.reciprocal(counts[..., index])
        return scales

    def of_every_mean(self, batch: Batch, values: SizeValues) -> list[float]:
        """Returns each mean's count in the model's own order, with NaN for one that needs no weight."""
        counts = iter(self(batch, values).tolist())
        return [next(counts) if counted else math.nan for counted in self._counted]


def count_vector(counts: Sequence[torch.Tensor | float]) -> torch.Tensor:
    """Pads the counts to one fixed length, so that all ranks can add theirs up."""
    if len(counts) > MAX_MEANS:
        raise UserError(
            f"the loss has over {MAX_MEANS} means over labels; join some into one call", "InvalidLoss"
        )
    return torch.tensor([*map(float, counts), *[0.0] * (MAX_MEANS - len(counts))], dtype=torch.float64)
