"""An assignment of one level's vertices, with the sums that make a move quick to judge."""

import math
from typing import NamedTuple

import numpy as np

from autostage.placement.balance import moving
from autostage.placement.balance.levels import Level
from autostage.placement.dag.problem import Floats, Indices

_CALL_STEPS = 1_500
"""What the interpreter spends on calling a kernel."""
_LUCK = -np.log((np.arange(512) + 0.5) / 512)
"""Exponentially distributed, which makes `wander` follow the rule of Metropolis."""


class Strain(NamedTuple):
    """How a device's state is judged; see `moving`."""

    top_seconds: float
    sharpness: float
    """A load that is higher by `top_seconds / sharpness` counts about e times as much."""
    fine: float
    """For overfilling a device by its even share of all bytes, in units of `top_seconds`."""


class Split:
    def __init__(self, level: Level, assignment: Indices, room_bytes: Floats) -> None:
        """Changes `assignment` in place."""
        vertices, devices = level.seconds.shape
        self._level, self._room_bytes = tuple(level), room_bytes
        self._share_bytes = float(level.size_bytes.sum()) / devices or 1.0
        self.assignment, self._loads, self._held_bytes = assignment, np.zeros(devices), np.zeros(devices)
        ends_on = np.zeros((len(level.transfer_seconds), devices), np.int32)
        # How much higher each device's load is with each vertex than without it.
        burden = level.seconds.copy()
        # Vertex v is `members[its device, slot[v]]`.
        members, slot = np.empty((devices, vertices), np.int32), np.empty(vertices, np.intp)
        population = np.zeros(devices, np.intp)
        self._arrays = (assignment, self._loads, self._held_bytes, ends_on, burden, members, population, slot)
        moving.tally(math.inf, self._level, self._arrays)
        self.steps = _CALL_STEPS + int(level.first_end[-1] + vertices) * (devices + 4) // 5

    @property
    def top_seconds(self) -> float:
        return float(self._loads.max())

    @property
    def excess_bytes(self) -> float:
        return float(np.maximum(self._held_bytes - self._room_bytes, 0).sum())

    def wander(self, strain: Strain, heats: Floats, seed: int) -> None:
        self.steps += _CALL_STEPS + moving.wander(
            math.inf, self._level, self._arrays, self._room_bytes, self._shape(strain), heats, _LUCK, seed
        )

    def climb(self, strain: Strain, allowance: int, seed: int) -> None:
        vertices = len(self.assignment)
        scratch = (np.zeros(vertices, np.intp), np.empty((vertices, 2), np.intp), np.empty(len(self._loads)))
        limits = (allowance, seed)
        self.steps += _CALL_STEPS + moving.climb(
            math.inf, self._level, self._arrays, self._room_bytes, self._shape(strain), limits, scratch
        )

    def _shape(self, strain: Strain) -> tuple[float, float, float, float]:
        per_top = 1 / max(strain.top_seconds, 1e-100)
        return per_top, float(strain.sharpness), strain.fine / self._share_bytes, strain.fine / 200
