"""Divides a graph into segments: the units that are recomputed, and whose sharded weights are gathered."""

import re
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from autostage.api.documents.graph import Graph
from autostage.placement.costs.ranges import running_total

Cuts = NDArray[np.intp]
"""Indices of ops before which the graph can be cut, in rising order."""

NUMBERED_BLOCK = re.compile(r"(.*?\.)??\d+(?=\.|$)")
"""Matches the path of the outermost member of a list of modules."""

_SURVEYED_STRETCHES = 8
_TOLERANCE = 1.5
"""Layers are the segments unless recomputing them takes this many times the least memory."""
_LARGE_WEIGHT_BYTES = 2**28
"""Weights are gathered and held a segment at a time, so one that has more is divided where it can be."""


def segment_starts(
    graph: Graph, cuts: Cuts, saved: NDArray[np.float64], live: NDArray[np.float64]
) -> list[int]:
    """Returns the first op of each segment but the first.

    `saved` has the bytes that each op saves, and `live` those of the values that are live after it.
    """
    if not len(cuts):
        return []
    weights = [sum(graph.parameters[index].size_bytes for index in op.parameters) for op in graph.ops]
    saved_before, weights_before, widths = running_total(saved), running_total(np.array(weights)), live + 1

    def memory(starts: Cuts) -> float:
        largest = np.diff(saved_before[[0, *starts, -1]]).max()
        return float(widths[starts - 1].sum() + largest)

    layers, leanest = _layer_borders(graph, cuts), _square_root_rule(cuts, widths, saved_before)
    if len(layers) > 1 and memory(layers) <= _TOLERANCE * memory(leanest):
        return layers.tolist()
    starts = set(leanest.tolist())
    for first, stop in pairwise([0, *leanest, len(graph.ops)]):
        if (size := weights_before[stop] - weights_before[first]) <= _LARGE_WEIGHT_BYTES:
            continue
        if len(layers) > 1:
            starts.update(layers[(first < layers) & (layers < stop)].tolist())
            continue
        inner = cuts[(first < cuts) & (cuts < stop)]
        progress = (weights_before[inner] - weights_before[first]) / size
        divides = (progress > 0) & (progress < 1)
        count = int(np.ceil(size / _LARGE_WEIGHT_BYTES))
        starts.update(_narrowest(inner[divides], widths, progress[divides], count).tolist())
    return sorted(starts)


def _layer_borders(graph: Graph, cuts: Cuts) -> Cuts:
    """Returns the cuts before each numbered block with weights, and before the weights that follow one."""
    matches = {module: NUMBERED_BLOCK.match(module) for module in {op.module for op in graph.ops}}
    blocks = [(match := matches[op.module]) and match[0] for op in graph.ops]
    borders, ended = [], 0
    present: str | None = ""  # None stands for the weights outside of any block.
    for index, (op, block) in enumerate(zip(graph.ops, blocks, strict=True)):
        if op.parameters and block != present:
            if present != "":
                borders.append(blocks.index(block, ended) if block else ended)
            present = block
        if block == present or op.parameters:
            ended = index + 1
    return np.unique(cuts[np.minimum(np.searchsorted(cuts, borders), len(cuts) - 1)])


def _square_root_rule(cuts: Cuts, widths: NDArray[np.float64], saved_before: NDArray[np.float64]) -> Cuts:
    """Returns cuts between stretches of equal memory, so many that the borders take as much as one."""
    if not (total := saved_before[-1]):
        return cuts[:0]
    progress = saved_before[cuts] / total
    if not len(surveyed := _narrowest(cuts, widths, progress, _SURVEYED_STRETCHES)):
        return cuts[:0]
    typical = np.median(widths[surveyed - 1])
    count = max(round(np.sqrt(total / typical)), 2)
    chosen = _narrowest(cuts, widths, progress, count)
    return chosen[widths[chosen - 1] <= max(total / count / 2, 2 * typical)]


def _narrowest(cuts: Cuts, widths: NDArray[np.float64], progress: NDArray[np.float64], count: int) -> Cuts:
    """Returns the narrowest cut near each border between `count` equal stretches of `progress`."""
    stretch = np.round(progress * count)
    ranked = np.lexsort((widths[cuts - 1] * (1 + abs(progress * count - stretch) / 10), stretch))
    best = ranked[np.unique(stretch[ranked], return_index=True)[1]]
    return cuts[best[(stretch[best] > 0) & (stretch[best] < count)]]
