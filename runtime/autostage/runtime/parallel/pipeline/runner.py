"""Takes one rank through a step's passes and transfers, in the order that the plan fixes."""

from collections.abc import Callable, Mapping, Sequence

import torch

from autostage.api.schedule.transfer_order import Pass, Transfer
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.parallel.chunks.chunk import MicroBatchSizes
from autostage.runtime.parallel.chunks.wiring import ChunkWiring
from autostage.runtime.parallel.pipeline.torch_stage import ChunkStage, Tensors
from autostage.runtime.parallel.pipeline.transfers import PipelineTransfers
from autostage.runtime.timing.clock import Activity


class ScheduleRunner:
    """Runs any schedule's list of passes and transfers on this rank.

    The kinds of pass are F (forward), B (backward), and B's two halves: I (inputs) and W (weights).
    """

    def __init__(
        self,
        steps: Sequence[Pass | Transfer],
        stages: Mapping[int, ChunkStage],
        wiring: ChunkWiring,
        parallel: ParallelContext,
    ) -> None:
        self._clock = parallel.clock
        stage_of = [chunk.stage for chunk in parallel.plan.chunks]
        self._steps, self._stages, self._loss_chunk = list(steps), stages, wiring.loss_chunk
        self._wiring = wiring
        self.terms: list[dict[int, torch.Tensor]] = []
        """This stage's terms of the named values, for each micro-batch of the latest step."""
        if parallel.device.type == "cpu":
            # gloo sends nothing until the receive is posted, and a posted receive blocks nothing.
            self._steps.sort(key=lambda s: isinstance(s, Pass) or stage_of[s.sender] == parallel.stage)
        self._transfers = PipelineTransfers(wiring, stage_of, parallel)
        self._transfers.connect()

    def run(self, batches: Callable[[int], Tensors], shapes: Sequence[MicroBatchSizes]) -> list[torch.Tensor]:
        """Runs one step. Returns the micro-batches' losses on the stage that has them, and else nothing.

        The first stage calls `batches` for each micro-batch when it is due.
        """
        losses: list[torch.Tensor] = []
        transfers, self.terms = self._transfers, [{} for _ in shapes]
        with transfers.step(shapes):
            for stage in self._stages.values():
                stage.begin_step()
            for step in self._steps:
                if isinstance(step, Transfer):
                    transfers.post(step)
                elif step.kind == "F":
                    losses += self._forward(step, batches, shapes[step.microbatch])
                else:
                    self._backward(step, losses, 1 / len(shapes))
        return losses

    def warm_up(self, batches: Callable[[int], Tensors], shape: MicroBatchSizes) -> None:
        """Runs one micro-batch eagerly to give every stage real inputs, so that all compile in parallel."""
        transfers, inputs = self._transfers, dict[int, Tensors]()
        with transfers.step([shape]), torch.no_grad():
            for step in (step for step in self._steps if step.microbatch == 0):
                if isinstance(step, Transfer):
                    if step.sender < step.receiver:
                        transfers.post(step)
                elif step.kind == "F":
                    chunk = step.chunk
                    inputs[chunk] = transfers.take_inputs(chunk, 0) if chunk else batches(0)
                    transfers.give_outputs(chunk, 0, self._stages[chunk].warm_up(inputs[chunk], shape))
        for chunk in list(inputs):
            self._stages[chunk].warm_up(inputs.pop(chunk), shape)

    def _forward(
        self, step: Pass, batches: Callable[[int], Tensors], shape: MicroBatchSizes
    ) -> list[torch.Tensor]:
        chunk, _, microbatch = step
        with self._clock.doing(Activity.RECEIVE, str(step)):
            inputs = self._transfers.take_inputs(chunk, microbatch) if chunk else batches(microbatch)
        with self._clock.doing(Activity.COMPUTE, str(step)):
            outputs = self._stages[chunk].forward(microbatch, inputs, shape)
        self._transfers.give_outputs(chunk, microbatch, outputs)
        self.terms[microbatch] |= self._wiring.terms_in(chunk, outputs)
        return [outputs[0].detach()] if chunk == self._loss_chunk else []

    def _backward(self, step: Pass, losses: Tensors, weight: float) -> None:
        chunk, kind, microbatch = step
        if kind != "W":
            seed = torch.full_like(losses[microbatch], weight) if chunk == self._loss_chunk else None
            with self._clock.doing(Activity.RECEIVE, str(step)):
                gradients = self._transfers.take_gradients(chunk, microbatch, seed)
        with self._clock.doing(Activity.COMPUTE, str(step)):
            if kind != "W":
                gradients = self._stages[chunk].input_gradients(microbatch, gradients)
                self._transfers.give_gradients(chunk, microbatch, gradients)
            if kind != "I":
                self._stages[chunk].weight_gradients(microbatch)
