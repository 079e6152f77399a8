"""Lays boxes out from left to right, branches side by side, and wraps the drawing like lines of text."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from string import ascii_lowercase
from typing import NamedTuple

from rich.cells import cell_len

from autostage.report.figures.boxes import Box
from autostage.report.figures.formatting import shortened

HEIGHT, TAB = 36, 20
"""The height of a box, and the width of the tab that holds its stage's number."""
_GAP, _CONNECTOR, _BETWEEN_ROWS = 26, 8, 22
_BOX_ROOM, _BYPASS_ROOM = HEIGHT + 10, 16
_TITLE_CELL, _DETAIL_CELL, _MOST_CELLS = 7.25, 6.35, 30
"""The widths of a character in the monospaced fonts of page.css."""
_MOST_BYPASSES, _MOST_SLACK = 3, 2


class PlacedBox(NamedTuple):
    """A box with its position, and its text shortened to fit."""

    box: Box
    title: str
    detail: str
    x: float
    y: float
    width: float


class DrawnEdge(NamedTuple):
    """An SVG path between two boxes, or a part of one."""

    path: str
    bypass: bool
    """It is a skip connection: its value also arrives through other boxes, as with a residual."""
    arrow: bool


class Connector(NamedTuple):
    """A lettered circle where an edge leaves one row or enters the next."""

    letter: str
    x: float
    y: float


@dataclass
class Drawing:
    """The laid-out picture of a graph."""

    width: float
    height: float = 0
    boxes: list[PlacedBox] = field(default_factory=list)
    lines: list[DrawnEdge] = field(default_factory=list)
    connectors: list[Connector] = field(default_factory=list)


@dataclass(eq=False)
class _Slot:
    """A place in a column, for a box or for an edge that passes through the column."""

    index: int
    is_box: bool
    bypass: bool
    before: list[tuple["_Slot", bool]]
    """Slots of the column before, and whether the line from each is a bypass."""
    y: float = 0


def draw(boxes: list[Box], width: float, from_batch: bool = False) -> Drawing:
    """Lays the boxes out. `from_batch` omits skip connections from the first box, since labels and masks
    go everywhere."""
    columns = _columns(_edges(boxes, from_batch))
    for column in columns:
        _stack(column)
    widths = [max(_width(boxes[slot.index]) for slot in column if slot.is_box) for column in columns]
    drawing, letters = Drawing(width, height=-_BETWEEN_ROWS + 4), _letters()
    carried: dict[_Slot, str] = {}
    for row in _rows(columns, widths, width):
        onward = _read_by(columns[row.stop]) if row.stop < len(columns) else []
        leaving = {slot: next(letters) for slot in sorted(onward, key=lambda slot: slot.y)}
        _draw_row(drawing, boxes, [(columns[at], widths[at]) for at in row], carried, leaving)
        carried = leaving
    return drawing


def _edges(boxes: list[Box], from_batch: bool) -> list[dict[int, bool]]:
    """Returns each box's sources, and whether the edge from each is a skip connection."""
    ancestors, edges, bypasses = list[int](), list[dict[int, bool]](), [0] * len(boxes)
    for box in boxes:
        distant = 0
        for source in box.sources:
            distant |= ancestors[source]
        edges.append({source: bool(distant >> source & 1) for source in sorted(box.sources)})
        ancestors.append(distant | sum(1 << source for source in box.sources))
        for source, bypass in edges[-1].items():
            bypasses[source] += bypass
    quiet = {index for index, many in enumerate(bypasses) if many > _MOST_BYPASSES} | (
        {0} if from_batch else set()
    )
    return [{i: bypass for i, bypass in own.items() if not (bypass and i in quiet)} for own in edges]


def _columns(edges: list[dict[int, bool]]) -> list[list[_Slot]]:
    at, readers = list[int](), [dict[int, bool]() for _ in edges]
    for index, own in enumerate(edges):
        at.append(1 + max((at[source] for source in own), default=-1))
        for source, bypass in own.items():
            readers[source][index] = bypass
    # A branch starts with its neighbours, unless nothing reads it until much later.
    for index in range(len(edges) - 1, 0, -1):
        latest = min((at[reader] - 1 for reader in readers[index]), default=at[index])
        if latest - at[index] > _MOST_SLACK or not edges[index]:
            at[index] = latest

    columns: list[list[_Slot]] = [[] for _ in range(max(at) + 1)]
    slots: dict[tuple[int, int], _Slot] = {}
    for index, own in enumerate(edges):
        slot = _Slot(index, True, False, [(slots[i, at[index] - 1], bypass) for i, bypass in own.items()])
        for column in range(at[index], max((at[reader] for reader in readers[index]), default=at[index] + 1)):
            if column > at[index]:
                bypass = all(only for reader, only in readers[index].items() if at[reader] > column)
                slot = _Slot(index, False, bypass, [(slot, bypass)])
            columns[column].append(slot)
            slots[index, column] = slot
    return columns


