"""Orders the passes of a graph of chunks, in the arrays that numba compiles.

Whenever a device is free it takes, of the passes that are ready, the one with the longest way to the step's
end. That also gives the step's time, as the simulator would where no two lanes share an interface.
"""

from typing import NamedTuple

import numpy as np

from autostage.placement.branched.chunking import (
    AFTER,
    BACKWARD,
    FORWARD,
    HOLDS,
    KEPT,
    RESIDENT,
    SCRATCH,
    UPDATE,
    Array,
    Chunks,
    Tables,
    cost,
    divide,
)

UNFIT = 10.0
"""The least factor on the time of a placement that cannot run. It grows with the fault, to guide a search."""
_WEIGHTLESS = 0.25


class Rule(NamedTuple):
    microbatches: int
    """How many to play. Any more are taken to follow at the busiest device's or lane's pace."""
    spacing: float
    """How much longer a micro-batch's way is than the next one's, in units of that pace."""
    most_under_way: int


def faults(tables: Tables, chunks: Chunks, count: int) -> float:
    """The factor on a placement's time."""
    held, factor, used, overflow = chunks.devices, 1.0, 0, 0.0
    for device in range(len(held)):
        if held[device, FORWARD] > 0:
            used += 1
            factor += _WEIGHTLESS * (held[device, HOLDS] == 0)
            kept = held[device, KEPT] * (tables.microbatches if tables.forward_first else 1)
            needed = held[device, RESIDENT] + max(kept, held[device, SCRATCH])
            overflow += max(needed / tables.room_bytes[device] - 1, 0.0)
    overflow += max(tables.fewest_devices - used, 0) + max(count / tables.most_chunks - 1, 0.0)
    return factor * (UNFIT * (1 + overflow) if overflow else 1.0)


def ways(tables: Tables, chunks: Chunks, count: int, way: Array, lanes: Array) -> float:
    """Fills in the time from the start of each F and B to the micro-batch's end. Returns the pace."""
    pace, edges = 0.0, chunks.first_edge[count]
    for lane in range(len(lanes)):
        lanes[lane] = 0.0
    for device in range(len(chunks.devices)):
        pace = max(pace, chunks.devices[device, FORWARD] + chunks.devices[device, BACKWARD])
    for chunk in range(count):
        longest = 0.0
        for edge in range(chunks.first_edge[chunk], chunks.first_edge[chunk + 1]):
            source = chunks.ends[edge, 0]
            latency = tables.latency_seconds[chunks.device[chunk], chunks.device[source]]
            longest = max(longest, way[source, 1] + chunks.transfer[edge, 1] + latency)
        way[chunk, 1] = longest + chunks.seconds[chunk, 1]
        way[chunk, 0] = way[chunk, 1] + chunks.seconds[chunk, 0]
    for edge in range(edges - 1, -1, -1):
        source, reader = chunks.ends[edge, 0], chunks.ends[edge, 1]
        one, other = chunks.device[source], chunks.device[reader]
        onward = chunks.transfer[edge, 0] + tables.latency_seconds[one, other] + way[reader, 0]
        way[source, 0] = max(way[source, 0], chunks.seconds[source, 0] + onward)
        lanes[tables.lane[one, other]] += chunks.transfer[edge, 0]
        lanes[tables.lane[other, one]] += chunks.transfer[edge, 1]
        pace = max(pace, lanes[tables.lane[one, other]], lanes[tables.lane[other, one]])
    return pace


