"""All that the runtime uses of `torch.distributed.pipelining`, which is partly private.

torch's stage runs the passes, and drives DDP across micro-batches. Its transfers and its schedule
runtime are left unused: they join each chunk to the next only, through buffers of one fixed shape.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage

from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.parallel.chunks.chunk import ChunkModule, MicroBatchSizes
from autostage.runtime.parallel.chunks.deferred_gradients import DeferredGradients
from autostage.runtime.parallel.grad_sync.ddp import ReplicatedModule
from autostage.runtime.parallel.sharding.sharded_chunk import ShardedChunk

Tensors = Sequence[torch.Tensor]
Gradients = Sequence[torch.Tensor | None]


class ChunkStage:
    """Runs one chunk's passes through torch's `PipelineStage`, and keeps each one's tensors for backward."""

    def __init__(
        self,
        chunk: ChunkModule,
        module: nn.Module,
        parallel: ParallelContext,
        take_deferred: Callable[[], DeferredGradients],
        sharded: ShardedChunk | None = None,
    ) -> None:
        """`module` is the chunk, or DDP around it."""
        self._chunk, self._take_deferred, self._sharded = chunk, take_deferred, sharded
        self._clock, self._replicated = (
            parallel.clock,
            module if isinstance(module, ReplicatedModule) else None,
        )
        self._last = parallel.plan.microbatches - 1
        stages = parallel.dims.stages
        self._stage = PipelineStage(
            module, parallel.stage, stages, parallel.device, group=parallel.pipeline_group
        )
        self._passes: dict[int, tuple[Tensors, Tensors]] = {}
        self._weight_work: dict[int, Callable[[], None]] = {}

    def begin_step(self) -> None:
        if self._replicated:
            self._replicated.begin_step()

    def forward(self, microbatch: int, inputs: Tensors, shape: MicroBatchSizes) -> Tensors:
        outputs: Tensors = self._stage.forward_maybe_with_nosync(*inputs, shape=shape)
        self._passes[microbatch] = inputs, outputs
        return outputs

    def warm_up(self, inputs: Tensors, shape: MicroBatchSizes) -> Tensors:
        return self._chunk.warm_up(inputs, shape)

    def input_gradients(self, microbatch: int, gradients: Gradients) -> Gradients:
        """Runs the backward pass, except for the weight gradients that are deferred."""
        inputs, outputs = self._passes.pop(microbatch)
        arguments = {"stage_output": outputs, "output_grads": gradients, "input_values": inputs}
        last = microbatch == self._last
        roots = [output for output in outputs if output.requires_grad] if last and self._replicated else []
        with (
            self._clock.exchanging_gradients(roots[0]) if roots else nullcontext(),
            self._sharded.backward(self._take_deferred) if self._sharded else nullcontext() as weight_work,
        ):
            result, _ = self._stage.backward_maybe_with_nosync("full", arguments, last)
        if microbatch == 0:
            self._chunk.unshare_gradients()
        self._weight_work[microbatch] = weight_work or self._take_deferred().run
        return result

    def weight_gradients(self, microbatch: int) -> None:
        self._weight_work.pop(microbatch)()
