"""Cuts a candidate into balanced contiguous chunks that fit their devices, by dynamic programming."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from autostage.placement.candidates.candidate import Candidate, Split
from autostage.placement.candidates.preference import cuts_factor
from autostage.placement.costs.chain import ChunkStats
from autostage.placement.costs.closed_form import load_seconds
from autostage.placement.costs.memory import Footprint, MemoryDemand, demand_of, process_bytes, usable_bytes
from autostage.placement.costs.stage_hardware import StageHardware
from autostage.placement.search.cuts.min_max import Loads, balance

Borders = list[NDArray[np.intp]]
"""The positions open to each chunk's start, and to the last chunk's stop."""

COARSE, FINE = 80, 400
"""Resolutions: how many positions the dynamic programme chooses its cuts from."""
_MANY_CHUNKS = 40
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


def effort(candidate: Candidate) -> float:
    """Returns the work of `fastest` and one simulation, in the units of `Budget`."""
    config = candidate.config
    cells = min(
        max(config.chunks - 2, 0) * min(_resolution(candidate, COARSE), candidate.chain.atoms) ** 2, 10**6
    )
    return 1000 + 300 * config.chunks + cells / 25 + 3 * config.actions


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
        pinned = candidate.config.recompute
        self._recompute = (False, True) if pinned is None else (pinned,)
        self._hardware = [candidate.stage_hardware[stage] for stage in candidate.stage_of]
        self._loads: dict[tuple[int, StageHardware, bool, tuple[int, int]], Loads] = {}
        self._demands: dict[tuple[int, bool], MemoryDemand] = {}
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
        first, last = self._recompute[0], self._recompute[-1]
        # Stages on one node share its memory. Each may first take what it likes; failing that, an even part.
        for even in (False, True):
            limits = self._limits(even)
            loads, recomputes = [], []
            for chunk, limit in enumerate(limits):
                fits = self._pressure(chunk, first, limit) <= 1
                otherwise: Loads | float = np.inf
                if last != first and not fits.all():
                    otherwise = np.where(
                        self._pressure(chunk, last, limit) <= 1, self._load(chunk, last), np.inf
                    )
                loads.append(np.where(fits, self._load(chunk, first), otherwise))
                recomputes.append(np.where(fits, first, last))
            split = self._split(self._path_that_trains(loads), recomputes)
            if split is None or split.fits:
                return split
        return None

    def leanest(self) -> Split | None:
        loads, recomputes = [], []
        for chunk, limit in enumerate(self._limits(even=True)):
            pressures = [self._pressure(chunk, option, limit) for option in self._recompute]
            loads.append(np.minimum(pressures[0], pressures[-1]))
            recomputes.append(np.where(pressures[-1] < pressures[0], self._recompute[-1], self._recompute[0]))
        return self._split(self._path(loads, self._candidate.chain.working), recomputes)

    def _load(self, chunk: int, recompute: bool) -> Loads:
        stats, hardware = self._stats[chunk], self._hardware[chunk]
        padded = (0, *self._candidate.slack, 0)
        slack = (padded[chunk], padded[chunk + 1]) if self._candidate.slack else (0, 0)
        key = (id(stats), hardware, recompute, slack)
        if key not in self._loads:
            self._loads[key] = load_seconds(
                self._candidate.chain, stats, self._candidate.config, hardware, recompute, slack
            )
        return self._loads[key]

    def _pressure(self, chunk: int, recompute: bool, limit: Footprint) -> Loads:
        """Returns the memory needed over the limit, which is above 1 where the chunk does not fit."""
        candidate, stats = self._candidate, self._stats[chunk]
        key = (id(stats), recompute)
        if key not in self._demands:
            self._demands[key] = demand_of(
                candidate.chain, stats, candidate.config, self._hardware[chunk].device, recompute
            )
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

    def _split(self, path: list[int] | None, recomputes: list[NDArray[np.bool_]]) -> Split | None:
        if path is None:
            return None
        recompute = [False] * self._candidate.config.dims.stages
        for stage, wanted, ends in zip(self._candidate.stage_of, recomputes, pairwise(path), strict=True):
            recompute[stage] |= bool(wanted[ends])
        return Split(self._candidate, self._positions(path), recompute)
