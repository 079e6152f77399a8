"""A run of a program's ops between two cuts, as a module."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import fx, nn

from autostage.api.documents.plan import Chunk as PlannedChunk
from autostage.api.resources.job import Precision
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.export.exporter import autocast
from autostage.runtime.capture.fused_op import traits_of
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


class SegmentReads(NamedTuple):
    """The names of the weights and buffers that a segment reads."""

    plain: Sequence[str]
    copied: Sequence[str]
    """Those that it reads in bf16. One may be in both lists."""
    trained: set[str]
    """Those that its backward pass gives a gradient."""
    has_backward: bool

    @property
    def names(self) -> list[str]:
        return [*self.plain, *self.copied]


class WeightSource(Protocol):
    """Provides weights that have memory only while a segment needs them."""

    def enter(self, index: int) -> Mapping[str, torch.Tensor]:
        """Returns what a segment's forward pass is to read in place of the chunk's state."""

    def border(self, index: int, values: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Returns a segment's differentiable results, in a form whose backward pass provides them again."""

    def accumulating(self) -> Iterable[tuple[str, torch.Tensor]]:
        """Returns the tensors that take gradients in place of the chunk's state."""


class _SegmentEnd(NamedTuple):
    """Positions among a segment's results."""

    differentiable: list[int]
    views_of_weights: list[int]


class ChunkModule(nn.Module):
    """Runs one chunk's ops under autocast, in segments if it is recomputed or its weights are sharded."""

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
        rewrites = [*rewrites, recomputation] if recomputation else rewrites
        borders = [span.start, *segment_cuts, span.stop]
        speedups = [recomputation.around(at, speedup) if recomputation else speedup for at in borders[:-1]]
        live = [wiring.live(index, border) for border in borders]
        ops = [program.ops[max(start, len(program.inputs)) : stop] for start, stop in pairwise(borders)]
        self._fragments = [
            Fragment(dataflow, own, inputs, outputs, device, rewrites, faster)
            for own, (inputs, outputs), faster in zip(ops, pairwise(live), speedups, strict=True)
        ]
        self.reads = [_reads_of(dataflow, *pair) for pair in zip(ops, self._fragments, strict=True)]
        self._ends = [_end_with(dataflow, outputs) for outputs in live[1:]]
        self._written = {name for node, name in program.state.items() if dataflow.is_written_from(node, 0)}
        others = (op for op in program.ops[span.start : span.stop] if not _makes_new_gradients(op))
        reads = ((op, node) for op in others for node in op.all_input_nodes if node in program.trainable)
        self._may_share_gradient = {
            program.state[node] for op, node in reads if not dataflow.reads_copy(op, node)
        }
        self._state: Mapping[str, torch.Tensor] = {}
        self._source: WeightSource | None = None
        self.copied_names = list(dict.fromkeys(name for f in self._fragments for name in f.copied_names))
        self.wrapped = nn.ParameterList()

    def bind(
        self,
        state: Mapping[str, torch.Tensor],
        wrapped: Sequence[str] = (),
        source: WeightSource | None = None,
    ) -> None:
        """`state` is read at each pass. Only the `wrapped` weights are this module's parameters, for DDP."""
        self._state, self._source = state, source
        self._may_share_gradient.difference_update(wrapped)
        self.wrapped.extend([state[name] for name in wrapped])

    def unshare_gradients(self) -> None:
        """Clones the weight gradients that may share memory with another gradient.

        Autograd keeps a weight's first gradient as it comes, and adds later ones to it in place. That would
        corrupt a gradient which still waits to be sent, or for its W pass.
        """
        provided = dict(self._source.accumulating()) if self._source else {}
        for weight in (provided.get(name, self._state[name]) for name in self._may_share_gradient):
            if weight.grad is not None:
                weight.grad = weight.grad.clone()

    def forward(self, *inputs: torch.Tensor, shape: MicroBatchSizes) -> tuple[torch.Tensor, ...]:
        source = self._source
        live: Sequence[torch.Tensor] = self._incoming.unpack(inputs)
        with self._autocast():
            for index, fragment in enumerate(self._fragments):
                state: Mapping[str, torch.Tensor] = self._state
                if source:
                    state = ChainMap(source.enter(index), state)  # type: ignore[arg-type]
                live = fragment(state, shape.values, *live)
                if source:
                    live = self._past_border(source, index, list(live))
        return *self._outgoing.pack(live[: self._sent]), *live[self._sent :]

    def _past_border(self, source: WeightSource, index: int, live: list[torch.Tensor]) -> list[torch.Tensor]:
        end = self._ends[index]
        for at in end.views_of_weights:  # They would lose their memory with the weight.
            live[at] = live[at].clone()
        positions = [at for at in end.differentiable if live[at].requires_grad]
        if positions and index + 1 < len(self._ends):
            for at, value in zip(
                positions, source.border(index, [live[at] for at in positions]), strict=True
            ):
                live[at] = value
        return live

    def warm_up(self, inputs: Sequence[torch.Tensor], shape: MicroBatchSizes) -> tuple[torch.Tensor, ...]:
        """A forward pass that DDP does not see, and that leaves the buffers as they were."""
        state = self._state
        with unchanged([state[name] for name in self._written if name in state]):
            return self.forward(*inputs, shape=shape)


def _makes_new_gradients(op: fx.Node) -> bool:
    return kind(op) in _NEW_GRADIENT or traits_of(op.target) is not None


def _reads_of(dataflow: Dataflow, ops: Sequence[fx.Node], fragment: Fragment) -> SegmentReads:
    state, backward = dataflow.program.state, [op for op in ops if op in dataflow.needs_grad]
    read = {node for op in backward for node in op.all_input_nodes if node in state}
    trained = {state[node] for node in read & dataflow.needs_grad}
    return SegmentReads(fragment.state_names, fragment.copied_names, trained, bool(backward))


def _end_with(dataflow: Dataflow, results: Sequence[fx.Node]) -> _SegmentEnd:
    return _SegmentEnd(
        [at for at, node in enumerate(results) if node in dataflow.needs_grad],
        [at for at, node in enumerate(results) if is_view_of_weight(dataflow, node)],
    )


def is_view_of_weight(dataflow: Dataflow, node: fx.Node) -> bool:
    """Whether the value may share memory with a weight, or with a buffer that nothing writes to."""
    members = dataflow.members[dataflow.aliases.group(node)]
    return any(other in dataflow.program.state for other in members) and not dataflow.is_written_from(node, 0)


def segment_starts(planned: PlannedChunk, legal_cuts: Iterable[int]) -> list[int]:
    """Returns those of the plan's cuts between segments that are legal here."""
    starts = set(planned.segment_starts or ()).intersection(legal_cuts)
    return sorted(cut for cut in starts if planned.start < cut < planned.stop)
