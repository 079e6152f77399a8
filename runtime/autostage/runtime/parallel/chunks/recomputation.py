"""Runs a chunk's segments so that the backward pass computes again what the plan does not keep."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from autostage.api.documents.plan import Chunk as PlannedChunk
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.model.recompute import recomputed


class Recomputation:
    """One chunk's recomputation. It is also the last `Rewrite` of the chunk's ops."""

    def __init__(self, dataflow: Dataflow, planned: PlannedChunk, device: torch.device) -> None:
        self._device = device

    def __call__(self, op: fx.Node, copied: fx.Node) -> fx.Node:
        return copied

    def run(
        self, start: int, segment: Callable[..., Any], buffers: Sequence[torch.Tensor], *live: torch.Tensor
    ) -> Any:
        """Runs the segment whose first op is `start`. `buffers` are those that it may update."""
        if live:
            return recomputed(segment, buffers, *live)
        # torch replays random numbers only on its arguments' devices.
        return recomputed(lambda _: segment(), buffers, torch.empty(0, device=self._device))
