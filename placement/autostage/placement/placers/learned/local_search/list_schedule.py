"""List scheduling of the passes of a graph of chunks, in plain arrays that numba compiles.

Whenever a device is free it takes, of the passes that are ready, the one with the longest path to the step's
end. That also gives the step's time, as the simulator would where no two lanes share an interface. The *pace*
is the time that one micro-batch takes of the busiest device or lane.
"""

from typing import NamedTuple

import numpy as np

from autostage.placement.placers.learned.local_search.chunking import (
    AFTER,
    BACKWARD,
    FORWARD,
    HOLDS,
    KEPT,
    RESIDENT,
    SCRATCH,
    UPDATE,
    Array,
    ChunkArrays,
    CostTables,
    cost,
    divide,
)

MIN_PENALTY = 10.0
"""The least factor on the time of a placement that cannot run. It grows with the fault, to guide a search."""
_WEIGHTLESS = 0.25
_PATH, _LANE, _URGENCY, _HEAD, _CLOCK, _SOONEST = range(6)
"""The rows of `ChunkArrays.times`. An item's head is when its next pass is ready."""
_FIRST_OUT, _NEXT_OUT, _READERS, _ITEM, _FIRST_ITEM, _CHUNK, _TURN, _ADMITTED, _UNFINISHED = range(9)
"""The rows of `ChunkArrays.counts`. An item's turn is its next micro-batch."""


class PriorityRule(NamedTuple):
    """The settings of the list scheduler."""

    microbatches: int
    """How many to schedule. Any more are taken to follow at the pace."""
    spacing: float
    """How much more urgent a micro-batch is than the next one, in units of the pace."""
    max_in_flight: int


def penalty(tables: CostTables, chunks: ChunkArrays, count: int) -> float:
    """Returns the factor on the time of a placement that overfills memory or leaves devices empty."""
    held, used, holders, overflow = chunks.devices, 0, 0, 0.0
    for device in range(len(held)):
        if held[device, FORWARD] > 0:
            used, holders = used + 1, holders + (held[device, HOLDS] > 0)
            kept = held[device, KEPT] * (tables.microbatches if tables.forward_first else 1)
            needed = held[device, RESIDENT] + max(kept, held[device, SCRATCH])
            overflow += max(needed / tables.room_bytes[device] - 1, 0.0)
    overflow += max(tables.fewest_devices - used, 0) + max(count / tables.most_chunks - 1, 0.0)
    overflow += max(min(tables.fewest_devices, int(tables.totals[0, -1, HOLDS])) - holders, 0)
    return (1 + _WEIGHTLESS * (used - holders)) * (MIN_PENALTY * (1 + overflow) if overflow else 1.0)


def find_urgencies(tables: CostTables, chunks: ChunkArrays, count: int) -> float:
    """For each F and B, the time from its start to its micro-batch's end. Returns the pace."""
    path, lanes, seconds, ends = chunks.times[_PATH], chunks.times[_LANE], chunks.seconds, chunks.ends
    pace, devices = 0.0, len(chunks.devices)
    for lane in range(devices * devices):
        lanes[lane] = 0.0
    for device in range(devices):
        pace = max(pace, chunks.devices[device, FORWARD] + chunks.devices[device, BACKWARD])
    for chunk in range(count):
        longest = 0.0
        for edge in range(chunks.first_edge[chunk], chunks.first_edge[chunk + 1]):
            latency = tables.latency_seconds[chunks.device[chunk], chunks.device[ends[edge, 0]]]
            longest = max(longest, path[3 * ends[edge, 0] + 1] + chunks.transfer[edge, 1] + latency)
        path[3 * chunk + 1] = longest + seconds[chunk, 1]
        path[3 * chunk] = longest + seconds[chunk, 1] + seconds[chunk, 0]
    for edge in range(chunks.first_edge[count] - 1, -1, -1):
        source, reader = ends[edge, 0], ends[edge, 1]
        one, other = chunks.device[source], chunks.device[reader]
        onward = chunks.transfer[edge, 0] + tables.latency_seconds[one, other] + path[3 * reader]
        path[3 * source] = max(path[3 * source], seconds[source, 0] + onward)
        lanes[tables.lane[one, other]] += chunks.transfer[edge, 0]
        lanes[tables.lane[other, one]] += chunks.transfer[edge, 1]
    for lane in range(devices * devices):
        pace, lanes[lane] = max(pace, lanes[lane]), 0.0
    return pace


