"""Orders several passes through one model block by block, as for DPO's policy and its reference.

In the traced order, the stages that run one pass would each hold a large share of the weights, and those
that run the next would hold them again.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby

from torch import fx, nn

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.ordering import dependencies
from autostage.runtime.capture.program import Program, module_paths
from autostage.runtime.model.blocks import find_blocks

_BEFORE, _WITHIN, _AFTER = range(3)
_Place = tuple[float, int]
"""A block's number in the order of first calls, and where an op runs relative to it."""


def interleave_passes(graph: fx.Graph, program: Program, model: nn.Module) -> None:
    """Moves the calls of each block together, as far as the ops' dependencies allow."""
    ops = [n for n in graph.nodes if n.op == "call_function" and n not in program.sizes.expressions]
    blocks, numbers = find_blocks(model), dict[str, int]()
    block_of = {
        op: numbers.setdefault(path, len(numbers))
        for op in ops
        for path in module_paths(op)
        if path in blocks
    }
    if _visits(ops, block_of) == len(numbers):
        return
    places = _places(ops, dependencies(Dataflow(replace(program, ops=ops))), block_of)
    order = sorted(ops, key=places.__getitem__)
    if _visits(order, block_of) < _visits(ops, block_of):
        for op in order:
            graph.output_node().prepend(op)


def _visits(ops: Iterable[fx.Node], block_of: Mapping[fx.Node, int]) -> int:
    return len(list(groupby(block_of[op] for op in ops if op in block_of)))


def _places(
    ops: list[fx.Node], sources: list[list[int]], block_of: Mapping[fx.Node, int]
) -> dict[fx.Node, _Place]:
    """Places each op after its `sources`, or just before its first reader if it follows from no block."""
    places: dict[int, _Place] = {}
    for index, op in enumerate(ops):
        earlier = [places[source] for source in sources[index] if source in places]
        if op in block_of:
            places[index] = max([(block_of[op], _WITHIN), *earlier])
        elif earlier:
            places[index] = max(earlier)[0], _AFTER
    first_read = [math.inf] * len(ops)
    for index in reversed(range(len(ops))):
        block, _ = places.setdefault(index, (first_read[index], _BEFORE))
        for source in sources[index]:
            first_read[source] = min(first_read[source], block)
    return {op: places[index] for index, op in enumerate(ops)}
