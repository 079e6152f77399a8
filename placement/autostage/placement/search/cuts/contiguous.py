"""Cuts a candidate into balanced contiguous chunks that fit their devices, by dynamic programming."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from autostage.placement.candidates.candidate import Candidate, Split
from autostage.placement.candidates.preference import cuts_factor
from autostage.placement.costs.chain import ChunkStats
from autostage.placement.costs.closed_form import load_seconds
from autostage.placement.costs.memory import Footprint, MemoryDemand, demand_of, process_bytes, usable_bytes
from autostage.placement.costs.ranges import Amount
from autostage.placement.costs.recomputation.ladder import Rung
from autostage.placement.costs.stage_hardware import StageHardware
from autostage.placement.search.cuts.min_max import Loads, balance

Borders = list[NDArray[np.intp]]
"""The positions open to each chunk's start, and to the last chunk's stop."""

COARSE, FINE = 80, 400
"""Resolutions: how many positions the dynamic programme chooses its cuts from."""
_MANY_CHUNKS = 40
_LADDER_EFFORT = 4
"""How many times the work it is to find each chunk's rung as well."""
_WINDOW = np.arange(-16, 17)


def fastest(candidate: Candidate) -> Split | None:
    """Returns the best balanced split that fits. It is exact for two chunks, and for up to `COARSE` atoms."""
    return _CutTables(candidate, _shortlisted(candidate, COARSE)).fastest()


def leanest(candidate: Candidate, resolution: int) -> Split | None:
    """Returns the split that leaves the most memory free, whether or not it fits."""
    return _CutTables(candidate, _shortlisted(candidate, resolution)).leanest()


