"""Carries values from chunk to chunk, and their gradients back."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import fx

from autostage.api.schedule.transfer_order import Transfer
from autostage.runtime.cuda.nccl import as_nccl_dtype
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.parallel.chunks.chunk import MicroBatchSizes
from autostage.runtime.parallel.chunks.wire_format import WireFormat
from autostage.runtime.parallel.chunks.wiring import ChunkWiring
from autostage.runtime.timing.clock import Activity

_GRADIENTS_IN_FLIGHT = 2
"""For each pair of chunks. Both ends post a transfer at the same planned moment, so older ones are done."""


class PipelineTransfers:
    """Holds each message between two chunks, from the pass that makes it until the pass that takes it.

    Between different stages, both ends must `post` it. Within a stage the reader gets the same tensor, which
    is safe because a chunk copies each input that it writes to.

    A send holds its tensors until it is waited for, so sends are waited for during the step, or memory would
    grow with the micro-batches. `plan_check` has shown that no such wait can deadlock.
    """

    def __init__(self, wiring: ChunkWiring, stage_of: Sequence[int], parallel: ParallelContext) -> None:
        self._wiring, self._stage_of, self._parallel = wiring, stage_of, parallel
        self._contents: dict[tuple[int, int], WireFormat] = {}
        self._sources: dict[int, list[int]] = defaultdict(list)
        self.readers: dict[int, list[int]] = defaultdict(list)
        """The chunks that read from each chunk, for the edges with an end on this stage."""
        dataflow = wiring.dataflow
        for (source, reader), nodes in wiring.edges.items():
            if parallel.stage in (stage_of[source], stage_of[reader]):
                self._sources[reader].append(source)
                self.readers[source].append(reader)
                self._contents[source, reader] = WireFormat(dataflow, nodes)
                needs_grad = [node for node in nodes if node in dataflow.needs_grad]
                self._contents[reader, source] = WireFormat(dataflow, needs_grad)
        self._shapes: Sequence[MicroBatchSizes] = ()
        self._messages: dict[Transfer, list[torch.Tensor]] = {}
        self._receives: dict[Transfer, list[dist.Work]] = {}
        self._sends: dict[Transfer, list[dist.Work]] = {}

    def connect(self) -> None:
        """Sends a token over each link at start-up, since NCCL allocates memory for it on first use."""
        parallel, token = self._parallel, torch.zeros(1, device=self._parallel.device)
        for sender, receiver in sorted({(self._stage_of[a], self._stage_of[b]) for a, b in self._contents}):
            if sender != parallel.stage:
                dist.recv(token, parallel.peer(stage=sender), parallel.pipeline_group)
            elif receiver != parallel.stage:
                dist.send(token, parallel.peer(stage=receiver), parallel.pipeline_group)

    @contextmanager
    def step(self, shapes: Sequence[MicroBatchSizes]) -> Iterator[None]:
        self._shapes = shapes
        yield
        for transfer in list(self._sends):
            self._finish_send(transfer)

    def post(self, transfer: Transfer) -> None:
        parallel, contents = self._parallel, self._contents.get(transfer[:2])
        if contents is None:  # A plan may list more sources than a chunk has.
            return
        if self._stage_of[transfer.sender] == parallel.stage:
            peer = parallel.peer(stage=self._stage_of[transfer.receiver])
            if transfer.sender > transfer.receiver:
                self._finish_send(transfer._replace(microbatch=transfer.microbatch - _GRADIENTS_IN_FLIGHT))
            self._sends[transfer] = _started(
                dist.isend, self._messages.pop(transfer), peer, parallel.pipeline_group
            )
        else:
            peer = parallel.peer(stage=self._stage_of[transfer.sender])
            buffers = contents.buffers(self._shapes[transfer.microbatch].values, parallel.device)
            self._messages[transfer] = buffers
            self._receives[transfer] = _started(dist.irecv, buffers, peer, parallel.pipeline_group)

    def give_outputs(self, chunk: int, microbatch: int, outputs: Sequence[torch.Tensor]) -> None:
        by_node = dict(zip(self._wiring.outputs[chunk], outputs, strict=True))
        for reader in self.readers[chunk]:
            nodes = self._contents[chunk, reader].nodes
            self._messages[Transfer(chunk, reader, microbatch)] = [by_node[node].detach() for node in nodes]

    def take_inputs(self, chunk: int, microbatch: int) -> list[torch.Tensor]:
        by_node = dict(self._take(self._sources[chunk], chunk, microbatch))
        needs_grad = self._wiring.dataflow.needs_grad
        return [by_node[node].requires_grad_(node in needs_grad) for node in self._wiring.inputs[chunk]]

    def give_gradients(self, chunk: int, microbatch: int, gradients: Sequence[torch.Tensor | None]) -> None:
        by_node = dict(zip(self._wiring.inputs[chunk], gradients, strict=True))
        values, device = self._shapes[microbatch].values, self._parallel.device
        for source in self._sources[chunk]:
            contents = self._contents[chunk, source]
            self._messages[Transfer(chunk, source, microbatch)] = [
                contents.buffer(index, values, device).zero_() if gradient is None else gradient.contiguous()
                for index, gradient in enumerate(map(by_node.get, contents.nodes))
            ]

    def take_gradients(
        self, chunk: int, microbatch: int, of_loss: torch.Tensor | None
    ) -> Sequence[torch.Tensor | None]:
        """Returns the gradient of each of the chunk's outputs, summed over the chunks that read it."""
        sums = {} if of_loss is None else {self._wiring.dataflow.program.loss: of_loss}
        for node, gradient in self._take(self.readers[chunk], chunk, microbatch):
            # Not in place: a reader on this stage may have given one tensor for two of its inputs.
            sums[node] = sums[node] + gradient if node in sums else gradient
        for reader in self.readers[chunk]:
            # Like the receive, it waits for the other stage, and is no part of this one's time.
            for work in self._sends.pop(Transfer(chunk, reader, microbatch), ()):
                work.wait()
        return list(map(sums.get, self._wiring.outputs[chunk]))

    def _finish_send(self, transfer: Transfer) -> None:
        if works := self._sends.pop(transfer, None):
            with self._parallel.clock.doing(Activity.COMMUNICATION):
                for work in works:
                    work.wait()

    def _take(
        self, senders: Iterable[int], chunk: int, microbatch: int
    ) -> Iterator[tuple[fx.Node, torch.Tensor]]:
        for sender in senders:
            transfer = Transfer(sender, chunk, microbatch)
            for work in self._receives.pop(transfer, ()):
                work.wait()
            yield from zip(self._contents[sender, chunk].nodes, self._messages.pop(transfer), strict=True)


def _started(
    operation: Callable[..., Any], tensors: Sequence[torch.Tensor], peer: int, group: dist.ProcessGroup
) -> list[dist.Work]:
    return [operation(as_nccl_dtype(tensor), peer, group) for tensor in tensors if tensor.numel()]
