"""The hot loops of the dynamic programme over ideals. They allocate nothing, so they compile quickly.

An *ideal* is a set of vertices that holds the sources of each of its members: what lies before a cut. Ideal i
is row i of `bits` and `amounts`, and `crossing[first[i]:first[i + 1]]` lists the transfers that cross its
cut, in rising order, as (transfer, its vertices inside).
"""

from typing import Any

from autostage.placement.jit import Kernel

WORD = 63  # The interpreter cannot shift a one into the sign bit.


def _grow(toggles: Any, chain: bool, count: int, limit: int, graph: Any, store: Any) -> tuple[int, int, bool]:
    """Starting from the last ideal, applies each (vertex, +1 or -1) to all ideals so far that allow it.

    With `chain`, only to the latest. Returns the new count, the steps taken, and whether all had room.
    """
    start, items, vertex_amounts, ends, seconds = graph
    bits, amounts, cut_seconds, first, crossing, born = store
    seed, steps, vertices = count - 1, 0, len(vertex_amounts)
    for toggle in range(len(toggles)):
        vertex, sign = toggles[toggle, 0], toggles[toggle, 1]
        side = 1 if sign > 0 else 0
        row, own_row = side * vertices + vertex, 2 * vertices + vertex
        oldest, newest = count - 1 if chain else seed, count
        for at in range(start[row], start[row + 1]):
            if born[side, items[at]] > oldest:
                oldest = born[side, items[at]]
        born[side, vertex] = count
        for old in range(oldest, newest):
            at = start[row]
            while at < start[row + 1] and (bits[old, items[at] // WORD] >> items[at] % WORD) & 1 == side:
                at += 1
            steps += 2 + at - start[row]
            if at < start[row + 1]:
                continue
            read, own, write = first[old], start[own_row], first[count]
            length = first[old + 1] - read + start[own_row + 1] - own
            if count >= limit or write + length > len(crossing):
                return count, steps, False
            for word in range(bits.shape[1]):
                bits[count, word] = bits[old, word]
            bits[count, vertex // WORD] ^= 1 << vertex % WORD
            for column in range(amounts.shape[1]):
                amounts[count, column] = amounts[old, column] + sign * vertex_amounts[vertex, column]
            total = 0.0
            while read < first[old + 1] or own < start[own_row + 1]:
                listed = crossing[read, 0] if read < first[old + 1] else len(ends)
                touched = items[own] if own < start[own_row + 1] else len(ends)
                if listed <= touched:
                    transfer, inside = listed, crossing[read, 1]
                    read += 1
                else:
                    transfer, inside = touched, 0 if side else ends[touched]
                if touched == transfer:
                    inside += sign
                    own += 1
                if 0 < inside < ends[transfer]:
                    crossing[write, 0], crossing[write, 1] = transfer, inside
                    total += seconds[transfer]
                    write += 1
            cut_seconds[count], first[count + 1] = total, write
            count += 1
            steps += 8 + bits.shape[1] + amounts.shape[1] + 3 * length
    return count, steps, True


def _extend(targets: Any, sources: Any, store: Any, limits: Any, squares: bool, max_steps: int) -> int:
    """Adds a device: for each target ideal, the best source ideal within it. Returns the steps taken.

    The device holds their difference. Sources come by falling work, each with the value of its best split:
    the top load or, with `squares`, the sum of squared loads. A load must stay below `bound`.
    """
    target, target_work, nearest, value, choice = targets
    source, source_work, source_value = sources
    bits, size_bytes, cut_seconds, first, crossing, seconds = store
    bound, room_bytes, overflow_seconds, relays = limits
    steps = 0
    for index in range(len(target)):
        outer, best, limit = target[index], value[index], bound
        for candidate in range(nearest[index], len(source)):
            steps += 1
            load = target_work[index] - source_work[candidate]
            if load >= limit:
                break
            if source_value[candidate] >= best:
                continue
            inner = source[candidate]
            steps += 2
            if size_bytes[outer] - size_bytes[inner] > room_bytes:
                load += overflow_seconds * (size_bytes[outer] - size_bytes[inner]) / room_bytes
            if load + abs(cut_seconds[outer] - cut_seconds[inner]) >= limit:
                continue
            word = 0
            while word < bits.shape[1] and bits[inner, word] & ~bits[outer, word] == 0:
                word += 1
            steps += 2 + word
            if word < bits.shape[1]:
                continue
            load += cut_seconds[outer] + cut_seconds[inner]
            # Unless relayed, what crosses both cuts costs once, or nothing if the device has no part in it.
            left, right = first[inner], first[outer]
            while not relays and left < first[inner + 1] and right < first[outer + 1]:
                steps += 2
                transfer = crossing[left, 0]
                if transfer > crossing[right, 0]:
                    right += 1
                    continue
                if transfer == crossing[right, 0]:
                    load -= seconds[transfer] * (2 if crossing[left, 1] == crossing[right, 1] else 1)
                left += 1
            if load >= limit:
                continue
            if squares:
                load = source_value[candidate] + load * load
            elif load < source_value[candidate]:
                load = source_value[candidate]
            if load < best:
                best, choice[index] = load, candidate
                limit = bound if squares else best
        value[index] = best
        if steps > max_steps:
            break
    return steps


grow, extend = Kernel(_grow), Kernel(_extend)
