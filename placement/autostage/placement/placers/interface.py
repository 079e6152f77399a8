"""What the planner asks of a placer."""

from typing import Protocol

from autostage.api.resources.job import JobSpec
from autostage.placement.candidates.candidate import Split
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.search.joint import JointSearch, SearchResult


class Placer(Protocol):
    """A search for splits, which `parallelism.placer` can name.

    Each starts from the result of the joint search, since that finds the devices that are worth having.
    """

    name: str

    def configs(self, spec: JobSpec, legal: list[ParallelConfig]) -> list[ParallelConfig]:
        """Returns the configs to search if this placer is pinned.

        Raises `UserError` if another pin conflicts.
        """

    def splits(self, search: JointSearch, result: SearchResult, notes: list[str]) -> list[Split]:
        """Returns its best splits, all of which fit; there may be none. It may add to the plan's `notes`."""

    def bound_seconds(self, search: JointSearch, result: SearchResult, devices: int) -> float:
        """Returns a step time that none of its splits on up to so many devices can beat."""