def play(tables: Tables, chunks: Chunks, count: int, rule: Rule, passes: Array) -> float:
    """The step's seconds. If `passes` has rows, they get each pass's chunk, half and micro-batch in turn."""
    held, devices, played = chunks.devices, len(chunks.devices), rule.microbatches
    kinds, edges = 3 if tables.weight_part else 2, chunks.first_edge[count]
    way, lanes = np.zeros((count, 3)), np.zeros(devices * devices)
    pace = ways(tables, chunks, count, way, lanes)
    for lane in range(len(lanes)):
        lanes[lane] = 0.0

    # An item is one kind of pass of one chunk. A device's items lie side by side.
    items = kinds * count
    first_item, index = np.zeros(devices + 2, np.int64), np.zeros((5, max(items, edges)), np.int64)
    item_of, chunk_of, needs, first_out, next_out = index[0], index[1], index[2], index[3], index[4]
    for chunk in range(count):
        first_item[chunks.device[chunk] + 2] += kinds
    for device in range(devices):
        first_item[device + 2] += first_item[device + 1]
    urgency = np.zeros(items)
    for chunk in range(count):
        item = item_of[chunk] = first_item[chunks.device[chunk] + 1]
        first_item[chunks.device[chunk] + 1] += kinds
        first_out[chunk] = -1
        for kind in range(kinds):
            chunk_of[item + kind], needs[item + kind] = chunk, 1
            urgency[item + kind] = way[chunk, kind] - (kind == 2) * (played + 1) * rule.spacing * pace
        needs[item] = chunks.first_edge[chunk + 1] - chunks.first_edge[chunk]
    for edge in range(edges):
        source = chunks.ends[edge, 0]
        next_out[edge], first_out[source] = first_out[source], edge
        needs[item_of[source] + 1] += 1

    ready, arrived = np.zeros((items, played + 1)), np.zeros((items, played + 1), np.int64)
    turn, head = (
        np.zeros(items, np.int64),
        np.zeros(items),
    )  # Each item's next micro-batch, and its ready time.
    clock, soonest = np.zeros(devices), np.zeros(devices)
    # A device starts a micro-batch only if it has room for it in all of its chunks, so the oldest can go on.
    admitted, forwards = np.zeros(devices, np.int64), np.zeros(devices, np.int64)
    finished = np.zeros((devices, played), np.int64)
    for device in range(devices):
        room = (tables.room_bytes[device] - held[device, RESIDENT]) / max(held[device, KEPT], 1.0)
        admitted[device] = played if tables.forward_first else int(max(min(room, rule.most_under_way), 1))
        forwards[device] = (
            tables.forward_first * played * (first_item[device + 1] - first_item[device]) // kinds
        )
        soonest[device] = np.inf
        for item in range(first_item[device], first_item[device + 1]):
            head[item] = np.inf if needs[item] else 0.0
            soonest[device] = min(soonest[device], head[item])

    for number in range(items * played):
        device = 0
        for other in range(1, devices):
            if soonest[other] < soonest[device]:
                device = other
        now, item, most = soonest[device], -1, -np.inf
        for other in range(first_item[device], first_item[device + 1]):
            if head[other] <= now and urgency[other] > most:
                item, most = other, urgency[other]
        chunk, batch = chunk_of[item], turn[item]
        kind = item - item_of[chunk]
        if len(passes):
            passes[number, 0], passes[number, 1], passes[number, 2] = chunk, kind, batch
        now += chunks.seconds[chunk, kind]
        clock[device], turn[item] = now, batch + 1
        urgency[item] -= rule.spacing * pace
        if kind + 1 < kinds:
            arrived[item + 1, batch] += 1
        else:
            finished[device, batch] += kinds
            admitted[device] += finished[device, batch] == first_item[device + 1] - first_item[device]
        forwards[device] -= kind == 0

        edge = first_out[chunk] if kind == 0 else chunks.first_edge[chunk]
        while kind < 2 and 0 <= edge < edges and chunks.ends[edge, kind] == chunk:
            peer = chunks.ends[edge, 1 - kind]
            there, waiter, arrival = chunks.device[peer], item_of[peer] + kind, now
            if there != device:
                lane = tables.lane[device, there]
                lanes[lane] = max(lanes[lane], now) + chunks.transfer[edge, kind]
                arrival = lanes[lane] + tables.latency_seconds[device, there]
            ready[waiter, batch] = max(ready[waiter, batch], arrival)
            arrived[waiter, batch] += 1
            allowed = batch < admitted[there] if kind == 0 else forwards[there] <= 0
            if allowed and turn[waiter] == batch and arrived[waiter, batch] == needs[waiter]:
                head[waiter] = ready[waiter, batch]
                soonest[there] = min(soonest[there], max(clock[there], head[waiter]))
            edge = next_out[edge] if kind == 0 else edge + 1

        earliest, limit = np.inf, min(admitted[device], played)
        for first in range(first_item[device], first_item[device + 1], kinds):
            for other in range(first, first + kinds):
                batch = turn[other]
                allowed = batch < limit if other == first else forwards[device] <= 0
                is_ready = allowed and arrived[other, batch] == needs[other]
                head[other] = ready[other, batch] if is_ready else np.inf
                earliest = min(earliest, head[other])
        soonest[device] = max(earliest, now)

    end = update = 0.0
    for device in range(devices):
        end, update = max(end, clock[device] + held[device, AFTER]), max(update, held[device, UPDATE])
    return end + update + (tables.microbatches - played) * pace


def judge(tables: Tables, placement: Array, chunks: Chunks, rule: Rule, passes: Array) -> float:
    """The step's seconds, times the factor for any faults."""
    count = divide(tables, placement, chunks)
    cost(tables, chunks, count)
    return play(tables, chunks, count, rule, passes) * faults(tables, chunks, count)


HELPERS = (divide, cost, faults, ways, play, judge)
"""For kernels that call `judge`."""
