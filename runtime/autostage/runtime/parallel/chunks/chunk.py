"""A run of a program's ops between two cuts, as a module."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import nn

from autostage.api.documents.plan import Chunk as PlannedChunk
from autostage.api.resources.job import Precision
from autostage.runtime.capture.export.exporter import autocast
from autostage.runtime.capture.program import kind
from autostage.runtime.capture.sizes import SizeValues
from autostage.runtime.compile.subgraphs import Speedup
from autostage.runtime.model.recompute import unchanged
from autostage.runtime.parallel.chunks.fragments import Fragment, Rewrite
from autostage.runtime.parallel.chunks.recomputation import Recomputation
from autostage.runtime.parallel.chunks.wire_format import WireFormat
from autostage.runtime.parallel.chunks.wiring import ChunkWiring

# These compute a new tensor as a weight's gradient. Others may pass on a view of the one that they got.
_NEW_GRADIENT = {"linear", "addmm", "mm", "matmul", "mul", "embedding", "conv2d", "layer_norm", "batch_norm"}


@dataclass(frozen=True)
class MicroBatchSizes:
    """A micro-batch's sizes, in a form that torch's argument flattening leaves alone."""

    values: SizeValues


class ChunkModule(nn.Module):
    """Runs one chunk's ops under autocast, in segments if its activations are recomputed."""

    def __init__(
        self,
        wiring: ChunkWiring,
        index: int,
        device: torch.device,
        precision: Precision,
        rewrites: Sequence[Rewrite] = (),
        segment_cuts: Sequence[int] = (),
        speedup: Speedup | None = None,
        recomputation: Recomputation | None = None,
    ) -> None:
        """`segment_cuts` divide the chunk into segments; see `segment_starts`."""
        super().__init__()
        dataflow, span, program = wiring.dataflow, wiring.spans[index], wiring.dataflow.program
        self._incoming = WireFormat(dataflow, wiring.inputs[index], is_batch=index == 0)
        self._sent = len(wiring.outputs[index]) - len(wiring.terms[index])
        self._outgoing = WireFormat(dataflow, wiring.outputs[index][: self._sent])
        self._autocast = partial(autocast, precision, device.type)
        self._recomputation = recomputation
        rewrites = [*rewrites, recomputation] if recomputation else rewrites
        borders = [span.start, *segment_cuts, span.stop]
        self._starts = borders[:-1]
        self._fragments = [
            Fragment(
                dataflow,
                program.ops[max(start, len(program.inputs)) : stop],
                wiring.live(index, start),
                wiring.live(index, stop),
                device,
                rewrites,
                speedup,
            )
            for start, stop in pairwise(borders)
        ]
        self._written = {name for node, name in program.state.items() if dataflow.is_written_from(node, 0)}
        others = (op for op in program.ops[span.start : span.stop] if kind(op) not in _NEW_GRADIENT)
        reads = ((op, node) for op in others for node in op.all_input_nodes if node in program.trainable)
        self._may_share_gradient = {
            program.state[node] for op, node in reads if not dataflow.reads_copy(op, node)
        }
        self._state: Mapping[str, torch.Tensor] = {}
        self.copied_names = list(dict.fromkeys(name for f in self._fragments for name in f.copied_names))
        self.wrapped = nn.ParameterList()

    def bind(self, state: Mapping[str, torch.Tensor], wrapped: Sequence[str] = ()) -> None:
        """`state` is read at each pass. Only the `wrapped` weights are this module's parameters, for DDP."""
        self._state = state
        self._may_share_gradient.difference_update(wrapped)
        self.wrapped.extend([state[name] for name in wrapped])

    def unshare_gradients(self) -> None:
        """Clones the weight gradients that may share memory with another gradient.

        Autograd keeps a weight's first gradient as it comes, and adds later ones to it in place. That would
        corrupt a gradient which still waits to be sent, or for its W pass.
        """
        for weight in map(self._state.__getitem__, self._may_share_gradient):
            if weight.grad is not None:
                weight.grad = weight.grad.clone()

    def forward(self, *inputs: torch.Tensor, shape: MicroBatchSizes) -> tuple[torch.Tensor, ...]:
        state = self._state
        live: Sequence[torch.Tensor] = self._incoming.unpack(inputs)
        with self._autocast():
            for start, fragment in zip(self._starts, self._fragments, strict=True):
                run = partial(fragment, state, shape.values)
                if self._recomputation:
                    buffers = [state[name] for name in fragment.state_names if name in self._written]
                    live = self._recomputation.run(start, run, buffers, *live)
                else:
                    live = run(*live)
        return *self._outgoing.pack(live[: self._sent]), *live[self._sent :]

    def warm_up(self, inputs: Sequence[torch.Tensor], shape: MicroBatchSizes) -> tuple[torch.Tensor, ...]:
        """A forward pass that DDP does not see, and that leaves the buffers as they were."""
        state = self._state
        with unchanged([state[name] for name in self._written if name in state]):
            return self.forward(*inputs, shape=shape)


def segment_starts(planned: PlannedChunk, legal_cuts: Iterable[int]) -> list[int]:
    """Returns the cuts to recompute from: the plan's, or else about the square root of the layers."""
    cuts, ops = (
        [cut for cut in legal_cuts if planned.start < cut < planned.stop],
        planned.stop - planned.start,
    )
    if planned.segment_starts is not None:
        return sorted(set(cuts).intersection(planned.segment_starts))
    segments = min(len(cuts) + 1, max(2, round(math.sqrt(ops / 8))))  # A layer is a few dozen ops.
    return sorted({cuts[len(cuts) * index // segments] for index in range(1, segments)})
