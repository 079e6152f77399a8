"""Interleaved 1F1B: each stage holds two chunks, which halves the idle time."""

import numpy as np

from autostage.placement.schedules.pass_order import B, F, Passes, merged_by_turn, passes_of
from autostage.placement.schedules.traits import ScheduleTraits


def _passes(stage: int, stages: int, microbatches: int, slack: int) -> Passes:
    """In rounds of `stages` micro-batches, each through one of the stage's chunks and then the other."""
    turns = np.arange(-(-microbatches // stages) * 2 * stages)
    second, each = turns // stages % 2, turns // (2 * stages) * stages + turns % stages
    padded = merged_by_turn(
        (passes_of(stage + stages * second, F, each), turns),
        (passes_of(stage + stages * (1 - second), B, each), turns + 2 * (stages - stage - 1) + stages),
    )
    # The pattern needs whole rounds. Dropping the padding adds no wait.
    return padded[padded[:, 2] < microbatches]


INTERLEAVED = ScheduleTraits(_passes, bubble=1 / 2, spare_microbatches=1, can_shard=False, chunks_per_stage=2)
