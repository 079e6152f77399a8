"""The `dp` placer: contiguous chunks, cut by dynamic programming."""

from autostage.api.resources.job import JobSpec
from autostage.placement.candidates.candidate import Split
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.placers.interface import PlacerInput


class DpPlacer:
    """Returns the joint search's own best split."""

    name = "dp"

    def configs(self, spec: JobSpec, legal: list[ParallelConfig]) -> list[ParallelConfig]:
        return legal

    def splits(self, inputs: PlacerInput) -> list[Split]:
        return [inputs.result.best]

    def bound_seconds(self, inputs: PlacerInput, devices: int) -> float:
        return inputs.result.bound_seconds(devices)
