"""What the planner gives a placer, and asks of it."""

from typing import NamedTuple, Protocol

from autostage.api.resources.job import JobSpec
from autostage.placement.candidates.candidate import Split
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.search.joint import JointSearch, SearchResult


class PlacerInput(NamedTuple):
    """The job and the joint search's result, from which every placer starts."""

    search: JointSearch
    spec: JobSpec
    configs: list[ParallelConfig]
    result: SearchResult
    """The joint search runs first under every placer, since it finds the devices that are worth having."""
    notes: list[str]
    """Notes for the plan, to which a placer may add."""


class Placer(Protocol):
    """A search for splits, which `parallelism.placer` can name."""

    name: str

    def configs(self, spec: JobSpec, legal: list[ParallelConfig]) -> list[ParallelConfig]:
        """Returns the configs to search if this placer is pinned.

        Raises `UserError` if another pin conflicts.
        """

    def splits(self, inputs: PlacerInput) -> list[Split]:
        """Returns its best splits, all of which fit. There may be none."""

    def bound_seconds(self, inputs: PlacerInput, devices: int) -> float:
        """A step time that none of its splits on up to so many devices can beat."""
