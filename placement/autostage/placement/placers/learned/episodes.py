"""The policy's environment: placements made group by group, and each device's features meanwhile."""

import numpy as np
from numpy.typing import NDArray

from autostage.placement.placers.learned.features import Float32s, scale_of, squashed
from autostage.placement.placers.learned.local_search.chunking import (
    FORWARD,
    KEPT,
    READER,
    RESIDENT,
    SCRATCH,
    SENDER,
    VALUE,
)
from autostage.placement.placers.learned.local_search.groups import Indices
from autostage.placement.placers.learned.local_search.task import Floats, PlacementTask

NAMES = (
    "is_current",
    "is_unused",
    "came_before",
    "came_after",
    "speed",
    "is_fastest_unused",
    "links",
    "link_from_current",
    "work",
    "load",
    "overload",
    "lead",
    "is_lightest",
    "run",
    "run_before",
    "run_against_before",
    "run_against_own",
    "rest",
    "runs",
    "inbound",
    "local",
    "lane_load",
    "delay",
    "fullness",
    "left",
    "left_for_unused",
    "top_load",
)
_COLUMN = {name: column for column, name in enumerate(NAMES)}


class Episodes:
    """A batch of unfinished placements of one task.

    Arrays have a row for each placement, and most a column for each device. Times are in units of
    `Scale.pace_seconds`.
    """

    def __init__(self, task: PlacementTask, count: int) -> None:
        tables, scale, devices = task.tables, scale_of(task), task.devices
        self._tables, self._pace, self._shares = tables, scale.pace_seconds, scale.shares
        self._work = task.work_seconds / self._pace
        self._costs = np.diff(tables.totals, axis=1).transpose(1, 2, 0)
        self._done = np.cumsum(scale.work) - scale.work
        self._first_read = np.searchsorted(tables.reads[:, READER], np.arange(task.groups.count + 1))
        self._slowness = tables.seconds_per_byte / (scale.seconds_per_byte or 1)
        self._rows, self._devices = np.arange(count), np.arange(devices)

        self.group = 0
        self.placements = np.zeros((count, task.groups.count), dtype=np.int64)
        self._finish = np.zeros((count, task.groups.count))
        """When each group ends its forward pass of the first micro-batch."""
        self._load, self._run, self._runs, self._left_at, self._free_at = np.zeros((5, count, devices))
        self._resident, self._kept, self._scratch, self._own_run_before = np.zeros((4, count, devices))
        self._run_before = np.zeros((count, 1))
        self._lanes = np.zeros((count, devices * devices))
        self._before, self._after = np.full((2, count, devices), -1)
        """The device from which each was last entered, and the one for which it was last left."""
        self._current = np.zeros(count, dtype=np.int64)

    def observe(self) -> tuple[Float32s, NDArray[np.bool_]]:
        """For each placement and device: its `NAMES`, and whether the next group may go there."""
        group, rows, current, tables = self.group, self._rows, self._current, self._tables
        self._look_at_inputs()
        costs, work, done = self._costs[group], self._work[group], self._done[group]
        resident, kept = self._resident + costs[RESIDENT], self._kept + costs[KEPT]
        fits = resident + np.maximum(kept, self._scratch + costs[SCRATCH]) <= tables.room_bytes
        in_flight = min(tables.microbatches, len(self._devices))
        unused, load = self._runs == 0, self._load
        self._is_current = (current[:, None] == self._devices) & ~unused
        idle_shares = unused * self._shares
        columns = {
            "is_current": self._is_current,
            "is_unused": unused,
            "came_before": self._before[rows, current, None] == self._devices,
            "came_after": self._after[rows, current, None] == self._devices,
            "speed": np.log(self._shares * len(self._devices)),
            "is_fastest_unused": unused & (idle_shares >= idle_shares.max(axis=1, keepdims=True)),
            "links": squashed(self._slowness.mean(axis=1)),
            "link_from_current": squashed(self._slowness)[current],
            "work": squashed(work, 0.1),
            "load": np.minimum(load, 3),
            "overload": np.clip(8 * (load + work - 1), -1.5, 2),
            "lead": np.clip(3 * (load + work / 2 - done), -3, 3),
            "is_lightest": load <= load.min(axis=1, keepdims=True),
            "run": squashed(self._run, 0.1),
            "run_before": squashed(self._run_before, 0.1),
            "run_against_before": self._against(self._run_before),
            "run_against_own": self._against(self._own_run_before),
            "rest": np.minimum(2 * (done - self._left_at), 2),
            "runs": squashed(self._runs, 0.5),
            "inbound": squashed(self._inbound, 0.03),
            "local": self._local,
            "lane_load": np.minimum(self._lanes[rows[:, None], tables.lane[current]] + self._inbound, 3),
            "delay": squashed(self._ends - self._ends.min(axis=1, keepdims=True), 0.02),
            "fullness": np.minimum((resident + in_flight * kept) / tables.room_bytes, 2),
            "left": squashed((1 - done) * len(self._devices), 0.3),
            "left_for_unused": np.clip(3 * (1 - done - idle_shares.sum(axis=1, keepdims=True)), -2, 2),
            "top_load": np.clip(8 * (load.max(axis=1, keepdims=True) - 1), -1.5, 2),
        }
        seen = np.empty((*load.shape, len(NAMES)), dtype=np.float32)
        for name, values in columns.items():
            seen[:, :, _COLUMN[name]] = values
        return seen, fits | ~fits.any(axis=1, keepdims=True)

    def place(self, devices: Indices) -> None:
        """Gives the group that was last observed to these devices, one for each placement."""
        group, rows, lane = self.group, self._rows, self._tables.lane
        at, costs = (rows, devices), self._costs[group]
        moves = ~self._is_current[at]
        if group:
            self._before[rows[moves], devices[moves]] = self._current[moves]
            self._after[rows[moves], self._current[moves]] = devices[moves]
        self._run_before[moves, 0] = self._run[rows, self._current][moves]
        self._own_run_before[at] = np.where(moves, self._run[at], self._own_run_before[at])
        self._run[at] = self._run[at] * ~moves + self._work[group, devices]
        self._runs[at] += moves
        self._load[at] += self._work[group, devices]
        self._lanes[rows, lane[self._current, devices]] += self._inbound[at] * moves
        self._left_at[at] = self._done[min(group + 1, len(self._done) - 1)]
        self._free_at[at] = self._finish[:, group] = self._ends[at]
        self._resident[at] += costs[RESIDENT, devices] + self._received[at]
        self._kept[at] += costs[KEPT, devices]
        self._scratch[at] += costs[SCRATCH, devices]
        self.placements[:, group] = self._current = devices
        self.group += 1

    def _against(self, earlier_run: Floats) -> Floats:
        """By how much the present run would outgrow an earlier one, if there was one."""
        grown = self._run + self._work[self.group] / 2
        return np.clip(3 * (grown / (earlier_run + 1e-3) - 1), -3, 2) * (self._is_current & (earlier_run > 0))

    def _look_at_inputs(self) -> None:
        tables, group = self._tables, self.group
        reads = tables.reads[self._first_read[group] : self._first_read[group + 1]]
        senders, values = self.placements[:, reads[:, SENDER]], tables.values[reads[:, VALUE]]
        remote = senders[:, :, None] != self._devices
        sent = values[:, :1] * remote
        seconds = sent * tables.seconds_per_byte[senders] + tables.latency_seconds[senders]
        paces = (seconds + 2 * values[:, 2:3] * remote) / self._pace
        arrival = (self._finish[:, reads[:, SENDER], None] + paces).max(axis=1, initial=0)
        self._ends = np.maximum(arrival, self._free_at) + self._costs[group, FORWARD] / self._pace
        self._inbound, sent = paces.sum(axis=1), sent.sum(axis=1)
        self._received = tables.microbatches * sent
        self._local = 1 - sent / max(values[:, 0].sum(), 1)
