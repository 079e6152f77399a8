"""The cuts that a person would make: the same number of layers in each chunk."""

from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np

from autostage.placement.candidates.candidate import Candidate, Split
from autostage.placement.costs.chain import Chain
from autostage.placement.costs.segments import NUMBERED_BLOCK

_known: WeakKeyDictionary[Chain, list[int]] = WeakKeyDictionary()


def equal_layers(candidate: Candidate) -> Split | None:
    """Returns None if there are fewer layers than chunks, or if the split does not fit."""
    chain, chunks = candidate.chain, candidate.config.chunks
    starts = layer_starts(chain)
    if chunks > max(len(starts), 1):
        return None
    positions = [0, *(starts[round(chunk * len(starts) / chunks)] for chunk in range(1, chunks)), chain.atoms]
    if chunks > 1 and any(chain.working[a] >= chain.working[b] for a, b in pairwise(positions)):
        return None
    return candidate.fitted(positions)


def layer_starts(chain: Chain) -> list[int]:
    """The position before each numbered block, or failing those, before each module with weights."""
    if chain not in _known:
        blocks: dict[str, int] = {}
        modules: dict[str, int] = {}
        for index, op in enumerate(chain.graph.ops):
            if block := NUMBERED_BLOCK.match(op.module):
                blocks.setdefault(block[0], index)
            if op.parameters:
                modules.setdefault(op.module, index)
        firsts = list((blocks if len(blocks) > 1 else modules).values())
        _known[chain] = np.unique(np.searchsorted(chain.op_index, firsts, side="right") - 1).tolist()
    return _known[chain]
