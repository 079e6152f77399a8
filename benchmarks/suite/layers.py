"""Cuts that give every chunk the same number of the model's repeated layers."""

import re
from itertools import accumulate

import numpy as np

from autostage.api.documents.graph import Graph
from autostage.placement.costs.chain import Chain

_LAYER = re.compile(r".*?\b(layers?|blocks?|h)\.\d+")


def layer_starts(graph: Graph) -> list[int]:
    """The first op of each layer."""
    starts: dict[str, int] = {}
    for index, op in enumerate(graph.ops):
        if layer := _LAYER.match(op.module):
            starts.setdefault(layer[0], index)
    return list(starts.values())


def equal_cuts(chain: Chain, starts: list[int], chunks: int) -> list[int] | None:
    """Op indices, or None if there are too few layers.

    Layers that are left over go to the inner chunks first, since the ends hold the embedding and the head.
    """
    each, left_over = divmod(len(starts), chunks)
    if not each and chunks > 1:
        return None
    counts = [each + (0 < chunk <= left_over) for chunk in range(chunks)]
    if counts[-1] > each:
        counts[0], counts[-1] = counts[-1], counts[0]
    legal = chain.op_index[1:-1]
    cuts = [int(legal[np.abs(legal - starts[layer]).argmin()]) for layer in accumulate(counts[:-1])]
    return cuts if len(set(cuts)) == len(cuts) else None
