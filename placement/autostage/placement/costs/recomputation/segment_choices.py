"""The ways to recompute one segment, from the one that frees the most memory for its time."""

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autostage.api.resources.job import RecomputedOps
from autostage.placement.costs.activations import Table
from autostage.placement.costs.recomputation.op_roles import SAMPLES, OpRoles, Work

_MAX_UNITS = 8


class Choice(NamedTuple):
    """One way to run a segment. Its tables have a row for each of the segment's ops."""

    again: NDArray[np.bool_]
    """The ops that run a second time."""
    stored: Table
    """What stays in memory between the forward and the backward pass."""
    borders: list[int]
    """The values from before the segment that stay too, as indices into its list of those."""
    stored_bytes: float
    cost: float
    """This and the one before are at `SAMPLES`, and the cost is in the units of `OpRoles.cost`."""


class SegmentChoices:
    """The choices of a segment, and of all that are like it."""

    def __init__(
        self, roles: OpRoles, ops: slice, inputs: list[tuple[int, ...]], border_bytes: list[float]
    ) -> None:
        """`inputs` count from the segment's first op, and -1 is the first of the values from before it."""
        self._inputs, self._border_bytes = inputs, border_bytes
        self._saved, self._own, self._outputs = roles.saved[ops], roles.own[ops], roles.outputs[ops]
        self._work, self._cost = roles.work[ops].tolist(), roles.cost[ops]
        self._saves_result = ((roles.work[ops] == Work.ATTENTION) & self._saved.any(axis=1)).tolist()
        self._saves_operands = roles.saves_operands[ops].tolist()
        # A dropout's mask is smaller than the input from which it could be drawn again.
        saves_much = (self._saved @ SAMPLES > self._outputs @ SAMPLES / 2) & ~roles.is_transparent[ops]
        self._saves_much = saves_much.tolist()
        self.plain = Choice(
            np.zeros(len(inputs), bool), self._saved, [], self._saved.sum(axis=0) @ SAMPLES, 0
        )

    def of(self, ops: RecomputedOps) -> Choice:
        """Returns the choice that recomputes these kinds of ops, unless that would free nothing."""
        if ops == "all":
            return self.steps[-1]
        last = Work.ELEMENTWISE if ops == "elementwise" else Work.PRODUCT
        choice = self._allowing({at for at, work in enumerate(self._work) if work <= last})
        return choice if choice.stored_bytes < self.plain.stored_bytes else self.plain

    @cached_property
    def steps(self) -> list[Choice]:
        """Choices that each recompute what the one before does, and store less. The first is `plain`."""
        allowed = {at for at, work in enumerate(self._work) if work <= Work.ELEMENTWISE}
        steps, units = [self.plain], self._units()
        if (first := self._allowing(allowed)).stored_bytes < self.plain.stored_bytes:
            steps.append(first)
        while units:
            # Some ops free nothing alone, such as those that only a kept op reads.
            tried = [*([unit] for unit in units), *[units] * (len(units) > 1)]
            choices = [self._allowing(allowed.union(*added)) for added in tried]
            best = max(range(len(tried)), key=lambda at: worth(steps[-1], choices[at]))
            if choices[best].stored_bytes >= steps[-1].stored_bytes:
                break
            steps.append(choices[best])
            allowed.update(*tried[best])
            units = [unit for unit in units if unit not in tried[best]]
        return steps

    def _units(self) -> list[list[int]]:
        """The costly ops, in groups that are recomputed together. Products of one input are one."""
        groups: dict[object, list[int]] = {}
        for at, work in enumerate(self._work):
            if work in (Work.PRODUCT, Work.ATTENTION):
                groups.setdefault((work, self._inputs[at]), []).append(at)
        if len(groups) <= _MAX_UNITS:
            return list(groups.values())
        sizes = np.maximum(self._outputs, self._own) @ SAMPLES + 1
        ranked = sorted(groups.values(), key=lambda unit: self._cost[unit].sum() / sizes[unit].sum())
        parts = np.array_split(np.arange(len(ranked)), _MAX_UNITS)
        return [[at for index in part for at in ranked[index]] for part in parts]

    def _allowing(self, allowed: Collection[int]) -> Choice:
        """Recomputes those of the `allowed` ops that the backward pass needs, and keeps what they read."""
        again, wanted = np.zeros(len(self._inputs), bool), set[int]()
        for at in reversed(range(len(again))):
            if at in allowed and (at in wanted or self._saves_much[at]):
                again[at] = True
                wanted.update(self._inputs[at])
                continue
            if self._saves_operands[at]:
                wanted.update(self._inputs[at])
            if self._saves_result[at]:
                wanted.add(at)
        held = set(self._owners(at for at in wanted if at < 0 or not again[at]))
        inner, borders = [at for at in held if at >= 0], sorted(-1 - at for at in held if at < 0)
        stored = self._own * ~again[:, None]
        stored[inner] += self._outputs[inner]
        size = stored.sum(axis=0) @ SAMPLES + sum(self._border_bytes[index] for index in borders)
        return Choice(again, stored, borders, float(size), float(self._cost[again].sum()))

    def _owners(self, values: Iterable[int]) -> Iterable[int]:
        """Yields the ops that allocated the values. A view of a weight has none."""
        for at in values:
            while at >= 0 and self._work[at] == Work.VIEW and self._inputs[at]:
                at = self._inputs[at][0]
            if at < 0 or self._work[at] != Work.VIEW:
                yield at


def worth(before: Choice, after: Choice) -> float:
    """Returns the memory that going from one choice to the other frees for its time."""
    return (before.stored_bytes - after.stored_bytes) / max(after.cost - before.cost, 1)
