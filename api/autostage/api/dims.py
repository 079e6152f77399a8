"""The degrees of parallelism, and which rank is where. No other module computes a rank from its position."""

from itertools import product
from math import isqrt, prod
from typing import Literal, NamedTuple

Axis = Literal["stage", "replica", "context", "tensor"]


class Position(NamedTuple):
    """A rank's index along each axis of parallelism, from the outermost to the innermost."""

    stage: int
    replica: int = 0
    context: int = 0
    tensor: int = 0


class ParallelDims(NamedTuple):
    """The size of each axis of `Position`.

    Ranks count along the last axis first, so that those which exchange the most are neighbours.
    """

    stages: int = 1
    replicas: int = 1
    context: int = 1
    tensor: int = 1

    @property
    def devices(self) -> int:
        return prod(self)

    @property
    def devices_per_stage(self) -> int:
        return prod(self[1:])

    @property
    def gradient_ranks(self) -> int:
        """How many ranks of a stage compute gradients of the same weights, each from its own tokens."""
        return self.replicas * self.context

    @property
    def splits_model(self) -> bool:
        """Whether ranks compute different parts of the model, which needs its graph."""
        return self.devices > self.replicas

    def rank(self, *indices: int) -> int:
        """Returns the rank at `Position(*indices)`."""
        rank = 0
        for index, size in zip(Position(*indices), self, strict=True):
            rank = rank * size + index
        return rank

    def position(self, rank: int) -> Position:
        inner: list[int] = []
        for size in reversed(self[1:]):
            rank, index = divmod(rank, size)
            inner.insert(0, index)
        return Position(rank, *inner)

    def peer(self, rank: int, **indices: int) -> int:
        """Returns the rank at the position of `rank` with `indices` replaced, as in `peer(rank, stage=0)`."""
        return self.rank(*self.position(rank)._replace(**indices))

    def ranks_of_stage(self, stage: int) -> range:
        return range(self.rank(stage), self.rank(stage + 1))

    def groups(self, *axes: Axis) -> list[list[int]]:
        """Divides all ranks into groups whose members differ only along `axes`, both in rising order."""
        fixed = [at for at, axis in enumerate(Position._fields) if axis not in axes]
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank, position in enumerate(product(*map(range, self))):
            groups.setdefault(tuple(position[at] for at in fixed), []).append(rank)
        return list(groups.values())

    def gradient_groups(self, size: int, stride: int = 1) -> list[list[int]]:
        """Divides each stage's gradient ranks into groups of `size`, whose members are `stride` apart."""
        return [
            ranks[start + offset : start + size * stride : stride]
            for ranks in self.groups("replica", "context")
            for start in range(0, len(ranks), size * stride)
            for offset in range(stride)
        ]


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})
