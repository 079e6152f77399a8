"""DDP, FSDP, an equal-layer pipeline and a Megatron-style grid, each tuned by enumeration.

They share nothing with the planner's search. Only the simulator and the memory model are the product's.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autostage.api.resources.job import Schedule
from autostage.placement.costs.memory import demand_of, usable_bytes
from autostage.placement.hardware.device import Device
from autostage.placement.search.candidate import Split
from autostage.placement.search.problem import Problem
from autostage.placement.search.shapes import Shape
from autostage.placement.simulation.schedules import TRAITS, order
from benchmarks.suite.layers import equal_cuts, layer_starts
from benchmarks.suite.seatings import Seats, node_lists, seatings

_IN_REACH = 1.2
"""A family that is further behind the best one is not tuned to the end."""


class Setup(NamedTuple):
    """One way to run a job, whatever the costs turn out to be."""

    shape: Shape
    seats: Seats
    cuts: tuple[int, ...]
    pod_per_node: bool

    def on(self, problem: Problem) -> Split:
        recompute = [bool(self.shape.recompute)] * self.shape.stages
        seats = [list(stage) for stage in self.seats]
        return problem.split(self.shape, seats, list(self.cuts), recompute, pod_per_node=self.pod_per_node)

    def __str__(self) -> str:
        shape = self.shape
        options = {"sharded": shape.sharded, "recompute": shape.recompute, "pod per node": self.pod_per_node}
        stages = ["+".join(f"{name}:{ranks}" for name, ranks in stage) for stage in self.seats]
        return (
            f"{shape.stages}x{shape.replicas}x{shape.tensor} {shape.schedule}, "
            f"{shape.microbatches} micro-batches of {shape.micro_batch_size}"
            + "".join(f", {name}" for name, on in options.items() if on)
            + f" on {runs_of(stages)}"
        )


def runs_of(stages: list[str]) -> str:
    return " | ".join(f"{len(list(run))}*{stage}" for stage, run in groupby(stages))


class Tuned(NamedTuple):
    step_seconds: float
    setup: Setup


def family_of(shape: Shape) -> str:
    if shape.stages == shape.tensor == 1:
        return "FSDP" if shape.sharded else "DDP"
    plain = shape.replicas == shape.tensor == 1 and shape.schedule != "interleaved"
    return "pipeline" if plain else "grid"


Kinds = tuple[frozenset[Device], ...]
"""The devices of each stage."""


class _Batch(NamedTuple):
    """Setups that differ only in their links."""

    floor_seconds: float
    shape: Shape
    cuts: tuple[int, ...]
    kinds: Kinds
    seatings: list[Seats]


class Tuner:
    def __init__(self, problem: Problem, global_batch_size: int) -> None:
        self._problem, self._graph, self._batch = problem, problem.graph, global_batch_size
        self._nodes = [machine.node for machine in problem.cluster.machines]
        self._devices = {machine.node.name: machine.device for machine in problem.cluster.machines}
        self._layer_starts = layer_starts(problem.graph)
        self._needs: dict[tuple[Shape, int], float] = {}

    def best(self, prune: bool = True) -> dict[str, Tuned]:
        """For each family that fits and is in reach. Pruning skips only what cannot be the best."""
        best: dict[str, Tuned] = {}
        for batch in sorted(self._batches(), key=lambda batch: batch.floor_seconds):
            if prune and any(batch.floor_seconds > _IN_REACH * tuned.step_seconds for tuned in best.values()):
                break
            family = family_of(batch.shape)
            if prune and family in best and batch.floor_seconds >= best[family].step_seconds:
                continue
            for tuned in self._fitting(batch, prune):
                if family not in best or tuned.step_seconds < best[family].step_seconds:
                    best[family] = tuned
        return best

    def _fitting(self, batch: _Batch, prune: bool) -> Iterator[Tuned]:
        for shape in (batch.shape, batch.shape._replace(recompute=True)):
            if prune and not all(self._has_room(batch, shape, stage) for stage in range(shape.stages)):
                continue
            all_fit = True
            for seats in batch.seatings:
                names = [name for stage in seats for name, _ in stage]
                for pod_per_node in (False, True) if len(set(names)) < len(names) else (False,):
                    setup = Setup(shape, seats, batch.cuts, pod_per_node)
                    split = setup.on(self._problem)
                    all_fit &= split.fits
                    if split.fits:
                        yield Tuned(split.step_seconds, setup)
            if prune and all_fit:  # Recomputation would only be slower.
                return

    def _has_room(self, batch: _Batch, shape: Shape, stage: int) -> bool:
        """A stage needs as much on any GPU, so most misfits are told without costing a whole setup."""
        if (shape, stage) not in self._needs:
            chain, device = self._problem.chains[shape.tensor], min(batch.kinds[stage])
            borders = [0, *np.searchsorted(chain.op_index, batch.cuts), chain.atoms]
            held = _held(shape.schedule, shape.stages, min(shape.microbatches, 3 * shape.stages))
            self._needs[shape, stage] = 0
            for chunk in range(stage, shape.chunks, shape.stages):
                share = chain.share(borders[chunk], borders[chunk + 1], device, shape.micro_batch_size)
                demand = demand_of(chain, share, shape, device, bool(shape.recompute))
                self._needs[shape, stage] += float(demand.footprint(held[chunk]).device_bytes)
        return self._needs[shape, stage] <= min(map(usable_bytes, batch.kinds[stage]))

    def _grids(self) -> Iterator[tuple[int, int, int]]:
        graph, free = self._graph, [node.free_devices for node in self._nodes]
        divisible = graph.tensor_blocks and not graph.whole_weights_reason
        for tensor in range(1, max(free) + 1 if divisible else 2):
            groups = sum(count // tensor for count in free) * (graph.tensor_limit % tensor == 0)
            for replicas in range(1, groups + 1):
                if self._batch % replicas == 0:
                    yield from ((stages, replicas, tensor) for stages in range(1, groups // replicas + 1))

    def _batches(self) -> Iterator[_Batch]:
        lists = node_lists(self._nodes, self._devices)
        for stages, replicas, tensor in self._grids():
            by_kinds: dict[Kinds, list[Seats]] = defaultdict(list)
            for seats in seatings(lists, stages, replicas, tensor):
                by_kinds[tuple(frozenset(self._devices[n] for n, _ in s) for s in seats)].append(seats)
            chain, samples = self._problem.chains[tensor], self._batch // replicas
            # As in the planner, batch statistics are not taken over a single sample.
            smallest = self._graph.min_micro_batch_size
            sizes = [size for size in range(smallest, samples + 1) if samples % size == 0]
            schedules: list[Schedule] = ["1f1b", "interleaved"] if stages > 1 else ["1f1b"]
            if stages > 1 and replicas == tensor == 1:
                schedules.append("gpipe")
            for schedule in schedules if sizes else ():
                traits = TRAITS[schedule]
                cuts = equal_cuts(chain, self._layer_starts, stages * traits.chunks_per_stage)
                if cuts is None:
                    continue
                borders = [0, *np.searchsorted(chain.op_index, cuts), chain.atoms]
                passes = {
                    device: np.diff([chain.seconds(device, size)[borders].sum(axis=1) for size in sizes])
                    for device in set(self._devices.values())
                }
                shards = replicas > 1 and traits.shards and not self._graph.whole_weights_reason
                for kinds, alike in by_kinds.items():
                    for size, floor in zip(
                        sizes, _floors(passes, kinds, samples // np.array(sizes)), strict=True
                    ):
                        for sharded in (False, True) if shards else (False,):
                            shape = Shape(
                                stages, replicas, tensor, samples // size, size, schedule, sharded, False
                            )
                            yield _Batch(float(floor), shape, tuple(cuts), kinds, alike)


@cache
def _held(schedule: Schedule, stages: int, microbatches: int) -> list[int]:
    """More micro-batches never hold fewer at once, and their orders are slow to build."""
    return order(schedule, stages, microbatches).in_flight


def _floors(
    passes: dict[Device, NDArray[np.float64]], kinds: Kinds, microbatches: NDArray[np.int64]
) -> NDArray[np.float64]:
    """The step with free links: a stage's own passes, and one trip each way through the stages before it.

    `passes` has a row for each micro-batch size and a column for each chunk.
    """
    stages = len(kinds)
    chunks = np.stack(
        [np.max([passes[d][:, s::stages] for d in stage], axis=0) for s, stage in enumerate(kinds)], 1
    )
    waiting = chunks[:, :, 0].cumsum(axis=1) - chunks[:, :, 0]
    return (microbatches[:, None] * chunks.sum(axis=2) + waiting).max(axis=1)
