"""The weights that a stage's chunks read during one step."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from autostage.runtime.capture.program import Program
from autostage.runtime.parallel.chunks.chunk import ChunkModule
from autostage.runtime.parallel.chunks.weight_copies import WeightCopies


class StageWeights:
    """The table from which chunks read weights: the held ones, and in a step their bf16 copies."""

    def __init__(self, held: Mapping[str, torch.Tensor], copies: WeightCopies) -> None:
        self._held, self._copies = held, copies
        self.state = dict(held)
        """What the chunks are bound to."""

    @contextmanager
    def step(self) -> Iterator[None]:
        """Copies the weights for one step, and frees the copies before the update."""
        self.state.update(self._copies.make(self.state))
        yield
        self.state.clear()
        self.state.update(self._held)

    def warming_up(self) -> AbstractContextManager[None]:
        """Like `step`, for forward passes alone."""
        return self.step()

    def evaluating(self, chunks: Mapping[int, ChunkModule]) -> AbstractContextManager[None]:
        """Binds the chunks of an evaluation, whose passes are to run inside the block."""
        for chunk in chunks.values():
            chunk.bind(self._held)
        return nullcontext()

    def evaluation_cuts(self, program: Program, span: range, possible: Iterable[int]) -> list[int]:
        """Returns those of the `possible` cuts at which a chunk of an evaluation needs a new segment."""
        return []
