"""The small changes to a placement that a local search tries, in the arrays that numba compiles."""

from autostage.placement.branched.chunking import Array

DRAWS = 6
"""Random numbers from 0 to 1 that make one move."""


def _shift(placement: Array, starts: Array, chunk: int, forwards: bool, length: int) -> None:
    """Gives the end, or the beginning, of a chunk to the device that comes next to it."""
    start, stop = starts[chunk], starts[chunk + 1]
    if forwards and stop < len(placement):
        for group in range(max(stop - length, start), stop):
            placement[group] = placement[stop]
    elif not forwards and start > 0:
        for group in range(start, min(start + length, stop)):
            placement[group] = placement[start - 1]


def change(placement: Array, starts: Array, count: int, devices: int, draws: Array) -> None:
    """`starts` are those of the placement's `count` chunks."""
    kind, chunk, forwards = draws[0], int(draws[1] * count), draws[2] < 0.5
    start, stop = starts[chunk], starts[chunk + 1]
    device, length = (
        placement[start],
        int((1 + len(placement) / count) ** (draws[3] * draws[3]) + draws[3] / 2),
    )
    other = (device + 1 + int(draws[4] * (devices - 1))) % devices
    if kind < 0.6:
        _shift(placement, starts, chunk, forwards, length)
        taker = placement[stop - 1] if forwards else placement[start]
        if kind < 0.3:  # The device that took the work passes about as much on.
            second = int(draws[4] * count)
            for _ in range(count):
                if placement[(starts[second] + starts[second + 1]) // 2] == taker:
                    break
                second = (second + 1) % count
            _shift(placement, starts, second, draws[5] < 0.5, max(int(length * (0.6 + 3 * kind) + 0.5), 1))
    elif kind < 0.68:
        for group in range(start, stop):
            placement[group] = other
    elif kind < 0.8:
        second = (chunk + 1 + int(draws[3] * draws[3] * (count - 1))) % count
        for group in range(start, stop):
            placement[group] = placement[starts[second]]
        for group in range(starts[second], starts[second + 1]):
            placement[group] = device
    elif kind < 0.94:
        first = start + int(draws[5] * (stop - start))
        if kind < 0.87:
            first = max(stop - length, start) if forwards else start
        for group in range(first, min(first + length, stop)):
            placement[group] = other
    else:  # Two devices trade all that they have before, or after, some point.
        cut = start if kind < 0.98 else len(placement) * (not forwards)
        for group in range(cut, len(placement)) if forwards else range(cut):
            if placement[group] == device or placement[group] == other:
                placement[group] = device + other - placement[group]


HELPERS = (_shift, change)
