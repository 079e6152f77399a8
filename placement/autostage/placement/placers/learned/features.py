"""The features of each group of ops, which the policy sees before it places any.

Times are in units of the *pace*, which is one micro-batch's time under a perfect balance. Bytes are
shares of memory or times on a link. So no feature depends on the model's scale or on its groups' numbering.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autostage.placement.placers.learned.local_search.chunking import (
    FORWARD,
    KEPT,
    READER,
    RESIDENT,
    SENDER,
    VALUE,
)
from autostage.placement.placers.learned.local_search.groups import Indices
from autostage.placement.placers.learned.local_search.task import Floats, PlacementTask

Float32s = NDArray[np.float32]

COSTS = ("work", "relative_work", "resident", "kept", "bytes_in", "bytes_out")
STRUCTURE = (
    "in_degree",
    "out_degree",
    "depth",
    "earliest_start",
    "latest_start",
    "slack",
    "work_beside",
    "is_anchor",
    "since_anchor",
    "until_anchor",
    "repeats",
)
JOB = ("devices", "microbatches", "splits_backward", "overhead", "traffic", "spread_of_speeds", "crowding")
NAMES = (*COSTS, *STRUCTURE, *JOB)

_TINY = 1e-12
_BESIDE_AN_ANCHOR = 1e-3
"""An *anchor* is a group on which the branches meet: at most this fraction of all work can run beside it."""


class Scale(NamedTuple):
    """The units in which a task's features are given."""

    pace_seconds: float
    """The time of one micro-batch, if the work were perfectly balanced."""
    shares: Floats
    """Each device's part of their joint speed."""
    work: Floats
    """Each group's part of all the work."""
    seconds_per_byte: float
    """The mean over the links."""


def scale_of(task: PlacementTask) -> Scale:
    seconds = task.work_seconds + _TINY
    speeds = 1 / seconds.sum(axis=0)
    links = task.tables.seconds_per_byte.sum() / max(task.devices * (task.devices - 1), 1)
    return Scale(1 / speeds.sum(), speeds / speeds.sum(), (seconds * speeds).mean(axis=1), links)


def squashed(ratio: Floats | float, typical: float = 1.0) -> Floats:
    """Near 0 for ratios far below `typical`, and growing slowly above it."""
    return np.log1p(np.maximum(ratio, 0) / typical) / 2


def features_of(task: PlacementTask) -> Float32s:
    """A row for each group, and a column for each of `NAMES`."""
    scale = scale_of(task)
    columns = _costs(task, scale) | _structure(task, scale) | _job(task, scale)
    return np.column_stack(np.broadcast_arrays(*(columns[name] for name in NAMES))).astype(np.float32)


def _transfer_paces(task: PlacementTask, scale: Scale) -> Floats:
    """Returns the time to send each value and get its gradient back, in units of the pace."""
    values = task.tables.values
    return (
        values[:, :2].sum(axis=1) * scale.seconds_per_byte + 2 * values[:, 2:].sum(axis=1)
    ) / scale.pace_seconds


def _costs(task: PlacementTask, scale: Scale) -> dict[str, Floats]:
    tables, count, paces = task.tables, task.groups.count, _transfer_paces(task, scale)
    reads, memory = tables.reads, np.diff(tables.totals[0], axis=0) / tables.room_bytes.mean()
    sent = np.unique(reads[:, [SENDER, VALUE]], axis=0)
    return {
        "work": squashed(scale.work * task.devices, 0.1),
        "relative_work": squashed(scale.work * count),
        "resident": squashed(memory[:, RESIDENT], 0.05),
        "kept": squashed(memory[:, KEPT] * min(tables.microbatches, task.devices), 0.05),
        "bytes_in": squashed(_sums(reads[:, READER], paces[reads[:, VALUE]], count), 0.03),
        "bytes_out": squashed(_sums(sent[:, 0], paces[sent[:, 1]], count), 0.03),
    }


def _structure(task: PlacementTask, scale: Scale) -> dict[str, Floats]:
    groups, work = task.groups, scale.work
    edges, follows = groups.edges, groups.follows
    depth, earliest, left = np.zeros(groups.count), np.zeros(groups.count), work.copy()
    for sender, reader in edges.tolist():
        depth[reader] = max(depth[reader], depth[sender] + 1)
        earliest[reader] = max(earliest[reader], earliest[sender] + work[sender])
    for sender, reader in edges[::-1].tolist():
        left[sender] = max(left[sender], left[reader] + work[sender])
    critical = left.max()
    latest, beside = critical - left, ~(follows | follows.T) @ work
    anchors = beside <= _BESIDE_AN_ANCHOR
    others = follows & ~np.eye(groups.count, dtype=bool)
    since = earliest - np.where(others & anchors, earliest + work, 0).max(axis=1)
    until = np.where(others.T & anchors, earliest, critical).min(axis=1) - earliest - work
    return {
        "in_degree": squashed(_sums(edges[:, 1], 1.0, groups.count), 0.5),
        "out_degree": squashed(_sums(edges[:, 0], 1.0, groups.count), 0.5),
        "depth": depth / max(depth.max(), 1),
        "earliest_start": earliest / critical,
        "latest_start": latest / critical,
        "slack": squashed((latest - earliest) * task.devices, 0.1),
        "work_beside": squashed(beside * task.devices, 0.1),
        "is_anchor": anchors.astype(float),
        "since_anchor": squashed(since * task.devices, 0.1),
        "until_anchor": squashed(until * task.devices, 0.1),
        "repeats": squashed(_repeats(task) - 1, 2),
    }


def _repeats(task: PlacementTask) -> Floats:
    """The mean over a group's ops of how often the same op occurs after the same ops, as in equal blocks."""
    chain = task.candidate.chain
    own = [hash((op.kind, op.flops, op.bytes_moved, op.output_bytes)) for op in chain.graph.ops]
    patterns = [
        (pattern, *sorted(own[i] for i in op.inputs))
        for pattern, op in zip(own, chain.graph.ops, strict=True)
    ]
    counts, starts = Counter(patterns), chain.op_index[task.groups.positions]
    return np.add.reduceat([counts[pattern] for pattern in patterns], starts[:-1]) / np.diff(starts)


def _job(task: PlacementTask, scale: Scale) -> dict[str, Floats]:
    tables, paces = task.tables, _transfer_paces(task, scale)
    overhead = 2 * (tables.overhead[:, FORWARD].mean() + tables.latency_seconds.mean())
    whole = tables.totals[0, -1]
    needed = whole[RESIDENT] + whole[KEPT] * min(tables.microbatches, task.devices)
    return {
        "devices": np.log2(task.devices) / 3,
        "microbatches": np.clip(np.log2(tables.microbatches / task.devices) / 3, -1.5, 1.5),
        "splits_backward": np.float64(tables.weight_part > 0),
        "overhead": squashed(overhead / scale.pace_seconds, 0.01),
        "traffic": squashed(np.median(paces) if len(paces) else 0, 0.03),
        "spread_of_speeds": np.log(scale.shares.max() / scale.shares.min()) / 2,
        "crowding": squashed(needed / tables.room_bytes.sum(), 0.3),
    }


def _sums(owners: Indices, amounts: Floats | float, count: int) -> Floats:
    return np.bincount(owners, np.broadcast_to(amounts, len(owners)), count).astype(float)
