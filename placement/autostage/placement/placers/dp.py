"""Chains, cut by dynamic programming. They are what the joint search itself finds."""

from autostage.api.resources.job import JobSpec
from autostage.placement.placers.interface import Brief
from autostage.placement.search.candidate import Split
from autostage.placement.search.shapes import Shape


class Dp:
    name = "dp"

    def shapes(self, spec: JobSpec, legal: list[Shape]) -> list[Shape]:
        return legal

    def splits(self, brief: Brief) -> list[Split]:
        return [brief.chains.best]

    def bound_seconds(self, brief: Brief, devices: int) -> float:
        return brief.chains.bound_seconds(devices)
