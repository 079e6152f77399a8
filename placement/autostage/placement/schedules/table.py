"""The table of schedules, and the order of passes that each gives."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from autostage.api.resources.job import Schedule
from autostage.placement.schedules.gpipe import GPIPE
from autostage.placement.schedules.interleaved import INTERLEAVED
from autostage.placement.schedules.one_f_one_b import ONE_F_ONE_B
from autostage.placement.schedules.pass_order import PassOrder
from autostage.placement.schedules.traits import ScheduleTraits
from autostage.placement.schedules.zero_bubble import ZERO_BUBBLE

SCHEDULE_TRAITS: dict[Schedule, ScheduleTraits] = {
    "1f1b": ONE_F_ONE_B,
    "gpipe": GPIPE,
    "interleaved": INTERLEAVED,
    "zero-bubble": ZERO_BUBBLE,
}


def chunk_stages(schedule: Schedule, stages: int) -> list[int]:
    """The stage of each chunk."""
    return list(range(stages)) * SCHEDULE_TRAITS[schedule].chunks_per_stage


@lru_cache(maxsize=32)
def order(schedule: Schedule, stages: int, microbatches: int, slack: tuple[int, ...] = ()) -> PassOrder:
    """Returns the schedule's passes.

    For each cut, `slack` is how many more micro-batches the stages before it run ahead.
    """
    passes = SCHEDULE_TRAITS[schedule].passes
    return PassOrder([passes(stage, stages, microbatches, sum(slack[stage:])) for stage in range(stages)])


def slack_in(schedule: Schedule, actions: Sequence[Sequence[str]]) -> tuple[int, ...]:
    """The `slack` that gives these actions."""
    ahead = [next(i for i, action in enumerate(stage) if "F" not in action) for stage in actions]
    slack = tuple(max(one - following - 1, 0) for one, following in pairwise(ahead))
    return slack if any(slack) and not SCHEDULE_TRAITS[schedule].spare_microbatches else ()
