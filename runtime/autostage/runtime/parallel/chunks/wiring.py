"""Which values go from which chunk to which."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import fx

from autostage.api.documents.plan import Plan
from autostage.api.schedule.transfer_order import refusal, sources_of
from autostage.runtime.capture.analysis.dataflow import Dataflow


def wire(dataflow: Dataflow, plan: Plan) -> "ChunkWiring":
    """Returns the plan's wiring. It raises if a chunk reads from one that the plan does not wait for."""
    if plan.chunks[-1].stop != len(dataflow.program.ops):
        raise refusal(f"its chunks do not end with the last of the model's {len(dataflow.program.ops)} ops")
    wiring = ChunkWiring(dataflow, [0, *(chunk.stop for chunk in plan.chunks)], plan.branched)
    listed = {(source.chunk, reader) for reader, own in enumerate(sources_of(plan)) for source in own}
    for (source, reader), nodes in wiring.edges.items():
        if (source, reader) not in listed:
            raise refusal(
                f"chunk {reader} reads {nodes[0].name} from chunk {source}, which is not among its sources"
            )
    return wiring


class ChunkWiring:
    """The inputs and outputs of each chunk, and the values on each edge between two chunks."""

    def __init__(self, dataflow: Dataflow, borders: Sequence[int], branched: bool) -> None:
        """`borders` has each chunk's first op, and then the end of the last.

        If `branched`, a value goes straight to its reader. Otherwise every chunk between passes it on.
        """
        self.dataflow, program = dataflow, dataflow.program
        self.spans = [range(*pair) for pair in pairwise(borders)]
        self.edges: dict[tuple[int, int], list[fx.Node]] = defaultdict(list)
        """By source and reader."""
        if branched:
            self.loss_chunk = self._connect(borders)
        else:
            self.loss_chunk = len(self.spans) - 1
            self.edges.update({(index, index + 1): program.live(c) for index, c in enumerate(borders[1:-1])})
        self.inputs: list[list[fx.Node]] = [list(program.inputs), *([] for _ in self.spans[1:])]
        outputs: list[list[fx.Node]] = [[] for _ in self.spans]
        outputs[self.loss_chunk].append(program.loss)
        for (source, reader), nodes in self.edges.items():
            self.inputs[reader] += nodes
            outputs[source] += nodes
        terms = program.values.outputs
        self.terms = [[at for at, op in enumerate(terms) if program.index[op] in span] for span in self.spans]
        """The terms of the named values that each chunk computes."""
        for nodes, own in zip(outputs, self.terms, strict=True):
            nodes += [terms[at] for at in own]
        self.outputs = [list(dict.fromkeys(nodes)) for nodes in outputs]
        """Each chunk's outputs. The loss comes first in its chunk, and the terms come last."""

    def terms_in(self, chunk: int, outputs: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        return dict(zip(reversed(self.terms[chunk]), reversed(outputs), strict=False))

    def live(self, chunk: int, cut: int) -> list[fx.Node]:
        """The values that a chunk has at a cut within it, or at either end, and still needs."""
        span, ops = self.spans[chunk], self.dataflow.program.ops
        if cut in (span.start, span.stop):
            return self.outputs[chunk] if cut == span.stop else self.inputs[chunk]
        needed = {*self.outputs[chunk], *(node for op in ops[cut : span.stop] for node in op.all_input_nodes)}
        return [node for node in dict.fromkeys(self.inputs[chunk] + ops[span.start : cut]) if node in needed]

    def _connect(self, borders: Sequence[int]) -> int:
        """Adds the edges from each value's holder to its readers. Returns the chunk that holds the loss."""
        program, holder = self.dataflow.program, dict[fx.Node, int]()
        taken: set[tuple[fx.Node, int]] = set()
        for index, op in enumerate(program.ops):
            chunk = bisect_right(borders, index) - 1
            for node in op.all_input_nodes:
                if holder.get(node, chunk) != chunk and (node, chunk) not in taken:
                    taken.add((node, chunk))
                    self.edges[holder[node], chunk].append(node)
            holder.update(dict.fromkeys([op, *self.dataflow.overwrites[index]], chunk))
        return holder[program.loss]
