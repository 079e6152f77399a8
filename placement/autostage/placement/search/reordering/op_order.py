"""Finds another order of a graph's ops, in which contiguous cuts balance the chunks better."""

from collections.abc import Sequence

import numpy as np

from autostage.api.documents.graph import Graph
from autostage.placement.costs.ops import OpTimes
from autostage.placement.costs.ranges import running_total
from autostage.placement.hardware.device import Device
from autostage.placement.search.reordering.dag import Dag, Indices, sum_transfers
from autostage.placement.search.reordering.partition import PartitionLimits, best_split, lower_bound, thinned

_MIN_SPEEDUP = 1.01
_LIMITS = PartitionLimits(steps=60_000, visits=4_000, ideals=300, vertices=240, compiles=False)


def better_order(
    graph: Graph,
    tensor: int,
    positions: Indices,
    device_per_chunk: Sequence[Device],
    samples: int,
    link_bytes_per_second: float,
    op_times: OpTimes | None = None,
    limits: PartitionLimits = _LIMITS,
) -> list[int] | None:
    """The ops' indices in an order whose heaviest chunk is at least 1% lighter, if one is found.

    `positions` are the legal cuts, as in `Chain.op_index`, and `samples` is the micro-batch size. Within a
    chunk of the split that was found, ops keep their order.
    """
    if graph.whole_reason or len(device_per_chunk) < 2:
        return None
    atoms = Atoms(graph, tensor, positions, device_per_chunk, samples, link_bytes_per_second, op_times)
    if atoms.count <= len(device_per_chunk) or atoms.have_one_order():
        return None
    traced = atoms.heaviest_chunk_seconds(np.arange(atoms.count))
    dag = atoms.dag()
    if traced <= _MIN_SPEEDUP * lower_bound(dag):
        return None
    dag, group = thinned(dag, limits.vertices)
    split = best_split(dag.between(group[0], group[-1]), limits)
    if split.assignment is None:
        return None
    chunk = split.assignment[group]
    if atoms.heaviest_chunk_seconds(np.argsort(chunk, kind="stable")) * _MIN_SPEEDUP > traced:
        return None
    return np.argsort(chunk[atoms.of_op], kind="stable").tolist()


class Atoms:
    """The runs of ops that no legal cut divides, with their costs for one micro-batch."""

    def __init__(
        self,
        graph: Graph,
        tensor: int,
        positions: Indices,
        devices: Sequence[Device],
        samples: int,
        link_bytes_per_second: float,
        op_times: OpTimes | None = None,
    ) -> None:
        self._graph, self._tensor, self._devices = graph, tensor, devices
        ops = graph.ops
        last_input = max((index for index, op in enumerate(ops) if op.kind == "input"), default=0)
        self.of_op = np.searchsorted(positions[positions > last_input], np.arange(len(ops)), side="right")
        self.count = int(self.of_op[-1]) + 1
        times = op_times or OpTimes(graph, tensor)
        seconds = {d: np.bincount(self.of_op, times.seconds(d, samples).sum(axis=1)) for d in set(devices)}
        self._seconds = np.column_stack([seconds[device] for device in devices]).astype(float)
        sent = [(op.cut_bytes[0] + samples * op.cut_bytes[1]) * (1 + op.needs_grad) for op in ops]
        self._send_seconds = np.array(sent, dtype=float) / link_bytes_per_second
        self._reads = _pairs([(source, index) for index, op in enumerate(ops) for source in op.inputs])
        waits = _pairs([(source, index) for index, op in enumerate(ops) for source in op.after])
        edges = self.of_op[np.concatenate([self._reads, waits])]
        self._edges = edges[edges[:, 0] != edges[:, 1]]

    def have_one_order(self) -> bool:
        earlier, later = self._edges.T
        return bool(np.isin(np.arange(1, self.count - 2), earlier[later == earlier + 1]).all())

    def dag(self) -> Dag:
        """Returns the atoms as a `Dag`, sized by their weights, gradients and optimizer state."""
        graph, atom = self._graph, self.of_op.tolist()
        held = [
            p.size_bytes
            * (1 + p.trainable * (1 + graph.optimizer_state_factor))
            / (self._tensor if p.tensor_sharded else 1)
            for p in graph.parameters
        ]
        first_reader: dict[int, int] = {}
        ends = [[at] for at in atom]
        for at, op in zip(atom, graph.ops, strict=True):
            for parameter in op.parameters:
                first_reader.setdefault(parameter, at)
            for source in op.inputs:
                ends[source].append(at)
        size_bytes = np.zeros(self.count)
        np.add.at(size_bytes, list(first_reader.values()), [held[parameter] for parameter in first_reader])
        return Dag(
            seconds=self._seconds,
            size_bytes=size_bytes,
            memory_bytes=np.array([device.memory_bytes or np.inf for device in self._devices], dtype=float),
            edges=self._edges,
            transfers=sum_transfers(zip(ends, self._send_seconds.tolist(), strict=True)),
            relays=True,
        )

    def heaviest_chunk_seconds(self, order: Indices) -> float:
        """Returns the highest load under the best cuts of this order, where chunks relay all that is live."""
        made = np.argsort(order)[self.of_op]
        last_read = made.copy()
        np.maximum.at(last_read, self._reads[:, 0], made[self._reads[:, 1]])
        change = np.bincount(made, self._send_seconds) - np.bincount(
            last_read, self._send_seconds, self.count
        )
        cut = running_total(change.astype(float))
        work = running_total(self._seconds[order]).T
        closing, opening = work + cut, cut - work
        low, high = 0.0, float(work[0, -1])
        while high - low > 1e-4 * high:
            middle = (low + high) / 2
            reached = closing[0] <= middle
            for closes, opens in zip(closing[1:], opening[1:], strict=True):
                reached = closes + np.minimum.accumulate(np.where(reached, opens, np.inf)) <= middle
            low, high = (low, middle) if reached[-1] else (middle, high)
        return high


def _pairs(pairs: list[tuple[int, int]]) -> Indices:
    return np.array(pairs, dtype=np.intp).reshape(-1, 2)
