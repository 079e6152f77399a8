"""1F1B: once the pipeline is full, each stage alternates one forward and one backward pass."""

import numpy as np

from autostage.placement.schedules.pass_order import B, F, Passes, merged_by_turn, passes_of
from autostage.placement.schedules.traits import ScheduleTraits


def _passes(stage: int, stages: int, microbatches: int, slack: int) -> Passes:
    each, ahead = np.arange(microbatches), stages - stage - 1 + slack
    return merged_by_turn((passes_of(stage, F, each), each), (passes_of(stage, B, each), each + ahead))


ONE_F_ONE_B = ScheduleTraits(_passes, bubble=1, spare_microbatches=0, can_shard=True, typical_in_flight=0.4)
