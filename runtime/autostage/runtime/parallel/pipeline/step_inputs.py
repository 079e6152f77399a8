"""Turns a step's micro-batches into the first chunk's inputs, and tells all stages their sizes."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.cuda.devices import send_to
from autostage.runtime.data.batch import Batch
from autostage.runtime.parallel.chunks.chunk import MicroBatchSizes
from autostage.runtime.parallel.chunks.label_counts import LabelCounter
from autostage.runtime.parallel.engine import EngineSetup
from autostage.runtime.parallel.pipeline.torch_stage import Tensors
from autostage.runtime.timing.clock import Activity


class StepInputs:
    """Prepares each step's inputs. Only the first stage has the micro-batches."""

    def __init__(self, setup: EngineSetup, dataflow: Dataflow, model: nn.Module) -> None:
        self._setup, self._parallel, self._plan = setup, setup.parallel, setup.parallel.plan
        self._program, self._counter = dataflow.program, LabelCounter(dataflow, model)

    def of(self, microbatches: list[Batch] | None) -> tuple[Callable[[int], Tensors], list[MicroBatchSizes]]:
        plan, sizes, device = self._plan, self._program.sizes, self._parallel.device
        values = [sizes.values_at(plan.micro_batch_size)] * plan.microbatches
        if microbatches is not None:
            values = [sizes.values_of(batch, self._setup.layout.varying_extras) for batch in microbatches]
            scales = self._scales(microbatches, values)
        if (self._setup.layout.lengths or sizes.facts) and self._parallel.dims.stages > 1:
            header = torch.tensor(values)
            with self._parallel.clock.doing(Activity.IDLE):
                dist.broadcast(header, group=self._parallel.host_pipeline_group, group_src=0)
            values = [tuple(row) for row in header.tolist()]

        def inputs(index: int) -> Tensors:
            assert microbatches
            return (*microbatches[index].to(device).tensors, scales[index])

        return inputs, [MicroBatchSizes(value) for value in values]

    def _scales(self, microbatches: list[Batch], values: list[tuple[int, ...]]) -> torch.Tensor:
        """Returns the factors that turn each micro-batch's masked sums into its term of the batch's means.

        They allow for the later averaging over all passes.
        """
        plan, own = self._plan, torch.stack(list(map(self._counter, microbatches, values)))
        if self._setup.spec.training.micro_batch_size:
            return send_to(self._counter.reciprocals(own).float(), self._parallel.device)
        counts = send_to(own.sum(0), self._parallel.device)
        if plan.replicas > 1 and self._counter.means:
            with self._parallel.clock.doing(Activity.IDLE):
                dist.all_reduce(counts, group=self._parallel.replica_group)
        return (
            (self._counter.reciprocals(counts) * (plan.microbatches * plan.replicas)).float().expand_as(own)
        )
