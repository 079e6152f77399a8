"""What the planner gives a placer, and asks of it."""

from typing import NamedTuple, Protocol

from autostage.api.resources.job import JobSpec
from autostage.placement.search.candidate import Split
from autostage.placement.search.joint import Findings, Search
from autostage.placement.search.shapes import Shape


class Brief(NamedTuple):
    search: Search
    spec: JobSpec
    shapes: list[Shape]
    chains: Findings
    """The joint search runs first under every placer, since it finds the devices that are worth having."""
    notes: list[str]
    """For the plan. A placer adds to them."""


class Placer(Protocol):
    name: str

    def shapes(self, spec: JobSpec, legal: list[Shape]) -> list[Shape]:
        """Those to search if it is pinned. Raises a `UserError` if it goes against another pin."""

    def splits(self, brief: Brief) -> list[Split]:
        """All of them fit. There may be none."""

    def bound_seconds(self, brief: Brief, devices: int) -> float:
        """A step time that none of its splits on up to so many devices can beat."""
