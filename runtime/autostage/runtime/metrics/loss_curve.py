"""Keeps a few hundred evenly spaced losses of a run of any length."""

_MOST_POINTS = 400


class LossCurve:
    """The (step, loss) points of a run. It halves their density whenever there are too many."""

    def __init__(self) -> None:
        self.points: list[tuple[int, float]] = []
        """They always include the first step and the latest."""
        self._stride = 1

    def add(self, step: int, loss: float) -> None:
        if len(self.points) > 1 and self.points[-1][0] % self._stride:
            self.points.pop()
        if len(self.points) >= _MOST_POINTS:
            self._stride *= 2
            self.points[1:] = [point for point in self.points[1:] if point[0] % self._stride == 0]
        self.points.append((step, float(f"{loss:.6g}")))
