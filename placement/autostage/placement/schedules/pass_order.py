"""The passes of one step as arrays, and the activations that their order keeps alive."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from autostage.api.schedule.transfer_order import Pass

KINDS = "FBIW"
F, B, I, W = range(4)  # noqa: E741
_HOLDS = np.array([1, -1, 0, -1])
"""For each kind of pass, the change in the micro-batches whose activations are kept."""

Passes = NDArray[np.int64]
"""A row for each pass: its chunk, its kind's index in `KINDS`, and its micro-batch."""


def passes_of(chunks: int | Passes, kind: int, microbatches: Passes) -> Passes:
    rows = np.empty((len(microbatches), 3), dtype=np.int64)
    rows[:, 0], rows[:, 1], rows[:, 2] = chunks, kind, microbatches
    return rows


def merged_by_turn(*parts: tuple[Passes, Passes]) -> Passes:
    """Merges pairs of passes and their turns into one order. Within a turn, earlier pairs go first."""
    passes, turns = map(np.concatenate, zip(*parts, strict=True))
    return passes[np.argsort(turns, kind="stable")]


class PassOrder:
    """The passes of every stage in one step, in the order in which each stage runs them."""

    def __init__(self, stages: Sequence[Passes]) -> None:
        self._stages = stages
        self.passes: Passes = np.concatenate(stages)
        """Of one stage after the other."""
        self.first_pass = np.cumsum([0, *map(len, stages)])
        """Where each stage begins in `passes`, and where the last ends."""

    @classmethod
    def of_actions(cls, actions: Sequence[Sequence[str]]) -> "PassOrder":
        """The inverse of `actions`."""
        parts = ([re.split(r"(\D)", action) for action in stage] for stage in actions)
        return cls([np.array([(int(c), KINDS.index(k), int(m)) for c, k, m in stage]) for stage in parts])

    @cached_property
    def stage_of(self) -> tuple[int, ...]:
        """The stage of each chunk."""
        stages = np.zeros(self.passes[:, 0].max() + 1, dtype=np.int64)
        stages[self.passes[:, 0]] = np.repeat(np.arange(len(self._stages)), np.diff(self.first_pass))
        return tuple(stages.tolist())

    def most_held(self, stage: int, amounts: Sequence[float]) -> float:
        """Returns a stage's peak memory, if each chunk holds its amount for each micro-batch in flight."""
        chunks, kinds, _ = self._stages[stage].T
        return float((_HOLDS[kinds] * np.array(amounts)[chunks]).cumsum().max())

    @cached_property
    def in_flight(self) -> list[int]:
        """For each chunk, the most micro-batches whose activations it holds at once."""
        most = {}
        for chunks, kinds, _ in (passes.T for passes in self._stages):
            change = _HOLDS[kinds]
            for chunk in set(chunks.tolist()):
                most[chunk] = int(change[chunks == chunk].cumsum().max())
        return [most[chunk] for chunk in sorted(most)]

    @cached_property
    def early(self) -> list[int]:
        """For each chunk of a chain, the most micro-batches that may arrive beyond those in flight."""
        return [0, *(max(before - own, 0) for before, own in pairwise(self.in_flight))]

    @property
    def of_stages(self) -> list[list[Pass]]:
        return [
            [Pass(c, KINDS[kind], batch) for c, kind, batch in passes.tolist()] for passes in self._stages
        ]

    @property
    def actions(self) -> list[list[str]]:
        """Each stage's `Stage.actions`."""
        return [[str(one) for one in passes] for passes in self.of_stages]
