"""Limits a search by its work, which gives the same plan on every machine, and as a backstop by time."""

import math
import time
from dataclasses import dataclass


@dataclass
class Deadline:
    """A time limit that remembers whether it ever stopped a search."""

    at: float = math.inf
    """A reading of `time.monotonic`."""
    was_hit: bool = False

    def has_passed(self) -> bool:
        self.was_hit = self.was_hit or time.monotonic() > self.at
        return self.was_hit


@dataclass
class Budget:
    """The work that a search may still do."""

    effort: float
    """The work left, in about microseconds of one core."""
    deadline: Deadline

    def spend(self, effort: float) -> None:
        self.effort -= effort

    @property
    def is_spent(self) -> bool:
        return self.effort <= 0 or self.deadline.has_passed()


class PacedBudget:
    """A budget that reports the fraction spent, for a search that plans to use all of it."""

    def __init__(self, seconds: float, deadline: Deadline) -> None:
        self.seconds, self._budget = seconds, Budget(seconds * 1e6, deadline)

    def spend(self, effort: float) -> None:
        self._budget.spend(effort)

    @property
    def part_spent(self) -> float:
        return 1.0 if self._budget.is_spent else 1 - self._budget.effort / (self.seconds * 1e6)
