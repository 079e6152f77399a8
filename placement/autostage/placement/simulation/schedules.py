"""The order of each stage's passes in one step.

No order can deadlock while sends do not block, and each chunk takes its micro-batches in rising order.
"""

import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autostage.api.resources.job import Schedule
from autostage.api.schedule.transfer_order import Pass

KINDS = "FBIW"
F, B, I, W = range(4)  # noqa: E741
_HOLDS = np.array([1, -1, 0, -1])
"""For each kind of pass, the change in the micro-batches whose activations are kept."""

Passes = NDArray[np.int64]
"""A row for each pass: its chunk, its kind's index in `KINDS`, and its micro-batch."""


def _passes(chunks: int | Passes, kind: int, microbatches: Passes) -> Passes:
    rows = np.empty((len(microbatches), 3), dtype=np.int64)
    rows[:, 0], rows[:, 1], rows[:, 2] = chunks, kind, microbatches
    return rows


def _merged(*parts: tuple[Passes, Passes]) -> Passes:
    """Each part is some passes with the turn of each. Within a turn, earlier parts go first."""
    passes, turns = map(np.concatenate, zip(*parts, strict=True))
    return passes[np.argsort(turns, kind="stable")]


def _gpipe(stage: int, stages: int, microbatches: int, extra: int) -> Passes:
    each = np.arange(microbatches)
    return np.concatenate([_passes(stage, F, each), _passes(stage, B, each)])


def _one_forward_one_backward(stage: int, stages: int, microbatches: int, extra: int) -> Passes:
    each, ahead = np.arange(microbatches), stages - stage - 1 + extra
    return _merged((_passes(stage, F, each), each), (_passes(stage, B, each), each + ahead))


def _interleaved(stage: int, stages: int, microbatches: int, extra: int) -> Passes:
    """In rounds of `stages` micro-batches, each through one of the stage's chunks and then the other."""
    turns = np.arange(-(-microbatches // stages) * 2 * stages)
    second, each = turns // stages % 2, turns // (2 * stages) * stages + turns % stages
    padded = _merged(
        (_passes(stage + stages * second, F, each), turns),
        (_passes(stage + stages * (1 - second), B, each), turns + 2 * (stages - stage - 1) + stages),
    )
    # The pattern needs whole rounds. Dropping the padding adds no wait.
    return padded[padded[:, 2] < microbatches]


def _zero_bubble(stage: int, stages: int, microbatches: int, extra: int) -> Passes:
    if stage == 0:
        return _one_forward_one_backward(stage, stages, microbatches, extra)
    each, ahead = np.arange(microbatches), stages - stage - 1 + extra
    # Lagging by `stage` fills the wait at the end and keeps no more activations than stage 0 does.
    return _merged(
        (_passes(stage, F, each), each),
        (_passes(stage, I, each), each + ahead),
        (_passes(stage, W, each), each + ahead + stage),
    )


class Traits(NamedTuple):
    passes: Callable[[int, int, int, int], Passes]
    """From the stage, the stages, the micro-batches and the extra forward passes to begin with."""
    chunks_per_stage: int
    bubble: float
    """Idle time at best, relative to 1F1B's."""
    slack: int
    """About how many spare micro-batches hide each cut's transfers. At 0, `order` can add some."""
    shards: bool
    splits_backward: bool = False


TRAITS: dict[Schedule, Traits] = {
    "1f1b": Traits(_one_forward_one_backward, 1, bubble=1, slack=0, shards=True),
    "gpipe": Traits(_gpipe, 1, bubble=1, slack=8, shards=True),
    "interleaved": Traits(_interleaved, 2, bubble=1 / 2, slack=1, shards=False),
    "zero-bubble": Traits(_zero_bubble, 1, bubble=1 / 3, slack=0, shards=False, splits_backward=True),
}


def chunk_stages(schedule: Schedule, stages: int) -> list[int]:
    """The stage of each chunk."""
    return list(range(stages)) * TRAITS[schedule].chunks_per_stage


class Order:
    def __init__(self, stages: Sequence[Passes]) -> None:
        self._stages = stages
        self.passes: Passes = np.concatenate(stages)
        """Of one stage after the other."""
        self.first_pass = np.cumsum([0, *map(len, stages)])
        """Where each stage begins in `passes`, and where the last ends."""

    @classmethod
    def of_actions(cls, actions: Sequence[Sequence[str]]) -> "Order":
        """The inverse of `actions`."""
        parts = ([re.split(r"(\D)", action) for action in stage] for stage in actions)
        return cls([np.array([(int(c), KINDS.index(k), int(m)) for c, k, m in stage]) for stage in parts])

    @cached_property
    def stage_of(self) -> tuple[int, ...]:
        """For each chunk."""
        stages = np.zeros(self.passes[:, 0].max() + 1, dtype=np.int64)
        stages[self.passes[:, 0]] = np.repeat(np.arange(len(self._stages)), np.diff(self.first_pass))
        return tuple(stages.tolist())

    def most_held(self, stage: int, amounts: Sequence[float]) -> float:
        """At any one time, if each chunk holds its amount for each micro-batch that is under way."""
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


@lru_cache(maxsize=32)
def order(schedule: Schedule, stages: int, microbatches: int, slack: tuple[int, ...] = ()) -> Order:
    """For each cut, `slack` is how many more micro-batches the stages before it run ahead."""
    passes = TRAITS[schedule].passes
    return Order([passes(stage, stages, microbatches, sum(slack[stage:])) for stage in range(stages)])


def slack_in(schedule: Schedule, actions: Sequence[Sequence[str]]) -> tuple[int, ...]:
    """The `slack` that gives these actions."""
    ahead = [next(i for i, action in enumerate(stage) if "F" not in action) for stage in actions]
    slack = tuple(max(one - following - 1, 0) for one, following in pairwise(ahead))
    return slack if any(slack) and not TRAITS[schedule].slack else ()
