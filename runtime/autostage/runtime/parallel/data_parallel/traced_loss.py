"""The whole model's loss from its traced graph, which is what can be compiled or put on streams."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from autostage.api.errors import UserError
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.export.lowering import attribute
from autostage.runtime.cuda.devices import send_to
from autostage.runtime.data.batch import Batch
from autostage.runtime.model.masked_means import MeanCall, MeanTerms
from autostage.runtime.parallel.chunks.chunk import ChunkModule, MicroBatchSizes, segment_starts
from autostage.runtime.parallel.chunks.fragments import Rewrite
from autostage.runtime.parallel.chunks.label_counts import LabelCounter
from autostage.runtime.parallel.chunks.stage_weights import StageWeights
from autostage.runtime.parallel.chunks.weight_copies import WeightCopies
from autostage.runtime.parallel.chunks.wiring import ChunkWiring
from autostage.runtime.parallel.engine import EngineSetup


class TracedLoss:
    """Runs the whole traced graph as a single chunk, in place of the user's module."""

    def __init__(
        self,
        setup: EngineSetup,
        dataflow: Dataflow,
        model: nn.Module,
        state: Mapping[str, torch.Tensor],
        rewrites: Sequence[Rewrite] = (),
    ) -> None:
        self._setup, self._program, self._counter = setup, dataflow.program, LabelCounter(dataflow, model)
        for node, path in self._program.attribute_paths.items():
            self._program.constants[node] = attribute(model, path).detach()
        plan = setup.parallel.plan
        self._chunk = ChunkModule(
            ChunkWiring(dataflow, [0, len(self._program.ops)], branched=False),
            0,
            setup.parallel.device,
            setup.spec.training.precision,
            rewrites,
            segment_cuts=segment_starts(plan.chunks[0], dataflow.legal_cuts)
            if plan.stages[0].recompute
            else None,
            speedup=setup.speedups,
        )
        copied = self._chunk.copied_names if plan.microbatches > 1 else ()
        self.weights = StageWeights(state, WeightCopies(copied, plan.streams))
        self._chunk.bind(self.weights.state)
        self._has_missed = False

    def __call__(self, batch: Batch, terms: MeanTerms | None) -> torch.Tensor | None:
        """Returns the loss, or None for a batch that the trace does not cover."""
        prepared = self._prepare(batch, terms)
        return self._chunk(*prepared[0], shape=prepared[1])[0] if prepared else None

    def warm_up(self, batch: Batch) -> None:
        if prepared := self._prepare(batch, None):
            with self.weights.step():
                self._chunk.warm_up(*prepared)

    def _prepare(
        self, batch: Batch, terms: MeanTerms | None
    ) -> tuple[Sequence[torch.Tensor], MicroBatchSizes] | None:
        setup, device = self._setup, self._setup.parallel.device
        try:
            values = self._program.sizes.values_of(batch, setup.layout.varying_extras)
        except UserError as error:
            if setup.speedups and not self._has_missed:
                setup.speedups.note(f"some batches run eagerly: {error.message.partition(';')[0]}")
            self._has_missed = True
            return None
        counts = self._counter(batch, values)
        scales = self._counter.reciprocals(counts)
        places = (place for place, counted in enumerate(self._program.counted_means) if counted)
        for index, place in enumerate(places):
            if terms:
                scales[index] = terms.scale(MeanCall(place, counts[index], self._program.guards[index]))
        return (*batch.to(device).tensors, send_to(scales.float(), device)), MicroBatchSizes(values)
