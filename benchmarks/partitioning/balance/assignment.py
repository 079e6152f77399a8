"""An assignment of one level's vertices, with the sums that make a move quick to judge."""

import math
from typing import NamedTuple

import numpy as np

from autostage.placement.search.reordering.dag import Floats, Indices
from benchmarks.partitioning.balance import move_kernels
from benchmarks.partitioning.balance.levels import GraphLevel

_CALL_STEPS = 1_500
"""What the interpreter spends on calling a kernel."""
_NOISE = -np.log((np.arange(512) + 0.5) / 512)
"""Exponentially distributed, which makes `anneal` follow the rule of Metropolis."""


class LoadPenalty(NamedTuple):
    """The parameters of a device's penalty; see `move_kernels`."""

    top_seconds: float
    sharpness: float
    """A load that is higher by `top_seconds / sharpness` counts about e times as much."""
    overflow_weight: float
    """For overfilling a device by its even share of all bytes, in units of `top_seconds`."""


class LevelAssignment:
    """A device for each vertex of one level, with the loads that moves keep up to date."""

    def __init__(self, level: GraphLevel, assignment: Indices, room_bytes: Floats) -> None:
        """Changes `assignment` in place."""
        vertices, devices = level.seconds.shape
        self._level, self._room_bytes = tuple(level), room_bytes
        self._share_bytes = float(level.size_bytes.sum()) / devices or 1.0
        self.assignment, self._loads, self._held_bytes = assignment, np.zeros(devices), np.zeros(devices)
        ends_on = np.zeros((len(level.transfer_seconds), devices), np.int32)
        # How much higher each device's load is with each vertex than without it.
        added_load = level.seconds.copy()
        # Vertex v is `members[its device, slot[v]]`.
        members, slot = np.empty((devices, vertices), np.int32), np.empty(vertices, np.intp)
        population = np.zeros(devices, np.intp)
        self._arrays = (
            assignment,
            self._loads,
            self._held_bytes,
            ends_on,
            added_load,
            members,
            population,
            slot,
        )
        move_kernels.tally(math.inf, self._level, self._arrays)
        self.steps = _CALL_STEPS + int(level.first_end[-1] + vertices) * (devices + 4) // 5

    @property
    def top_seconds(self) -> float:
        return float(self._loads.max())

    @property
    def excess_bytes(self) -> float:
        return float(np.maximum(self._held_bytes - self._room_bytes, 0).sum())

    def anneal(self, penalty: LoadPenalty, temperatures: Floats, seed: int) -> None:
        self.steps += _CALL_STEPS + move_kernels.anneal(
            math.inf,
            self._level,
            self._arrays,
            self._room_bytes,
            self._coefficients(penalty),
            temperatures,
            _NOISE,
            seed,
        )

    def fm_passes(self, penalty: LoadPenalty, max_steps: int, seed: int) -> None:
        vertices = len(self.assignment)
        scratch = (np.zeros(vertices, np.intp), np.empty((vertices, 2), np.intp), np.empty(len(self._loads)))
        limits = (max_steps, seed)
        self.steps += _CALL_STEPS + move_kernels.fm_passes(
            math.inf,
            self._level,
            self._arrays,
            self._room_bytes,
            self._coefficients(penalty),
            limits,
            scratch,
        )

    def _coefficients(self, penalty: LoadPenalty) -> tuple[float, float, float, float]:
        per_top = 1 / max(penalty.top_seconds, 1e-100)
        return (
            per_top,
            float(penalty.sharpness),
            penalty.overflow_weight / self._share_bytes,
            penalty.overflow_weight / 200,
        )
