"""The timeline of one step on each stage, predicted above measured."""

from collections.abc import Iterator
from typing import NamedTuple

from autostage.api.documents.measurements import COMMUNICATION, Span
from autostage.api.encoding.units import format_seconds
from autostage.report.figures.axes import Tick, round_values
from autostage.report.inputs import ReportInputs
from autostage.report.spans import KINDS, kind_of, pass_of
from autostage.report.timelines import timelines_by_side, unplaced_seconds

LEFT = 30
_MOST_SINGLE_BARS = 2500
_NARROWEST_GAP = 1.5
_MOST_ON_ONE_SCALE = 5
"""If one step is more than this many times the other, each gets its own scale."""


class Bar(NamedTuple):
    """One span of a stage's row, in pixels."""

    kind: str
    x: float
    width: float
    text: str = ""
    tooltip: str = ""


class Panel(NamedTuple):
    """The predicted or the measured step, with a row for each stage."""

    side: str
    seconds: float
    end: float
    rows: list[list[Bar]]
    ticks: list[Tick]


class TimelineFigure(NamedTuple):
    """The page's section on one step."""

    panels: list[Panel]
    row_height: int
    kinds: dict[str, str]
    one_scale: bool
    merged: bool
    """There are too many passes to draw one by one, so neighbours are drawn together."""
    unplaced_seconds: float


def timeline_figure(inputs: ReportInputs, width: float) -> TimelineFigure:
    sides = timelines_by_side(inputs)
    lengths = {
        side: max([1e-9, *(span.stop for spans in timelines for span in spans)])
        for side, timelines in sides.items()
    }
    longest = max(lengths.values())
    one_scale = longest <= _MOST_ON_ONE_SCALE * min(lengths.values())
    merged = any(sum(map(len, timelines)) > _MOST_SINGLE_BARS for timelines in sides.values())
    panels = []
    for side, timelines in sides.items():
        reach = longest if one_scale else lengths[side]
        scale = (width - LEFT - 24) / reach
        rows = [list((_merged if merged else _bars)(spans, scale)) for spans in timelines]
        unit, per_second = ("s", 1) if reach >= 2 else ("ms", 1000)
        ticks = [Tick(LEFT + at * scale, f"{at * per_second:g} {unit}") for at in round_values(0, reach, 10)]
        panels.append(Panel(side, lengths[side], LEFT + lengths[side] * scale, rows, ticks))
    shown = {bar.kind for panel in panels for row in panel.rows for bar in row}
    kinds = {kind: words for kind, words in KINDS.items() if kind in shown}
    if {"B", "I"} <= kinds.keys():  # They look alike.
        del kinds["I"]
        kinds["B"] += ", or its input gradients"
    row_height = 26 if len(inputs.plan.stages) <= 6 else 19
    return TimelineFigure(panels, row_height, kinds, one_scale, merged, unplaced_seconds(sides["Predicted"]))


def _bars(spans: list[Span], scale: float) -> Iterator[Bar]:
    """Yields communication last, so that it is drawn over a pass that it lies within."""
    digits = max((len(str(one.microbatch)) for span in spans if (one := pass_of(span.label))), default=1)
    for span in sorted(spans, key=lambda span: span.label == COMMUNICATION):
        kind, seconds, one = kind_of(span.label), max(span.stop - span.start, 0), pass_of(span.label)
        number = str(one.microbatch) if one else ""
        which = f" of micro-batch {number}, chunk {one.chunk}" if one else ""
        text = number if seconds * scale >= 6.7 * digits + 3 else ""
        tooltip = f"{KINDS[kind]}{which}: {format_seconds(seconds)}"
        yield Bar(kind, LEFT + span.start * scale, seconds * scale, text, tooltip)


def _merged(spans: list[Span], scale: float) -> Iterator[Bar]:
    stretches: dict[str, list[list[float]]] = {kind: [] for kind in KINDS}
    for span in sorted(spans, key=lambda span: span.start):
        own, start, stop = stretches[kind_of(span.label)], span.start * scale, span.stop * scale
        # Slivers of waiting would otherwise join up, and hide the passes between them.
        if own and start - own[-1][1] < (_NARROWEST_GAP if pass_of(span.label) else 0):
            own[-1][1] = stop
        else:
            own.append([start, stop])
    for kind, own in stretches.items():
        yield from (Bar(kind, LEFT + start, stop - start) for start, stop in own if stop - start >= 0.05)
