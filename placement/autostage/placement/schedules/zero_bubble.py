"""Zero bubble: 1F1B in which the weights' gradients are put off until the stage would be idle."""

import numpy as np

from autostage.placement.schedules.one_f_one_b import ONE_F_ONE_B
from autostage.placement.schedules.pass_order import F, I, Passes, W, merged_by_turn, passes_of
from autostage.placement.schedules.traits import ScheduleTraits


def _passes(stage: int, stages: int, microbatches: int, slack: int) -> Passes:
    if stage == 0:
        return ONE_F_ONE_B.passes(stage, stages, microbatches, slack)
    each, ahead = np.arange(microbatches), stages - stage - 1 + slack
    # Lagging by `stage` fills the wait at the end and keeps no more activations than stage 0 does.
    return merged_by_turn(
        (passes_of(stage, F, each), each),
        (passes_of(stage, I, each), each + ahead),
        (passes_of(stage, W, each), each + ahead + stage),
    )


ZERO_BUBBLE = ScheduleTraits(
    _passes, bubble=1 / 3, spare_microbatches=0, can_shard=False, splits_backward=True
)