def lay_out(
    tables: CostTables, chunks: ChunkArrays, count: int, rule: PriorityRule, last_urgency: float
) -> None:
    """Resets the scheduler's state.

    An *item* is one kind of pass of one chunk; a device's items are numbered consecutively.
    """
    times, counts, held, played, item = chunks.times, chunks.counts, chunks.devices, rule.microbatches, 0
    for chunk in range(count):
        counts[_FIRST_OUT, chunk], counts[_READERS, chunk] = -1, 0
    for edge in range(chunks.first_edge[count]):
        source = chunks.ends[edge, 0]
        counts[_NEXT_OUT, edge], counts[_FIRST_OUT, source] = counts[_FIRST_OUT, source], edge
        counts[_READERS, source] += 1
    for device in range(len(held)):
        counts[_FIRST_ITEM, device], times[_CLOCK, device] = item, 0.0
        times[_SOONEST, device] = np.inf
        for chunk in range(count):
            if chunks.device[chunk] != device:
                continue
            counts[_ITEM, chunk] = item
            for kind in range(3):
                needs = chunks.first_edge[chunk + 1] - chunks.first_edge[chunk]
                needs = needs if kind == 0 else 1 + counts[_READERS, chunk] * (kind == 1)
                for batch in range(played):
                    chunks.ready[item, batch], chunks.missing[item, batch] = 0.0, needs
                chunks.missing[item, 0] += tables.forward_first and kind == 1
                chunks.missing[item, played] = 1
                counts[_CHUNK, item], counts[_TURN, item] = chunk, 0
                times[_URGENCY, item] = times[_PATH, 3 * chunk + kind] if kind < 2 else last_urgency
                times[_HEAD, item] = np.inf if needs else 0.0
                times[_SOONEST, device] = min(times[_SOONEST, device], times[_HEAD, item])
                item += 1
        # It starts a micro-batch only if it has room for it in all of its chunks, so the oldest can go on.
        room = (tables.room_bytes[device] - held[device, RESIDENT]) / max(held[device, KEPT], 1.0)
        room = 1.0 * played if tables.forward_first else min(room, 1.0 * rule.max_in_flight)
        counts[_ADMITTED, device] = int(max(room, 1.0))
        for batch in range(played):
            counts[_UNFINISHED, device * played + batch] = (item - counts[_FIRST_ITEM, device]) // 3
    counts[_FIRST_ITEM, len(held)] = item


def play(
    tables: CostTables,
    chunks: ChunkArrays,
    count: int,
    rule: PriorityRule,
    passes: Array,
    max_waits: Array = None,
) -> float:
    """Returns the step's seconds. If `passes` has rows, they get each pass's chunk, kind and micro-batch.

    `max_waits` has the seconds that each device may wait in all. If one waits longer, the result is infinite.
    """
    devices, played, edges = len(chunks.devices), rule.microbatches, chunks.first_edge[count]
    pace, last_kind = find_urgencies(tables, chunks, count), 2 if tables.weight_part else 1
    lay_out(tables, chunks, count, rule, -(played + 1) * rule.spacing * pace)
    times, counts, ready, missing, ends = (
        chunks.times,
        chunks.counts,
        chunks.ready,
        chunks.missing,
        chunks.ends,
    )
    for number in range(count * played * (last_kind + 1)):
        device, now = 0, np.inf
        for other in range(devices):
            if times[_SOONEST, other] < now:
                device, now = other, times[_SOONEST, other]
        if max_waits is not None:
            max_waits[device] -= now - times[_CLOCK, device]
            if max_waits[device] < 0:
                return np.inf
        first, stop = counts[_FIRST_ITEM, device], counts[_FIRST_ITEM, device + 1]
        item, most = first, -np.inf
        for other in range(first, stop):
            urgency = times[_URGENCY, other] if times[_HEAD, other] <= now else -np.inf
            if urgency > most:
                item, most = other, urgency
        chunk, kind, batch = counts[_CHUNK, item], item % 3, counts[_TURN, item]
        if len(passes):
            passes[number, 0], passes[number, 1], passes[number, 2] = chunk, kind, batch
        now += chunks.seconds[chunk, kind]
        times[_CLOCK, device], counts[_TURN, item] = now, batch + 1
        times[_URGENCY, item] -= rule.spacing * pace
        changed, changed_stop = item, item + 1
        if kind < last_kind:
            missing[item + 1, batch] -= 1
            missing[item + 1, 0] -= tables.forward_first and kind == 0 and batch == played - 1
            changed_stop += 1
        else:
            counts[_UNFINISHED, device * played + batch] -= 1
            if not counts[_UNFINISHED, device * played + batch]:
                counts[_ADMITTED, device] += 1
                changed, changed_stop = first, stop

        edge = counts[_FIRST_OUT, chunk] if kind == 0 else chunks.first_edge[chunk]
        while kind < 2 and 0 <= edge < edges and ends[edge, kind] == chunk:
            there, arrival = chunks.device[ends[edge, 1 - kind]], now
            if there != device:
                lane = tables.lane[device, there]
                times[_LANE, lane] = max(times[_LANE, lane], now) + chunks.transfer[edge, kind]
                arrival = times[_LANE, lane] + tables.latency_seconds[device, there]
            waiter = counts[_ITEM, ends[edge, 1 - kind]] + kind
            ready[waiter, batch] = max(ready[waiter, batch], arrival)
            missing[waiter, batch] -= 1
            is_next = counts[_TURN, waiter] == batch and not missing[waiter, batch]
            if is_next and batch < counts[_ADMITTED, there]:
                times[_HEAD, waiter] = ready[waiter, batch]
                start = max(times[_CLOCK, there], ready[waiter, batch])
                times[_SOONEST, there] = min(times[_SOONEST, there], start)
            edge = counts[_NEXT_OUT, edge] if kind == 0 else edge + 1

        for other in range(changed, changed_stop):
            batch = counts[_TURN, other]
            is_ready = batch < counts[_ADMITTED, device] and not missing[other, batch]
            times[_HEAD, other] = ready[other, batch] if is_ready else np.inf
        soonest = np.inf
        for other in range(first, stop):
            soonest = min(soonest, times[_HEAD, other])
        times[_SOONEST, device] = max(soonest, now)

    end = update = 0.0
    for device in range(devices):
        end = max(end, times[_CLOCK, device] + chunks.devices[device, AFTER])
        update = max(update, chunks.devices[device, UPDATE])
    return end + update + (tables.microbatches - played) * pace


HELPERS = (divide, cost, penalty, find_urgencies, lay_out, play)
"""For kernels that call `divide`, `cost`, `play` and `penalty`."""
