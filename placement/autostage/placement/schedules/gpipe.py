"""GPipe: all forward passes, then all backward passes."""

import numpy as np

from autostage.placement.schedules.pass_order import B, F, Passes, passes_of
from autostage.placement.schedules.traits import ScheduleTraits


def _passes(stage: int, stages: int, microbatches: int, extra: int) -> Passes:
    each = np.arange(microbatches)
    return np.concatenate([passes_of(stage, F, each), passes_of(stage, B, each)])


GPIPE = ScheduleTraits(_passes, bubble=1, slack=8, can_shard=True, forwards_first=True)