def _stack(column: list[_Slot]) -> None:
    """Puts each slot as near as possible to the middle of those that feed it. Skip connections give way."""
    for slot in column:
        feeding = [before.y for before, bypass in slot.before if not bypass] or [b.y for b, _ in slot.before]
        slot.y = (min(feeding) + max(feeding)) / 2 if feeding else max(other.y for other in column)
    column.sort(key=lambda slot: (round(slot.y), not slot.bypass, slot.index))
    offsets, edge = [], 0.0
    for slot in column:
        offsets.append(edge + _room(slot) / 2)
        edge += _room(slot)
    # Neighbours that would overlap move as one pool, to their weighted mean.
    pools: list[tuple[float, float, int]] = []
    for slot, offset in zip(column, offsets, strict=True):
        top, weight, size = slot.y - offset, 1e-6 if slot.bypass else 1.0, 1
        while pools and pools[-1][0] > top:
            above, more, members = pools.pop()
            top, weight, size = (above * more + top * weight) / (more + weight), more + weight, members + size
        pools.append((top, weight, size))
    tops = (top for top, _, size in pools for _ in range(size))
    for slot, top, offset in zip(column, tops, offsets, strict=True):
        slot.y = top + offset


def _room(slot: _Slot) -> float:
    return _BYPASS_ROOM if slot.bypass else _BOX_ROOM


def _words(box: Box) -> tuple[str, str]:
    return shortened(box.title, _MOST_CELLS), shortened(box.detail, _MOST_CELLS)


def _width(box: Box) -> float:
    title, detail = map(cell_len, _words(box))
    return TAB + 14 + round(max(title * _TITLE_CELL, detail * _DETAIL_CELL))


def _read_by(column: list[_Slot]) -> list[_Slot]:
    return list(dict.fromkeys(before for slot in column for before, _ in slot.before))


def _rows(columns: list[list[_Slot]], widths: list[float], width: float) -> list[range]:
    """Breaks the columns into few rows of similar length, at places that few edges cross."""
    room = width - 4 * _CONNECTOR - _GAP / 2 - 2
    best: list[tuple[float, list[range]]] = [(0, [])]
    for stop in range(1, len(columns) + 1):
        lines = len(_read_by(columns[stop])) if stop < len(columns) else 0
        options: list[tuple[float, list[range]]] = []
        used = 0.0
        for start in range(stop - 1, -1, -1):
            used += widths[start] + _GAP
            if options and used > room:
                break
            cost, rows = best[start]
            options.append((cost + 2 + lines + (1 - used / room) ** 2, [*rows, range(start, stop)]))
        best.append(min(options, key=lambda option: option[0]))
    return best[-1][1]


def _letters() -> Iterator[str]:
    return (ascii_lowercase[number % 26] for number in count())


def _draw_row(
    drawing: Drawing,
    boxes: list[Box],
    columns: list[tuple[list[_Slot], float]],
    carried: dict[_Slot, str],
    leaving: dict[_Slot, str],
) -> None:
    slots = [slot for column, _ in columns for slot in column]
    reaches = [(slot.y, HEIGHT / 2 + 4 if slot.is_box else _CONNECTOR) for slot in slots]
    reaches += [(slot.y, _CONNECTOR) for slot in carried]
    shift = drawing.height + _BETWEEN_ROWS - min(y - reach for y, reach in reaches)
    drawing.height = shift + max(y + reach for y, reach in reaches)

    x = 2.0 * _CONNECTOR + 1 if carried else 1.0 - _GAP
    drawing.connectors += (Connector(letter, _CONNECTOR + 1, s.y + shift) for s, letter in carried.items())
    for column, width in columns:
        for slot in column:
            y = slot.y + shift
            for before, bypass in slot.before:
                start, turn = before.y + shift, x + _GAP * 0.4
                curve = f"C{turn:.0f} {start:.0f} {turn:.0f} {y:.0f} {x + _GAP - 6:.0f} {y:.0f}"
                path = f"M{x:.0f} {start:.0f}{curve}H{x + _GAP + (-1 if slot.is_box else width):.0f}"
                drawing.lines.append(DrawnEdge(path, bypass, slot.is_box))
            if slot.is_box:
                box = boxes[slot.index]
                drawing.boxes.append(PlacedBox(box, *_words(box), x + _GAP, y - HEIGHT / 2, width))
        x += _GAP + width
    for slot, letter in leaving.items():
        drawing.lines.append(DrawnEdge(f"M{x:.0f} {slot.y + shift:.0f}h{_GAP / 2:.0f}", slot.bypass, False))
        drawing.connectors.append(Connector(letter, x + _GAP / 2 + _CONNECTOR, slot.y + shift))
