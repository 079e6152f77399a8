"""The most that each stage's tensors take, found by following its passes and transfers in their order."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autostage.api.schedule.transfer_order import Pass, Transfer
from autostage.placement.costs.activations import Backward
from autostage.placement.costs.chain import Chain, Cut, Share
from autostage.placement.costs.memory import (
    GRADIENTS_UNDER_WAY,
    MARGIN,
    Weights,
    backward_of,
    waiting_gradient_bytes,
    weights_of,
)
from autostage.placement.search.shapes import Shape

Edges = Mapping[tuple[int, int], Cut]
"""What goes from a chunk to one that reads it."""


class _Passes(NamedTuple):
    """What one micro-batch takes in a chunk."""

    kept_bytes: float
    deferred_bytes: float
    forward_bytes: float
    backward_bytes: float
    first_backward_bytes: float
    """With the weights' gradients, as far as it has made them."""


def peak_bytes(
    chain: Chain,
    shape: Shape,
    shares: Mapping[int, Share],
    edges: Edges,
    handed: Edges,
    steps: Sequence[Pass | Transfer],
    recompute: bool,
) -> float:
    """Of a GPU that runs the graph. `shares` are those of its chunks, and `handed` stays within it."""
    backward = backward_of(shape, recompute)
    weights = {chunk: weights_of(chain, share, shape) for chunk, share in shares.items()}
    passes = {chunk: _passes(chain, shares[chunk], weights[chunk], backward) for chunk in shares}
    total = Weights(*map(sum, zip(*weights.values(), strict=True)))
    entering, leaving, returning = Counter[int](), Counter[int](), Counter[int]()
    for (source, reader), cut in edges.items():
        entering[reader] += cut.output_bytes
        leaving[source] += cut.output_bytes
        returning[source] += cut.gradient_bytes
    handed_back = Counter[int]()
    for (source, reader), cut in handed.items():
        leaving[source] += cut.output_bytes
        returning[source] += cut.gradient_bytes
        handed_back[reader] += cut.gradient_bytes

    level, peak = total.copy_bytes, total.update_bytes
    without_gradients, sent = set(shares), defaultdict[tuple[int, int], int](int)
    for step in steps:
        if isinstance(step, Transfer):
            sender, receiver, _ = step
            if receiver in shares and (edge := edges.get((min(sender, receiver), max(sender, receiver)))):
                level += edge.output_bytes if sender < receiver else edge.gradient_bytes
            elif edge := edges.get((receiver, sender)):
                sent[sender, receiver] += 1
                level += edge.gradient_bytes * (sent[sender, receiver] <= GRADIENTS_UNDER_WAY)
            peak = max(peak, level)
            continue
        chunk, own = step.chunk, passes[step.chunk]
        if step.kind == "F":
            peak = max(peak, level + own.forward_bytes + leaving[chunk])
            level += own.kept_bytes + leaving[chunk]
            continue
        if step.kind != "W":
            level -= own.kept_bytes
            first = chunk in without_gradients
            peak = max(peak, level + (own.first_backward_bytes if first else own.backward_bytes))
            level += (
                own.deferred_bytes + handed_back[chunk] - entering[chunk] - leaving[chunk] - returning[chunk]
            )
        if step.kind != "I":
            level += weights[chunk].gradient_bytes * (chunk in without_gradients)
            without_gradients.discard(chunk)
            peak = max(peak, level)
            level -= own.deferred_bytes
    return MARGIN * float(total.lasting_bytes + peak)


def _passes(chain: Chain, share: Share, weights: Weights, backward: Backward) -> _Passes:
    activations = chain.activations.at(share.samples, backward)
    kept, deferred, _ = activations.of(share.start, share.stop)
    forward, back = activations.at_each_op(share.start, share.stop)
    back = back + waiting_gradient_bytes(chain, share, backward)
    made = chain.activations.gradients_made(share.start, share.stop, apart=backward is Backward.SPLIT)
    first = back + np.minimum(made, weights.gradient_bytes)
    batch = chain.batch_bytes(share)
    return _Passes(kept + batch, deferred, *(batch + levels.max() for levels in (forward, back, first)))
