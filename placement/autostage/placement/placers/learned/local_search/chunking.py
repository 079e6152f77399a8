"""Turns a placement into chunks, their edges and their costs, in plain arrays that numba compiles."""

from typing import Any, NamedTuple

import numpy as np

Array = Any

FORWARD, BACKWARD, AFTER, UPDATE, RESIDENT, KEPT, SCRATCH, HOLDS, TRAINS = range(9)
"""The columns of `CostTables.totals`: seconds as in the simulator, bytes as in `MemoryDemand`, then how
many groups have weights that the loss needs, and how many atoms train some."""
READER, SENDER, VALUE, WANTED_EARLY, NEEDED_LATE = range(5)
"""The columns of `CostTables.reads`. The last two say that the group after the sender is not on the way to
the reader, and that the group before the reader does not need the sender."""
_WORTH_A_CHUNK = 4
"""A new chunk must let this much work overlap with another device's, in units of a chunk's own overhead."""


class CostTables(NamedTuple):
    """A task's costs, as arrays that the kernels read."""

    totals: Array
    """For each device, the costs of all the groups before each."""
    overhead: Array
    """For each device, the costs of an empty chunk."""
    room_bytes: Array
    reads: Array
    values: Array
    """Output and gradient bytes, and the seconds that each takes of the device at either end."""
    seconds_per_byte: Array
    latency_seconds: Array
    lane: Array
    """For each two devices. Transfers in one lane take turns."""
    weight_part: float
    """The part of a backward pass that may wait."""
    microbatches: int
    buffers: int
    """About how many micro-batches' received values and gradients are held at once."""
    forward_first: bool
    fewest_devices: int
    most_chunks: int


class ChunkArrays(NamedTuple):
    """Scratch space for the chunks of one placement, which fills the beginning of each array."""

    of_group: Array
    start: Array
    device: Array
    seconds: Array
    """F, B or I, and W."""
    first_edge: Array
    """Edges are sorted by their readers."""
    ends: Array
    """Source and reader."""
    transfer: Array
    """Seconds of output and gradient."""
    devices: Array
    """The totals of each device's chunks."""
    marks: Array
    """Whether a chunk should start at a group, for what it reads and for what the one before sends."""
    last_edge: Array
    last_reader: Array
    times: Array
    counts: Array
    """`times` and `counts` have a row for each variable of the list scheduler."""
    ready: Array
    missing: Array
    """`ready` and `missing` have a row for each kind of pass of each chunk, and a column per micro-batch."""


def scratch_for(tables: CostTables) -> ChunkArrays:
    devices, borders, columns = tables.totals.shape
    edges, items = len(tables.reads), (3 * borders, tables.microbatches + 1)
    longest = max(3 * borders, edges, devices * max(devices + 2, tables.microbatches))
    return ChunkArrays(
        np.zeros(borders, np.int64),
        np.zeros(borders, np.int64),
        np.zeros(borders, np.int64),
        np.zeros((borders, 3)),
        np.zeros(borders, np.int64),
        np.zeros((edges, 2), np.int64),
        np.zeros((edges, 2)),
        np.zeros((devices, columns)),
        np.zeros((borders, 2), np.int64),
        np.zeros(borders, np.int64),
        np.zeros(len(tables.values), np.int64),
        np.zeros((6, longest)),
        np.zeros((9, longest), np.int64),
        np.zeros(items),
        np.zeros(items, np.int64),
    )


def divide(tables: CostTables, placement: Array, chunks: ChunkArrays) -> int:
    """Returns the number of chunks. A device's run of groups is divided where another device would wait."""
    totals, reads, marks, count = tables.totals, tables.reads, chunks.marks, 0
    for group in range(len(marks)):
        marks[group, 0] = marks[group, 1] = 0
    for read in range(len(reads)):
        reader, sender = reads[read, READER], reads[read, SENDER]
        if placement[reader] != placement[sender]:
            marks[reader, 0] |= reads[read, NEEDED_LATE]
            marks[sender + 1, 1] |= reads[read, WANTED_EARLY]
    start = 0
    while start < len(placement):
        device, stop = placement[start], start + 1
        while stop < len(placement) and placement[stop] == device:
            stop += 1
        least, first = _WORTH_A_CHUNK * tables.overhead[device, FORWARD], start
        for group in range(start, stop):
            so_far = totals[device, group, FORWARD]
            if (
                group == start
                or (marks[group, 0] and so_far - totals[device, first, FORWARD] > least)
                or (marks[group, 1] and totals[device, stop, FORWARD] - so_far > least)
            ):
                first, chunks.start[count], chunks.device[count] = group, group, device
                count += 1
            chunks.of_group[group] = count - 1
        start = stop
    chunks.start[count] = len(placement)
    return count


def cost(tables: CostTables, chunks: ChunkArrays, count: int) -> None:
    """Fills in the rest of `chunks`, after `divide`."""
    totals, reads, values, seconds, held = (
        tables.totals,
        tables.reads,
        tables.values,
        chunks.seconds,
        chunks.devices,
    )
    for device in range(len(held)):
        for column in range(held.shape[1]):
            held[device, column] = 0.0
    for value in range(len(values)):
        chunks.last_reader[value] = -1
    edges = read = 0
    for chunk in range(count):
        device, start, stop = chunks.device[chunk], chunks.start[chunk], chunks.start[chunk + 1]
        for column in range(held.shape[1]):
            amount = totals[device, stop, column] - totals[device, start, column]
            held[device, column] += amount + tables.overhead[device, column]
            if column <= BACKWARD:
                seconds[chunk, column] = amount + tables.overhead[device, column]
        chunks.first_edge[chunk], chunks.last_edge[chunk] = edges, -1
        while read < len(reads) and reads[read, READER] < stop:
            source, value = chunks.of_group[reads[read, SENDER]], reads[read, VALUE]
            read += 1
            if source == chunk or chunks.last_reader[value] == chunk:
                continue
            chunks.last_reader[value] = chunk
            if chunks.last_edge[source] < chunks.first_edge[chunk]:
                chunks.last_edge[source] = edges
                chunks.ends[edges, 0], chunks.ends[edges, 1] = source, chunk
                chunks.transfer[edges, 0] = chunks.transfer[edges, 1] = 0.0
                edges += 1
            edge, sender = chunks.last_edge[source], chunks.device[source]
            if sender != device:
                chunks.transfer[edge, 0] += values[value, 0] * tables.seconds_per_byte[sender, device]
                chunks.transfer[edge, 1] += values[value, 1] * tables.seconds_per_byte[device, sender]
                held[device, RESIDENT] += tables.buffers * values[value, 0]
                held[sender, RESIDENT] += tables.buffers * values[value, 1]
                held[sender, KEPT] += values[value, 0]
                for kind in range(2):
                    seconds[chunk, kind] += values[value, 2 + kind]
                    seconds[source, kind] += values[value, 2 + kind]
                    held[device, kind] += values[value, 2 + kind]
                    held[sender, kind] += values[value, 2 + kind]
    chunks.first_edge[count] = edges
    for chunk in range(count):
        trains = totals[0, chunks.start[chunk + 1], TRAINS] > totals[0, chunks.start[chunk], TRAINS]
        seconds[chunk, 2] = tables.weight_part * seconds[chunk, BACKWARD] if trains else 0.0
        seconds[chunk, BACKWARD] -= seconds[chunk, 2]
