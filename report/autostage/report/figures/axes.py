"""Round values along an axis."""

from typing import NamedTuple

from matplotlib.ticker import MaxNLocator


class Tick(NamedTuple):
    at: float
    text: str


def round_values(low: float, high: float, most: int, whole: bool = False) -> list[float]:
    values = MaxNLocator(most, steps=[1, 2, 5, 10], integer=whole).tick_values(low, high)
    return [float(value) for value in values if low <= value <= high]
