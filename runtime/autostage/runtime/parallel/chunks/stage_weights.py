"""The weights that a stage's chunks read during one step."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch

from autostage.runtime.parallel.chunks.sharded_stage import ShardedStage
from autostage.runtime.parallel.chunks.weight_copies import WeightCopies


class StageWeights:
    """The table from which chunks read weights: the held ones, and in a step the gathered and bf16 ones."""

    def __init__(
        self,
        held: Mapping[str, torch.Tensor],
        copies: WeightCopies,
        sharded: ShardedStage | None = None,
        gathered_in_bf16: Collection[str] = (),
    ) -> None:
        self._held, self._copies, self._sharded, self._in_bf16 = held, copies, sharded, gathered_in_bf16
        self.state = dict(held)
        """What the chunks are bound to."""

    @contextmanager
    def step(self, reduces: bool = True) -> Iterator[None]:
        """Gathers and copies the weights for one step, and frees them before the update."""
        state, sharded = self.state, self._sharded
        state.update(sharded.gather(self._in_bf16) if sharded else {})
        state.update(self._copies.make(state))
        yield
        gradients = sharded.gradients_in(state) if sharded else {}
        state.clear()
        state.update(self._held)
        if sharded and reduces:
            sharded.reduce(gradients)

    def for_evaluation(self, in_bf16: Collection[str]) -> dict[str, torch.Tensor]:
        return {**self._held, **(self._sharded.gather(in_bf16) if self._sharded else {})}
