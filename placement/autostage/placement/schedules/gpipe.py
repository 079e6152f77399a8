"""GPipe: all forward passes, then all backward passes. It is also the example to copy for a new schedule.

An order must not deadlock while sends do not block, and each chunk must take its micro-batches in rising
order. The tests check both for every schedule. Chunks go to the stages round-robin; another layout, such as
a V, would also change `chunk_stages` in `table.py`.
"""

import numpy as np

from autostage.placement.schedules.pass_order import B, F, Passes, passes_of
from autostage.placement.schedules.traits import ScheduleTraits


def _passes(stage: int, stages: int, microbatches: int, slack: int) -> Passes:
    """Returns one stage's passes in the order in which it runs them, as rows of chunk, kind and micro-batch.

    A stage's first chunk has the stage's index, and its next is `stages` higher. `slack` asks for so many
    more forward passes before the first backward pass; here they all come first anyway.
    """
    each = np.arange(microbatches)
    return np.concatenate([passes_of(stage, F, each), passes_of(stage, B, each)])


GPIPE = ScheduleTraits(
    _passes,
    bubble=1,  # It idles as long as 1F1B.
    spare_microbatches=8,  # About so many are ready to run during a transfer. At 0, the search adds slack.
    can_shard=True,  # As in the API's `SHARDABLE_SCHEDULES`.
    # The rest are optional.
    forwards_first=True,  # Every micro-batch is in flight at once.
    chunks_per_stage=1,
    splits_backward=False,  # True for passes I and W in place of B, as in `SPLIT_BACKWARD_SCHEDULES`.
    typical_in_flight=1.0,  # A typical stage holds as many micro-batches as the first.
)
