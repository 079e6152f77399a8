"""The loss curve. However long the run, every spike and every step without a finite loss stays visible."""

from collections.abc import Callable
from math import ceil, floor
from typing import Any, NamedTuple

import numpy as np

from autostage.report.figures.axes import Tick, round_values
from autostage.report.history import History

LEFT, TOP, BOTTOM, HEIGHT = 60, 10, 220, 246
_MOST_POINTS = 500
_LOGARITHMIC_FROM = 100
"""The ratio of the largest loss to the smallest."""
_LARGEST = 1e300

Array = Any


class LossFigure(NamedTuple):
    """The page's section on the loss, as SVG paths and positions."""

    line: str
    band: str
    """The range of the losses that each point of the line averages."""
    steps_per_point: int
    evaluations: list[tuple[float, float, str]]
    failures: list[float]
    """The x positions of losses that are not finite."""
    failed_steps: int
    first_failure: int | None
    last: tuple[int, float]
    logarithmic: bool
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def loss_figure(history: History, width: float) -> LossFigure | None:
    if not history.steps:
        return None
    order = np.argsort(history.steps, kind="stable")
    steps, losses = np.asarray(history.steps)[order], np.asarray(history.losses)[order]
    finite = np.abs(losses) < _LARGEST
    evaluations = history.evaluations[:: -ceil((len(history.evaluations) or 1) / _MOST_POINTS)]
    shown = np.concatenate([losses[finite], [loss for _, loss in evaluations]])
    y_of, y_ticks, logarithmic = _vertical(shown if shown.size else np.zeros(1))
    first, last = float(steps[0]), max(float(steps[-1]), float(steps[0]) + 1)

    def x_of(step: Array) -> Array:
        return LEFT + (step - first) / (last - first) * (width - LEFT - 30)

    size = ceil(len(steps) / _MOST_POINTS)
    line, band, failures, joined = [], [], [], False
    for start in range(0, len(steps), size):
        part = slice(start, start + size)
        x, good = x_of(steps[part].mean()), losses[part][finite[part]]
        failures += [float(x)] * (not finite[part].all())
        if good.size:
            line.append(f"{'L' if joined else 'M'}{x:.1f} {y_of(good.mean()):.1f}{'' if joined else 'h0'}")
            band += [f"M{x:.1f} {y_of(good.min()):.1f}V{y_of(good.max()):.1f}"] * (size > 1)
        joined = bool(good.size)
    return LossFigure(
        line="".join(line),
        band="".join(band),
        steps_per_point=size,
        evaluations=[(x_of(step), y_of(loss), f"step {step:,}: {loss:.4g}") for step, loss in evaluations],
        failures=failures,
        failed_steps=int((~finite).sum()),
        first_failure=int(steps[~finite][0]) if failures else None,
        last=(int(steps[-1]), float(losses[-1])),
        logarithmic=logarithmic,
        x_ticks=[Tick(x_of(at), f"{at:,.0f}") for at in round_values(first, last, 10, whole=True)],
        y_ticks=y_ticks,
    )


def _vertical(losses: Array) -> tuple[Callable[[float], float], list[Tick], bool]:
    low, high = float(losses.min()), float(losses.max())
    logarithmic = low > 0 and high > _LOGARITHMIC_FROM * low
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
    return (lambda loss: place(np.log10(loss))) if logarithmic else place, ticks, logarithmic
