"""A value by step. However long the run, every spike and every step without a finite value stays visible."""

from collections.abc import Callable
from math import ceil, floor
from typing import Any, NamedTuple

import numpy as np

from autostage.report.figures.axes import Tick, round_values
from autostage.report.history import Series

LEFT, TOP, BOTTOM, HEIGHT = 60, 10, 220, 246
_PIXELS_PER_POINT, _PIXELS_PER_DOT, _PIXELS_PER_TICK = 2.16, 4, 108
_LOGARITHMIC_FROM = 100
"""The ratio of the largest value to the smallest."""
_LARGEST = 1e300

Array = Any
Dot = tuple[float, float, str]


class Curve(NamedTuple):
    """One plot of the page, as SVG paths and positions."""

    width: float
    line: str
    band: str
    """The range of the values that each point of the line averages."""
    steps_per_point: int
    evaluations: list[Dot]
    best: Dot | None
    failures: list[float]
    """The x positions of values that are not finite."""
    failed_steps: int
    first_failure: int | None
    last: tuple[int, float]
    logarithmic: bool
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def curve(
    trained: Series,
    evaluated: Series,
    span: tuple[int, int],
    width: float,
    best_step: int | None = None,
    may_be_logarithmic: bool = True,
) -> Curve:
    """Draws `trained` as a line and `evaluated` as dots, between the steps in `span`. One may be empty."""
    order = np.argsort(trained.steps, kind="stable")
    steps, values = np.asarray(trained.steps)[order], np.asarray(trained.values)[order]
    finite = np.abs(values) < _LARGEST
    stride = ceil((len(evaluated.steps) or 1) * _PIXELS_PER_DOT / width)
    dots = list(zip(evaluated.steps[::-stride], evaluated.values[::-stride], strict=True))
    best = [(best_step, evaluated.at(best_step))] if best_step in evaluated.steps and best_step else []
    dots, best = ([dot for dot in some if abs(dot[1]) < _LARGEST] for some in (dots, best))
    shown = np.concatenate([values[finite], [value for _, value in dots + best]])
    y_of, y_ticks, logarithmic = _vertical(shown if shown.size else np.zeros(1), may_be_logarithmic)
    first, last = float(span[0]), max(float(span[1]), float(span[0]) + 1)

    def x_of(step: Array) -> Array:
        return LEFT + (step - first) / ((last - first) or 1) * (width - LEFT - 30)

    def placed(step: int, value: float) -> Dot:
        return x_of(step), y_of(value), f"step {step:,}: {value:.4g}"

    size = ceil((len(steps) or 1) / round(width / _PIXELS_PER_POINT))
    line, band, failures, joined = [], [], [], False
    for start in range(0, len(steps), size):
        part = slice(start, start + size)
        x, good = x_of(steps[part].mean()), values[part][finite[part]]
        failures += [float(x)] * (not finite[part].all())
        if good.size:
            line.append(f"{'L' if joined else 'M'}{x:.1f} {y_of(good.mean()):.1f}{'' if joined else 'h0'}")
            band += [f"M{x:.1f} {y_of(good.min()):.1f}V{y_of(good.max()):.1f}"] * (size > 1)
        joined = bool(good.size)
    x_values = round_values(first, last, ceil(width / _PIXELS_PER_TICK), whole=True)
    return Curve(
        width=width,
        line="".join(line),
        band="".join(band),
        steps_per_point=size,
        evaluations=[placed(*dot) for dot in dots],
        best=placed(*best[0]) if best else None,
        failures=failures,
        failed_steps=int((~finite).sum()),
        first_failure=int(steps[~finite][0]) if failures else None,
        last=(int(steps[-1]), float(values[-1]))
        if steps.size
        else (evaluated.steps[-1], evaluated.values[-1]),
        logarithmic=logarithmic,
        x_ticks=[Tick(x_of(at), f"{at:,.0f}") for at in x_values],
        y_ticks=y_ticks,
    )


def _vertical(values: Array, may_be_logarithmic: bool) -> tuple[Callable[[float], float], list[Tick], bool]:
    low, high = float(values.min()), float(values.max())
    logarithmic = may_be_logarithmic and low > 0 and high > _LOGARITHMIC_FROM * low
    if logarithmic:
        low, high = floor(np.log10(low)), ceil(np.log10(high))
    else:
        margin = 0.05 * (high - low) + 1e-4 * abs(high) or 1
        low, high = low - margin, high + margin

    def place(value: float) -> float:
        return BOTTOM - (value - low) / (high - low) * (BOTTOM - TOP)

    ticks = [
        Tick(place(at), f"{10**at:g}" if logarithmic else f"{at + 0:.6g}")
        for at in round_values(low, high, 6, whole=logarithmic)
    ]
    return (lambda value: place(np.log10(value))) if logarithmic else place, ticks, logarithmic
