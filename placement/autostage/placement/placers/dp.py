"""The `dp` placer: contiguous chunks, cut by dynamic programming."""

from autostage.api.resources.job import JobSpec
from autostage.placement.candidates.candidate import Split
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.search.joint import JointSearch, SearchResult


class DpPlacer:
    """Returns the joint search's own best split."""

    name = "dp"

    def configs(self, spec: JobSpec, legal: list[ParallelConfig]) -> list[ParallelConfig]:
        return legal

    def splits(self, search: JointSearch, result: SearchResult, notes: list[str]) -> list[Split]:
        return [result.best]

    def bound_seconds(self, search: JointSearch, result: SearchResult, devices: int) -> float:
        return result.bound_seconds(devices)
