"""A pool of candidate cuts, and the best split whose cuts all come from it."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from autostage.placement.search.reordering import kernels
from autostage.placement.search.reordering.dag import ROUNDING, Dag, Floats, Indices
from autostage.placement.search.reordering.kernels import WORD

_MAX_CELLS = 6_000_000
_MICROSECONDS_PER_IDEAL = 20
_SIZE, _PROGRESS, _WORK = range(3)


class OutOfSteps(Exception):
    """The search has used up its steps."""


@dataclass
class StepCounter:
    """Counts the kernels' steps: each is a few nanoseconds compiled, and a hundred times that if not."""

    urgency: float
    """Scales the work that `Kernel` is told of: 0 never compiles, and infinity does at once."""
    steps: int = 0


def speeds(dag: Dag) -> Floats:
    """Weights for the devices. For any weights, the top load is at least the weighted mean load."""
    totals = dag.seconds.sum(axis=0)
    return totals.min() / totals if totals.all() else np.ones(dag.devices)


def progress(dag: Dag) -> Floats:
    """The least that each vertex adds to the weighted sum of loads."""
    return (dag.seconds * speeds(dag)).min(axis=1)


class Ideals:
    """A pool of ideals: sets of vertices that can lie before a cut.

    `kernels` describes the arrays. Ideal 0 is the empty set.
    """

    def __init__(self, dag: Dag, capacity: int, counter: StepCounter) -> None:
        self._dag, self._counter, self._speeds = dag, counter, speeds(dag)
        kinds: dict[bytes, int] = {}
        firsts = [kinds.setdefault(column.tobytes(), device) for device, column in enumerate(dag.seconds.T)]
        distinct, self._kind = np.unique(firsts, return_inverse=True)
        amounts = np.ascontiguousarray(
            np.column_stack([dag.size_bytes, progress(dag), dag.seconds[:, distinct]])
        )
        rows = [*dag.successors, *dag.predecessors, *dag.transfers_of]
        start, items = np.cumsum([0, *map(len, rows)]), np.fromiter(chain.from_iterable(rows), dtype=np.intp)
        self._graph = (start, items, amounts, dag.transfer_ends, dag.transfer_seconds)
        words = dag.vertices // WORD + 1
        self.capacity = min(capacity, _MAX_CELLS // (words + amounts.shape[1])) + dag.vertices + 2
        self._bits = np.zeros((self.capacity, words), dtype=np.int64)
        self._amounts = np.zeros((self.capacity, amounts.shape[1]))
        self._cut_seconds = np.zeros(self.capacity)
        self._first = np.zeros(self.capacity + 1, dtype=np.intp)
        self._crossing = np.zeros(
            (min(_MAX_CELLS, (self.capacity + 1) * len(dag.transfers)), 2), dtype=np.int32
        )
        self._born = np.zeros((2, dag.vertices), dtype=np.intp)
        self._count, self._whole = 1, 0
        self._offered = np.zeros(self.capacity, dtype=bool)

    def take_all(self, order: Indices, limit: int) -> bool:
        """Fills the pool with every ideal. Returns False if there are more than `limit`."""
        complete = self._restart(order, False, min(limit, self.capacity))
        self._offered[: self._count] = True
        return complete

    def take_prefixes(self, order: Indices, stride: int) -> None:
        """Fills the pool with prefixes of `order`: of every `stride`, the one with the cheapest cut."""
        while not self._restart(order, True, self.capacity):
            self._crossing = np.zeros((2 * len(self._crossing) + 1, 2), dtype=np.int32)
        costs = np.append(self._cut_seconds[: self._count], np.full(-self._count % stride, np.inf))
        self._offered[np.arange(0, self._count, stride) + costs.reshape(-1, stride).argmin(axis=1)] = True
        self._offered[[0, self._whole]] = True

    def add_window(self, order: Indices, position: int, count: int) -> None:
        """Adds about `count` ideals that differ from a prefix only in the vertices nearest to its end."""
        self._offered[position] = True
        seed, listed = self._count, self._crossing[self._first[position] : self._first[position + 1]]
        stop = self._first[seed] + len(listed)
        if seed >= self.capacity or stop > len(self._crossing):
            return
        for table in (self._bits, self._amounts, self._cut_seconds):
            table[seed] = table[position]
        self._crossing[self._first[seed] : stop], self._first[seed + 1] = listed, stop
        self._count += 1
        near = np.arange(max(position - count, 0), min(position + count, len(order)))
        near = near[np.argsort(abs(near - position + 0.25))]
        toggles = np.column_stack([order[near], np.where(near < position, -1, 1)])
        self._grow(toggles, False, min(seed + count, self.capacity))
        self._offered[seed + 1 : self._count] = True

    def best_split(self, bound: float, max_steps: int, squares: bool = False) -> Indices | None:
        """Returns the split with the least score, or sum of squared loads, that scores below `bound`."""
        dag, counter, stop = self._dag, self._counter, self._counter.steps + max_steps
        offered = np.flatnonzero(self._offered[: self._count])
        done, cut = self._amounts[offered, _PROGRESS], self._cut_seconds[offered] * self._speeds.min()
        total = self._amounts[self._whole, _PROGRESS]
        behind, ahead, slack = done + cut, total - done + cut, ROUNDING * total
        size_bytes = np.ascontiguousarray(self._amounts[: self._count, _SIZE])
        store = (self._bits, size_bytes, self._cut_seconds, self._first, self._crossing, dag.transfer_seconds)
        source, source_value, layers = np.zeros(1, dtype=np.intp), np.zeros(1), []
        for device in range(dag.devices):
            # The devices on each side of a cut must manage the work on that side, and the cut itself.
            target = offered[
                (behind <= bound * self._speeds[: device + 1].sum() + slack)
                & (ahead <= bound * self._speeds[device + 1 :].sum() + slack)
            ]
            if device == dag.devices - 1:
                target = np.array([self._whole])
            work = self._amounts[:, _WORK + self._kind[device]]
            falling = np.argsort(-work[source], kind="stable")
            source, source_value = source[falling], source_value[falling]
            nearest = np.searchsorted(-work[source], -work[target] - ROUNDING * work[self._whole])
            value, choice = np.full(len(target), np.inf if squares else bound), np.full(len(target), -1)
            if counter.urgency:  # numpy's own work matters only beside a compiled kernel.
                counter.steps += len(offered) + 20 * (len(source) + len(target))
            counter.steps += kernels.extend(
                counter.urgency * min(len(source) * len(target), max_steps),
                (target, work[target], nearest, value, choice),
                (source, work[source], source_value),
                store,
                (float(bound), float(dag.room_bytes[device]), dag.overflow_seconds, dag.relays),
                squares,
                int(stop - counter.steps),
            )
            if counter.steps > stop:
                raise OutOfSteps
            reached = choice >= 0
            if not reached.any():
                return None
            layers.append((target[reached], source[choice[reached]]))
            source, source_value = target[reached], value[reached]
        word, bit = np.divmod(np.arange(dag.vertices), WORD)
        assignment, ideal = np.zeros(dag.vertices, dtype=np.intp), self._whole
        for targets, sources in reversed(layers[1:]):
            ideal = sources[np.argmax(targets == ideal)]
            assignment += 1 - (self._bits[ideal, word] >> bit & 1)
        return assignment

    def _restart(self, order: Indices, as_chain: bool, limit: int) -> bool:
        self._offered[: self._count], self._born[:], self._count = False, 0, 1
        complete = self._grow(np.column_stack([order, np.ones_like(order)]), as_chain, limit)
        self._whole = self._count - 1
        return complete

    def _grow(self, toggles: Indices, as_chain: bool, limit: int) -> bool:
        expected = len(toggles) if as_chain else min(limit - self._count, 2 ** min(len(toggles), 30))
        self._count, steps, complete = kernels.grow(
            self._counter.urgency * expected * _MICROSECONDS_PER_IDEAL,
            toggles,
            as_chain,
            self._count,
            int(limit),
            self._graph,
            (self._bits, self._amounts, self._cut_seconds, self._first, self._crossing, self._born),
        )
        self._counter.steps += int(steps)
        return complete
