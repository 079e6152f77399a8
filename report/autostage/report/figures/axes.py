"""Chooses round values for the ticks of an axis."""

from typing import NamedTuple

from matplotlib.ticker import MaxNLocator


class Tick(NamedTuple):
    """A labelled position on an axis, in pixels."""

    at: float
    text: str


def round_values(low: float, high: float, most: int, whole: bool = False) -> list[float]:
    values = MaxNLocator(most, steps=[1, 2, 5, 10], integer=whole).tick_values(low, high)
    return [float(value) for value in values if low <= value <= high]
