"""A chain's ladder of recomputation, on which each stage takes the lowest rung that fits its memory.

A rung is a number from 0, which recomputes nothing, to 1, which recomputes all. Each recomputes what those
below it do, and spreads what it adds over the layers, so that it serves a stage wherever the cuts fall.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autostage.placement.config.parallel_config import RecomputePins
from autostage.placement.costs.activations import ActivationLevels, OpTables, Table
from autostage.placement.costs.ranges import Amount, Index, running_total
from autostage.placement.costs.recomputation.op_roles import SAMPLES, OpRoles
from autostage.placement.costs.recomputation.segment_choices import Choice, SegmentChoices, worth

Rung = float
"""False is the lowest rung, and True the highest."""

_STEPS = 16
EVERY_RUNG = tuple(step / _STEPS for step in range(_STEPS + 1))
_EQUAL_WORTH = 1.2
"""Choices whose worth is about this near are taken as equal, and spread over the layers together."""
_SPREAD = (5**0.5 - 1) / 2
"""Sorted by the fractions of its multiples, the first few of any range of layers lie evenly apart."""


def row_of(rung: Amount) -> Index:
    """Returns the index in `EVERY_RUNG` of a rung, or of each in an array."""
    return np.rint(rung * _STEPS).astype(int) if isinstance(rung, np.ndarray) else round(rung * _STEPS)


class _Segment(NamedTuple):
    ops: slice
    borders: list[int]
    """The earlier ops whose values it reads."""
    choices: SegmentChoices


class Ladder:
    """Says for each rung which ops run again, and what stays in memory meanwhile."""

    def __init__(self, ops: OpTables, roles: OpRoles, starts: Sequence[int], pins: RecomputePins) -> None:
        """`starts` are the first ops of the segments but the first. With `pins`, the top rung is theirs."""
        self._ops, self._pins = ops, pins
        self._segments = _segments_of(roles, [0, *starts, len(roles.inputs)])
        self._levels: dict[int, tuple[ActivationLevels, Table]] = {}
        self._again: dict[int, NDArray[np.bool_]] = {}

    @cached_property
    def rungs(self) -> tuple[Rung, ...]:
        """Those that differ, from 0 up to 1."""
        costs = [(sum(c.cost for c in row), sum(c.stored_bytes for c in row)) for row in self._rows]
        between = (row for row in range(1, _STEPS) if costs[row - 1] != costs[row] != costs[-1])
        return 0.0, *(EVERY_RUNG[row] for row in between), 1.0

    def again(self, rung: Rung) -> NDArray[np.bool_]:
        """For each op, whether it runs a second time."""
        if (row := row_of(rung)) not in self._again:
            self._again[row] = np.concatenate([choice.again for choice in self._rows[row]])
        return self._again[row]

    def listed(self, rung: Rung, start: int, stop: int) -> tuple[list[int], list[int]]:
        """Returns the `plain_segments` and the `kept_ops` of a chunk of these ops."""
        plain, kept = [], list[int]()
        for segment, choice in zip(self._segments, self._rows[row_of(rung)], strict=True):
            first, last = max(segment.ops.start, start), min(segment.ops.stop, stop)
            if first < last and choice is segment.choices.plain:
                plain.append(first)
            elif first < last:
                kept += (first + np.flatnonzero(~self.again(rung)[first:last])).tolist()
        return plain, kept

    def kept_bytes(self, rung: Amount, samples: int) -> Amount:
        """Returns what the whole model keeps of one micro-batch, at a rung or at each in an array."""
        return self._kept[row_of(rung)] @ (1, samples)

    def levels(self, rung: Rung) -> tuple[ActivationLevels, Table]:
        """Returns the live bytes at each op, and among them the earlier values that its segment keeps.

        A backward pass recomputes a segment at once, which leaves it as a plain forward pass would.
        """
        if (row := row_of(rung)) not in self._levels:
            ops, choices = self._ops, self._rows[row]
            stored, borders = np.concatenate([choice.stored for choice in choices]), self._borders(choices)
            lengths = [len(choice.again) for choice in choices]
            firsts, stops = (np.repeat(ends, lengths) for ends in self._ends)
            dropped, stored_before = running_total(ops.saved - stored), running_total(stored)
            total, rebuilt = (stored + borders).cumsum(axis=0), dropped[1:] - dropped[firsts]
            waiting = stored_before[stops] - stored_before[1:] + ops.gradients_after[stops - 1]
            again = (total + rebuilt - ops.saved + self._forward + waiting) * self.again(rung)[:, None]
            backward = total + rebuilt.clip(0) + ops.backward
            self._levels[row] = (
                ActivationLevels(total, total - stored + self._forward, backward, again),
                borders,
            )
        return self._levels[row]

    @cached_property
    def _forward(self) -> Table:
        return self._ops.forward()

    @cached_property
    def _ends(self) -> NDArray[np.intp]:
        return np.array([(segment.ops.start, segment.ops.stop) for segment in self._segments]).T

    @cached_property
    def _kept(self) -> Table:
        totals = {id(choice): choice.stored for row in self._rows for choice in row}
        totals = {key: stored.sum(axis=0) for key, stored in totals.items()}
        inner = np.array([np.sum([totals[id(choice)] for choice in row], axis=0) for row in self._rows])
        return inner + [self._ops.outputs[list(self._held(row))].sum(axis=0) for row in self._rows]

    def _held(self, choices: Sequence[Choice]) -> dict[int, int]:
        """Maps each value that a later segment keeps to the first op of the first that does."""
        pairs = reversed(list(zip(self._segments, choices, strict=True)))
        return {segment.borders[at]: segment.ops.start for segment, choice in pairs for at in choice.borders}

    def _borders(self, choices: Sequence[Choice]) -> Table:
        held, borders = self._held(choices), np.zeros_like(self._ops.outputs)
        np.add.at(borders, list(held.values()), self._ops.outputs[list(held)])
        return borders

    def _pinned(self) -> list[Choice]:
        ops, layers = self._pins
        kinds = {choices: choices.of(ops or "all") for choices in {s.choices for s in self._segments}}
        pinned = [kinds[segment.choices] for segment in self._segments]
        freeing = [at for at, segment in enumerate(self._segments) if pinned[at] is not segment.choices.plain]
        counts = np.ceil(np.arange(len(freeing) + 1) * (layers or 1) - 1e-9)
        for at in np.array(freeing, int)[np.diff(counts) == 0]:
            pinned[at] = self._segments[at].choices.plain
        return pinned

    @cached_property
    def _rows(self) -> list[list[Choice]]:
        """Each rung's choice for each segment. The rungs are evenly spaced in memory and time together."""
        moves, rows = [], [[segment.choices.plain for segment in self._segments]]
        if any(self._pins):
            return [*rows * _STEPS, self._pinned()]
        for at, segment in enumerate(self._segments):
            pairs = list(pairwise(segment.choices.steps))
            grades = accumulate((round(np.log(worth(*pair)) / np.log(_EQUAL_WORTH)) for pair in pairs), min)
            for step, (grade, (before, after)) in enumerate(zip(grades, pairs, strict=True)):
                gains = before.stored_bytes - after.stored_bytes, after.cost - before.cost
                moves.append(((-grade, step, at * _SPREAD % 1), at, after, gains))
        moves.sort(key=lambda move: move[0])
        done = running_total(np.array([gains for *_, gains in moves]).reshape(-1, 2))
        progress = (done / np.maximum(done[-1], 1)).mean(axis=1)
        counts = np.searchsorted(progress, np.linspace(0, progress[-1], _STEPS + 1)).tolist()
        for first, stop in pairwise(counts):
            rows.append(list(rows[-1]))
            for _, at, choice, _ in moves[first:stop]:
                rows[-1][at] = choice
        return rows


def _segments_of(roles: OpRoles, starts: list[int]) -> list[_Segment]:
    """Segments that are alike share their choices."""
    read = []
    for start, stop in pairwise(starts):
        borders: dict[int, int] = {}
        inputs = [
            tuple(
                [at - start if at >= start else -1 - borders.setdefault(at, len(borders)) for at in sources]
            )
            for sources in roles.inputs[start:stop]
        ]
        read.append((slice(start, stop), inputs, list(borders)))
    readers = Counter(value for *_, values in read for value in values)
    facts = np.column_stack(
        [roles.work, roles.saved, roles.own, roles.outputs, roles.cost, roles.saves_operands]
    )
    sizes, segments, known = roles.outputs @ SAMPLES, [], dict[object, SegmentChoices]()
    for ops, inputs, values in read:
        border_bytes = [float(sizes[value] / readers[value]) for value in values]
        if (key := (facts[ops].tobytes(), *inputs, *border_bytes)) not in known:
            known[key] = SegmentChoices(roles, ops, inputs, border_bytes)
        segments.append(_Segment(ops, values, known[key]))
    return segments
