"""The whole model's loss from its traced graph, which is what can be compiled or put on streams."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from autostage.api.errors import UserError
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.export.lowering import attribute
from autostage.runtime.capture.formulas import PassValues
from autostage.runtime.cuda.devices import send_to
from autostage.runtime.data.batch import Batch
from autostage.runtime.model.masked_means import MeanCall, MeanTerms
from autostage.runtime.parallel.chunks.chunk import ChunkModule, MicroBatchSizes, segment_starts
from autostage.runtime.parallel.chunks.fragments import Rewrite
from autostage.runtime.parallel.chunks.label_counts import LabelCounter
from autostage.runtime.parallel.chunks.recomputation import Recomputation
from autostage.runtime.parallel.chunks.stage_weights import StageWeights
from autostage.runtime.parallel.chunks.weight_copies import WeightCopies
from autostage.runtime.parallel.chunks.wiring import ChunkWiring
from autostage.runtime.parallel.engine import EngineSetup
from autostage.runtime.parallel.named_values import pass_of_terms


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
        recompute = plan.stages[0].recompute
        self._wiring = ChunkWiring(dataflow, [0, len(self._program.ops)], branched=False)
        self._chunk = ChunkModule(
            self._wiring,
            0,
            setup.parallel.device,
            setup.spec.training.precision,
            rewrites,
            segment_starts(plan.chunks[0], dataflow.legal_cuts) if recompute else (),
            setup.speedups,
            Recomputation(dataflow, plan.chunks[0], setup.parallel.device) if recompute else None,
        )
        copied = self._chunk.copied_names if plan.microbatches > 1 else ()
        self.weights = StageWeights(state, WeightCopies(copied, plan.streams))
        self._chunk.bind(self.weights.state)
        self._has_missed = False
        self.values = PassValues()
        """What the latest pass adds to the named values, but for its number of samples."""

    def __call__(self, batch: Batch, terms: MeanTerms | None) -> torch.Tensor | None:
        """Returns the loss, or None for a batch that the trace does not cover."""
        if not (prepared := self._prepare(batch, terms)):
            return None
        inputs, shape = prepared
        outputs = self._chunk(*inputs, shape=shape)
        self.values = pass_of_terms(self._program.values, self._wiring.terms_in(0, outputs), 0, shape.values)
        return outputs[0]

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
