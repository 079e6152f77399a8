"""What the planner derives from a `ParallelDims`, so that most of it need not know which degrees exist."""

from autostage.api.dims import ParallelDims
from autostage.api.resources.job import Parallelism


def group_size(dims: ParallelDims) -> int:
    """Returns the size of a *group*: the ranks that divide the same tokens' tensor blocks.

    They exchange the most, so a mapping keeps each group inside one pod.
    """
    return dims.devices_per_stage // dims.gradient_ranks


def pinned_dims(pins: Parallelism) -> ParallelDims:
    """Returns the degrees that a job pins, with 1 for each that it leaves open."""
    return ParallelDims(*(getattr(pins, name) or 1 for name in ParallelDims._fields))


def pins_for_only(degree: str) -> dict[str, int]:
    """Returns the pins that hold every other degree at 1."""
    return {name: 1 for name in ParallelDims._fields if name != degree}
