"""Puts documents into as few rows of a given length as it can, without cutting any."""

from bisect import bisect_left, insort


def best_fit_decreasing(lengths: list[int], capacity: int) -> list[list[int]]:
    """Returns the indices of each row's documents. Longest first, each joins the fullest row it fits."""
    rows: list[list[int]] = []
    open_rows: list[tuple[int, int, int]] = []  # (room left, when it was last added to, row)
    for turn, index in enumerate(sorted(range(len(lengths)), key=lambda index: -lengths[index])):
        place = bisect_left(open_rows, (lengths[index],))
        if place < len(open_rows):
            room, _, row = open_rows.pop(place)
        else:
            room, row = capacity, len(rows)
            rows.append([])
        rows[row].append(index)
        if room > lengths[index]:
            insort(open_rows, (room - lengths[index], turn, row))
    return rows
