"""The rivals that place a task's groups in one pass: METIS, and list scheduling."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from autostage.placement.placers.learned.local_search.chunking import KEPT, READER, RESIDENT, SENDER, VALUE
from autostage.placement.placers.learned.local_search.groups import Indices
from autostage.placement.placers.learned.local_search.task import Floats, PlacementTask

_METIS_SEEDS = 8
_METIS_UNITS = 1e6
"""METIS takes whole numbers as weights."""
_METIS_IMBALANCES = (10, 30, 100)
"""In thousandths."""
_LOAD_LIMITS = (1.02, 1.05, 1.1, 1.2, 1.4, np.inf)


def has_metis() -> bool:
    return find_spec("pymetis") is not None


def metis(task: PlacementTask) -> Indices:
    """Least traffic between parts that match the devices' speeds. The best of some seeds and settings."""
    pymetis, work, traffic = import_module("pymetis"), task.work_seconds, _traffic_bytes(task)
    traffic = traffic + traffic.T
    rows, columns = np.nonzero(traffic)
    adjacency = pymetis.CSRAdjacency(np.searchsorted(rows, np.arange(len(work) + 1)), columns.copy())
    devices = min(task.devices, len(work))
    speeds = 1 / work.sum(axis=0)[:devices]
    shares = (speeds / speeds.sum())[:-1].tolist()
    weights = {
        "vweights": _whole(work @ (1 / work.sum(axis=0))),
        "eweights": _whole(traffic[rows, columns]),
        "tpwgts": [*shares, 1 - sum(shares)],
    }
    with _unheard():
        placements = [
            pymetis.part_graph(
                devices,
                adjacency,
                recursive=recursive,
                options=pymetis.Options(seed=seed, ufactor=slack),
                **weights,
            ).vertex_part
            for seed in range(_METIS_SEEDS)
            for slack in _METIS_IMBALANCES
            for recursive in (False, True)
        ]
    return _best(task, np.array(placements, dtype=np.int64))


@contextmanager
def _unheard() -> Iterator[None]:
    """METIS prints its complaints about small graphs to C's stdout, where they would spoil the table."""
    with os.fdopen(os.dup(1), "w") as saved, Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(saved.fileno(), 1)


def earliest_finish(task: PlacementTask) -> Indices:
    """Plain list scheduling shortens one micro-batch's path, and so leaves a chain on one device.

    To be fair to it in a pipeline, it is also tried with limits on each device's share of the work.
    """
    traffic = _traffic_bytes(task)
    return _best(task, np.array([_list_scheduled(task, traffic, limit) for limit in _LOAD_LIMITS]))


def _list_scheduled(task: PlacementTask, traffic: Floats, load_limit: float) -> Indices:
    """Repeatedly places the ready group that would finish first, on a device with room for it."""
    tables, work = task.tables, task.work_seconds
    needs = np.diff(tables.totals[:, :, RESIDENT] + tables.totals[:, :, KEPT]).T
    most_load = load_limit / (1 / work.sum(axis=0)).sum()
    clock, load, taken = np.zeros((3, task.devices))
    arrival, placement = np.zeros_like(work), np.full(len(work), -1)
    waiting = np.count_nonzero(traffic, axis=0)
    while len(ready := np.flatnonzero((waiting == 0) & (placement < 0))):
        finish = np.maximum(arrival[ready], clock) + work[ready]
        overflow = np.maximum(taken + needs[ready] - tables.room_bytes, 0)
        overload = np.maximum(load + work[ready] - most_load, 0)
        row, device = divmod(
            np.lexsort([key.ravel() for key in (finish, overload, overflow)])[0], task.devices
        )
        group, readers = ready[row], np.flatnonzero(traffic[ready[row]])
        placement[group], clock[device] = device, finish[row, device]
        load[device] += work[group, device]
        taken[device] += needs[group, device]
        transfers = traffic[group, readers, None] * tables.seconds_per_byte[device]
        arrival[readers] = np.maximum(
            arrival[readers], clock[device] + transfers + tables.latency_seconds[device]
        )
        waiting[readers] -= 1
    return placement


def _traffic_bytes(task: PlacementTask) -> Floats:
    """From the row's group to the column's and back. It is positive for every edge."""
    reads, traffic = task.tables.reads, np.zeros((task.groups.count, task.groups.count))
    np.add.at(
        traffic, (reads[:, SENDER], reads[:, READER]), task.tables.values[reads[:, VALUE], :2].sum(axis=1) + 1
    )
    return traffic


def _whole(weights: Floats) -> Indices:
    return np.ceil(weights / weights.sum() * _METIS_UNITS).astype(np.int64)


def _best(task: PlacementTask, placements: Indices) -> Indices:
    return placements[task.seconds(placements).argmin()]