def refined(split: Split) -> Split:
    """Cuts again among the positions around the present cuts, in ever smaller steps."""
    atoms = split.candidate.chain.atoms
    stride = 2 * (atoms // (COARSE * len(_WINDOW)) + 1)
    for step in (2 * stride, stride, 1):
        near = [np.unique(np.clip(position + step * _WINDOW, 0, atoms)) for position in split.positions[1:-1]]
        split = _CutTables(split.candidate, [np.array([0]), *near, np.array([atoms])]).fastest() or split
    return split


def effort(candidate: Candidate, recomputes: bool) -> float:
    """Returns the work of `fastest` and one simulation, in the units of `Budget`."""
    config = candidate.config
    cells = min(
        max(config.chunks - 2, 0) * min(_resolution(candidate, COARSE), candidate.chain.atoms) ** 2, 10**6
    )
    work = 1000 + 300 * config.chunks + cells / 25
    return work * (_LADDER_EFFORT if recomputes else 1) + 3 * config.actions


def _resolution(candidate: Candidate, at_least: int) -> int:
    chunks = candidate.config.chunks
    return candidate.chain.atoms if chunks <= 2 else max(at_least, 3 * chunks)


def _shortlisted(candidate: Candidate, resolution: int) -> Borders:
    chain, chunks = candidate.chain, candidate.config.chunks
    shortlist = chain.shortlist(_resolution(candidate, resolution))
    # These positions guarantee that at least one split gives every chunk some work.
    even = np.searchsorted(chain.working, np.arange(1, chunks) * chain.max_chunks // chunks)
    if chunks <= _MANY_CHUNKS:
        inner = [np.union1d(shortlist, even)] * (chunks - 1)
    else:
        # The tables would grow with the cube of the chunks, so each cut stays near where speed alone puts it.
        speeds = np.cumsum(
            [candidate.stage_hardware[stage].device.flops_per_second for stage in candidate.stage_of]
        )
        centres = (speeds[:-1] / speeds[-1] * len(shortlist)).astype(int)
        inner = [
            np.union1d(shortlist.take(centre + _WINDOW, mode="clip"), [position])
            for centre, position in zip(centres, even, strict=True)
        ]
    return [np.array([0]), *inner, np.array([chain.atoms])]


class _CutTables:
    """Each chunk's time and memory for every start and stop open to it. Equal chunks share tables."""

    def __init__(self, candidate: Candidate, borders: Borders) -> None:
        self._candidate, self._borders = candidate, borders
        self._rung = float(bool(candidate.config.recompute))
        self._hardware = [candidate.stage_hardware[stage] for stage in candidate.stage_of]
        self._loads: dict[tuple[int, StageHardware, bytes, tuple[int, int]], Loads] = {}
        self._demands: dict[tuple[int, Rung | None], MemoryDemand] = {}
        self._stats: list[ChunkStats] = []
        known = {}
        for hardware, (starts, stops) in zip(self._hardware, pairwise(borders), strict=True):
            key = (id(starts), id(stops), hardware.device)
            if key not in known:
                known[key] = candidate.chain.stats(
                    starts[:, None], stops, hardware.device, candidate.config.micro_batch_size
                )
            self._stats.append(known[key])

    def fastest(self) -> Split | None:
        candidate, fallback = self._candidate, None
        # Chunks may share a device or a node. Each may first take what it likes; failing that, an even part.
        for even in (False, True):
            loads, rungs = zip(*map(self._lowest, range(len(self._stats)), self._limits(even)), strict=True)
            if (split := self._split(self._path_that_trains(list(loads)), rungs)) is None:
                break
            if split.fits and not even:
                return split
            # Together they may do with other rungs than each would alone.
            fitting = filter(
                None, (fallback, candidate.fitted(split.positions), split if split.fits else None)
            )
            fallback = min(fitting, key=lambda one: one.step_seconds, default=None)
        return fallback

    def leanest(self) -> Split | None:
        loads, rungs = [], []
        low, high = self._rung, float(self._candidate.config.recompute is not False)
        for chunk, limit in enumerate(self._limits(even=True)):
            pressures = [self._pressure(chunk, rung, limit) for rung in (low, high)]
            loads.append(np.minimum(*pressures))
            rungs.append(np.where(pressures[1] < pressures[0], high, low))
        return self._split(self._path(loads, self._candidate.chain.working), rungs)

    def _lowest(self, chunk: int, limit: Footprint) -> tuple[Loads, Loads]:
        """Returns each load at the lowest rung that fits, and that rung. It is infinite if none does."""
        candidate = self._candidate
        fits: Amount = self._pressure(chunk, self._rung, limit) <= 1
        rung: Amount = self._rung
        if candidate.config.recompute is None and not fits.all():
            each_fits = self._pressure(chunk, None, limit) <= 1
            fits, rung = each_fits.any(axis=0), self._rungs.ravel()[each_fits.argmax(axis=0)]
        return np.where(fits, self._load(chunk, rung), np.inf), np.broadcast_to(rung, fits.shape)

    @cached_property
    def _rungs(self) -> NDArray[np.float64]:
        return np.array(self._candidate.chain.rungs(self._candidate.config))[:, None, None]

    def _load(self, chunk: int, rung: Amount) -> Loads:
        stats, hardware = self._stats[chunk], self._hardware[chunk]
        padded = (0, *self._candidate.slack, 0)
        slack = (padded[chunk], padded[chunk + 1]) if self._candidate.slack else (0, 0)
        key = (id(stats), hardware, np.asarray(rung).tobytes(), slack)
        if key not in self._loads:
            self._loads[key] = load_seconds(
                self._candidate.chain, stats, self._candidate.config, hardware, rung, slack
            )
        return self._loads[key]

    def _pressure(self, chunk: int, rung: Rung | None, limit: Footprint) -> Loads:
        """Returns the memory needed over the limit, at one rung or else at each. Above 1 it does not fit."""
        candidate, stats, device = self._candidate, self._stats[chunk], self._hardware[chunk].device
        if (key := (id(stats), rung)) not in self._demands:
            rungs = self._rungs if rung is None else rung
            self._demands[key] = demand_of(candidate.chain, stats, candidate.config, device, rungs)
        need = self._demands[key].footprint(candidate.order.in_flight[chunk], candidate.order.early[chunk])
        return np.maximum(need.device_bytes / limit.device_bytes, need.host_bytes / limit.host_bytes)

    def _limits(self, even: bool) -> list[Footprint]:
        """Returns the memory that each chunk may take."""
        mapping, config = self._candidate.mapping, self._candidate.config
        parts = config.chunks // config.dims.stages if even else 1
        limits = []
        for ranks, device in zip(mapping.stage_ranks, mapping.stage_devices, strict=True):
            host = min(
                mapping.host_bytes(on_node.machine)
                / (mapping.ranks_on[on_node.machine] if even else on_node.ranks)
                for on_node in ranks
            )
            host -= process_bytes(device)
            limits.append(Footprint(max(usable_bytes(device) / parts, 1), max(host / parts, 1)))
        return [limits[stage] for stage in self._candidate.stage_of]

    def _path(self, loads: list[Loads], counted: NDArray[np.float64]) -> list[int] | None:
        """Returns the best cuts that give each chunk an atom counted by the running total `counted`."""
        if len(loads) == 1:
            return balance(loads)
        return balance(
            [
                np.where(counted[starts][:, None] < counted[stops], load, np.inf)
                for load, (starts, stops) in zip(loads, pairwise(self._borders), strict=True)
            ]
        )

    def _path_that_trains(self, loads: list[Loads]) -> list[int] | None:
        def score(path: list[int]) -> float:
            heaviest = max(load[ends] for load, ends in zip(loads, pairwise(path), strict=True))
            return heaviest * cuts_factor(self._candidate, self._positions(path))

        chain = self._candidate.chain
        path = self._path(loads, chain.working)
        if path is None or cuts_factor(self._candidate, self._positions(path)) == 1:
            return path
        others = (self._path(loads, counted) for counted in (chain.training, chain.holding))
        return min((*filter(None, others), path), key=score)

    def _positions(self, path: list[int]) -> list[int]:
        return [int(choices[index]) for choices, index in zip(self._borders, path, strict=True)]

    def _split(self, path: list[int] | None, rungs: Sequence[Loads]) -> Split | None:
        if path is None:
            return None
        recompute = [0.0] * self._candidate.config.dims.stages
        for stage, wanted, ends in zip(self._candidate.stage_of, rungs, pairwise(path), strict=True):
            recompute[stage] = max(recompute[stage], float(wanted[ends]))
        return Split(self._candidate, self._positions(path), recompute)
