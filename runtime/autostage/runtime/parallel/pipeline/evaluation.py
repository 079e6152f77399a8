"""Forward passes with dropout off, through the stages that hold the weights."""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import nn

from autostage.api.errors import UserError
from autostage.api.schedule.transfer_order import Transfer
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.data.batch import Batch
from autostage.runtime.parallel.chunks.chunk import ChunkModule, MicroBatchSizes
from autostage.runtime.parallel.chunks.label_counts import LabelCounter, buffers_for_counts
from autostage.runtime.parallel.chunks.stage_weights import StageWeights
from autostage.runtime.parallel.chunks.wiring import ChunkWiring
from autostage.runtime.parallel.engine import EngineSetup
from autostage.runtime.parallel.model_parallel import ModelParallel
from autostage.runtime.parallel.named_values import ValueLog, pass_of_terms
from autostage.runtime.parallel.pipeline.transfers import PipelineTransfers
from autostage.runtime.tracer.trace import capture_evaluation, evaluating, evaluation_layout


class PipelineEvaluation:
    """Traces the model in eval mode, and cuts that graph so that each op runs where its weights are."""

    def __init__(
        self,
        setup: EngineSetup,
        model: nn.Module,
        stages: dict[str, set[int]],
        trained: ModelParallel,
    ) -> None:
        """`stages` lists each weight's stages. A weight that training never reads can go on any."""
        self._setup, self._parallel, self._model = setup, setup.parallel, model
        self._varying_extras = evaluation_layout(setup.training, setup.spec).varying_extras
        self.program = capture_evaluation(setup.training, setup.spec, model, None)
        dataflow = Dataflow(self.program)
        self._model_parallel = own = ModelParallel(dataflow, self._parallel, trained)
        if (trained.splits, trained.expert_weights) != (own.splits, own.expert_weights):
            raise _cannot_follow("divides other weights")
        starts = self._split(dataflow, stages)
        self._stage_of = list(starts.values())
        self._wiring = wiring = ChunkWiring(dataflow, [*starts, len(self.program.ops)], branched=True)
        self._transfers = PipelineTransfers(wiring, self._stage_of, self._parallel)
        self._own = [index for index, stage in enumerate(self._stage_of) if stage == self._parallel.stage]
        self.own_names = {
            self.program.state[node]
            for index in self._own
            for node in self.program.state_in(wiring.spans[index].start, wiring.spans[index].stop)
        }
        self.own_names.update(buffers_for_counts(self.program) if self._parallel.stage == 0 else ())
        self._counter = LabelCounter(dataflow, model)

    def run(
        self, weights: StageWeights, batches: Iterator[tuple[Batch, int]] | None, log: ValueLog
    ) -> Iterator[tuple[float, float]]:
        parallel, precision = self._parallel, self._setup.spec.training.precision
        rewrites, values = self._model_parallel.rewrites, self.program.values
        wiring, chunks = self._wiring, {}
        possible = set(wiring.dataflow.possible_cuts) - self._model_parallel.inner_cuts
        for index in self._own:
            cuts = weights.evaluation_cuts(self.program, wiring.spans[index], possible)
            chunks[index] = ChunkModule(wiring, index, parallel.device, precision, rewrites, cuts)
        with evaluating(self._model), torch.no_grad(), weights.evaluating(chunks):
            announced = iter(lambda: self._announce(batches), None)
            for index, (inputs, shape, weight, samples) in enumerate(announced):
                loss, terms = self._forward(chunks, inputs, shape)
                if samples and (values.formulas or values.rows):
                    log.add(index, pass_of_terms(values, terms, samples, shape.values))
                yield (0.0, 0.0) if loss is None or not parallel.leads_replica else (float(loss), weight)

    def _announce(
        self, batches: Iterator[tuple[Batch, int]] | None
    ) -> tuple[list[torch.Tensor], MicroBatchSizes, float, int] | None:
        """Sends the next batch's weight, samples and sizes to all stages. Returns None after the last."""
        sizes, device = self.program.sizes, self._parallel.device
        inputs, header = [], torch.full([2 + len(sizes.symbols)], -1.0, dtype=torch.float64)
        if batches is not None and (item := next(batches, None)):
            batch, samples = item
            values = sizes.values_of(batch, self._varying_extras)
            counts = self._counter(batch, values)
            inputs = [*batch.to(device).tensors, self._counter.reciprocals(counts).to(device, torch.float32)]
            header[:] = torch.tensor(
                [float(counts[0]) if samples and self._counter.means else samples, samples, *values]
            )
        dist.broadcast(header, group=self._parallel.host_pipeline_group, group_src=0)
        weight, count, *numbers = header.tolist()
        return None if weight < 0 else (inputs, MicroBatchSizes(tuple(map(int, numbers))), weight, int(count))

    def _forward(
        self, chunks: dict[int, ChunkModule], batch: list[torch.Tensor], shape: MicroBatchSizes
    ) -> tuple[torch.Tensor | None, dict[int, torch.Tensor]]:
        """Runs one batch, and returns its loss and the terms of its values where this stage has them.

        All ranks take the chunks and their transfers in one order, so none deadlocks.
        """
        transfers, loss, terms = self._transfers, None, dict[int, torch.Tensor]()
        with transfers.step([shape]):
            for index, stage in enumerate(self._stage_of):
                if index in chunks:
                    outputs = chunks[index](
                        *(transfers.take_inputs(index, 0) if index else batch), shape=shape
                    )
                    transfers.give_outputs(index, 0, outputs)
                    loss = outputs[0] if index == self._wiring.loss_chunk else loss
                    terms |= self._wiring.terms_in(index, outputs)
                for reader in transfers.readers[index]:
                    if self._stage_of[reader] != stage:
                        transfers.post(Transfer(index, reader, 0))
        return loss, terms

    def _split(self, dataflow: Dataflow, stages: dict[str, set[int]]) -> dict[int, int]:
        """Maps each chunk's first op to its stage. A chunk lasts as long as its stage holds the weights.

        Training's chunks cannot be reused, since they index the ops of another graph. A chunk may start
        with a side op, since a pass that is only logged needs every stage's weights too.
        """
        program, starts, stage = self.program, {0: 0}, 0
        inner = self._model_parallel.inner_cuts
        legal = [len(program.inputs), *sorted(set(dataflow.possible_cuts) - inner), len(program.ops)]
        for start, stop in pairwise(legal):
            holders = [
                held for node in program.state_in(start, stop) if (held := stages[program.state[node]])
            ]
            if any(stage not in held for held in holders):
                if not (able := set.intersection(*holders)):
                    raise _cannot_follow("ties its weights together in another way")
                stage = starts[start] = min(able)
        return starts


def _cannot_follow(difference: str) -> UserError:
    return UserError(
        f"in eval mode the model {difference} than in training, so it cannot follow this split; "
        "set training.fuse to false and pin parallelism.stages, tensor and expert to 1, "
        "or leave out eval_dataset",
        "CannotEvaluate",
    )
