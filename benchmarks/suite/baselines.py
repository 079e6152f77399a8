"""DDP, FSDP, an equal-layer pipeline and a Megatron-style grid, each tuned by enumeration.

They share nothing with the planner's search. Only the simulator and the memory model are the product's.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import groupby, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autostage.api.dims import ParallelDims, divisors
from autostage.api.resources.job import Schedule
from autostage.placement.candidates.candidate import Split
from autostage.placement.candidates.problem import Problem
from autostage.placement.config.parallel_config import OpSharing, ParallelConfig
from autostage.placement.costs.memory import demand_of, usable_bytes
from autostage.placement.hardware.device import Device
from autostage.placement.schedules.table import SCHEDULE_TRAITS, order
from benchmarks.suite.layers import equal_cuts, layer_starts
from benchmarks.suite.mappings import StageNodeNames, grid_mappings, node_lists
from benchmarks.suite.techniques import context_degrees, shardings, sharings

_IN_REACH = 1.2
"""A family that is further behind the best one is not tuned to the end."""


class Setup(NamedTuple):
    """One way to run a job, whatever the costs turn out to be."""

    config: ParallelConfig
    stage_nodes: StageNodeNames
    cuts: tuple[int, ...]
    pod_per_node: bool
    rung: float
    """How much each stage recomputes."""

    def on(self, problem: Problem) -> Split:
        recompute = [self.rung] * self.config.dims.stages
        stage_nodes = [list(stage) for stage in self.stage_nodes]
        return problem.split(
            self.config, stage_nodes, list(self.cuts), recompute, pod_per_node=self.pod_per_node
        )

    def __str__(self) -> str:
        config = self.config
        options = {
            f"context {config.dims.context} ({config.context_exchange})": config.dims.context > 1,
            "sequence": config.sequence,
            f"expert {config.expert}": config.expert > 1,
            f"{config.shard_level} sharded over {config.shard_ranks}": config.sharded,
            f"recompute {self.rung:.2f}": self.rung,
            "pod per node": self.pod_per_node,
        }
        stages = ["+".join(f"{name}:{ranks}" for name, ranks in stage) for stage in self.stage_nodes]
        return (
            f"{config.dims.stages}x{config.dims.replicas}x{config.dims.tensor} {config.schedule}, "
            f"{config.microbatches} micro-batches of {config.micro_batch_size}"
            + "".join(f", {name}" for name, on in options.items() if on)
            + f" on {runs_of(stages)}"
        )


def runs_of(stages: list[str]) -> str:
    return " | ".join(f"{len(list(run))}*{stage}" for stage, run in groupby(stages))


class Tuned(NamedTuple):
    """A setup with its simulated step time."""

    step_seconds: float
    setup: Setup


def family_of(config: ParallelConfig) -> str:
    if not config.dims.splits_model and config.expert == 1:
        return "FSDP" if config.sharded else "DDP"
    plain = config.dims.devices_per_stage == 1 and config.schedule != "interleaved"
    return "pipeline" if plain else "grid"


Kinds = tuple[frozenset[Device], ...]
"""The devices of each stage."""


class _Batch(NamedTuple):
    """Setups that differ only in their links and in how they save memory."""

    floor_seconds: float
    configs: list[ParallelConfig]
    cuts: tuple[int, ...]
    kinds: Kinds
    grid_mappings: list[StageNodeNames]


class Tuner:
    """Finds the fastest setup of each family of baselines."""

    def __init__(self, problem: Problem, global_batch_size: int) -> None:
        self._problem, self._graph, self._batch = problem, problem.graph, global_batch_size
        self._nodes = [machine.node for machine in problem.cluster.machines]
        self._devices = {machine.node.name: machine.device for machine in problem.cluster.machines}
        self._layer_starts = layer_starts(problem.graph)
        self._needs: dict[tuple[ParallelConfig, int], NDArray[np.float64]] = {}

    def best(self, prune: bool = True) -> dict[str, Tuned]:
        """Returns the best of each family that fits and is in reach.

        Pruning skips only what cannot be the best.
        """
        best: dict[str, Tuned] = {}
        for batch in sorted(self._batches(), key=lambda batch: batch.floor_seconds):
            if prune and any(batch.floor_seconds > _IN_REACH * tuned.step_seconds for tuned in best.values()):
                break
            family = family_of(batch.configs[0])
            if prune and family in best and batch.floor_seconds >= best[family].step_seconds:
                continue
            for tuned in self._fitting(batch, prune):
                if family not in best or tuned.step_seconds < best[family].step_seconds:
                    best[family] = tuned
        return best

    def _fitting(self, batch: _Batch, prune: bool) -> Iterator[Tuned]:
        for config in batch.configs:
            # As in Megatron, all stages recompute alike.
            for rung in self._problem.chains.of(config.sharing).rungs(config):
                stages = range(config.dims.stages)
                if prune and not all(self._has_room(batch, config, stage, rung) for stage in stages):
                    continue
                all_fit = True
                for stage_nodes in batch.grid_mappings:
                    names = [name for stage in stage_nodes for name, _ in stage]
                    for pod_per_node in (False, True) if len(set(names)) < len(names) else (False,):
                        setup = Setup(config, stage_nodes, batch.cuts, pod_per_node, rung)
                        split = setup.on(self._problem)
                        all_fit &= split.fits
                        if split.fits:
                            yield Tuned(split.step_seconds, setup)
                if prune and all_fit:  # Saving more memory would only be slower.
                    if not rung:
                        return
                    break

    def _has_room(self, batch: _Batch, config: ParallelConfig, stage: int, rung: float) -> bool:
        """Whether a stage fits. Its need is the same on any GPU, so this spares costing most setups."""
        chain = self._problem.chains.of(config.sharing)
        rungs = chain.rungs(config)
        if (config, stage) not in self._needs:
            device = min(batch.kinds[stage])
            borders = [0, *np.searchsorted(chain.op_index, batch.cuts), chain.atoms]
            held = _held(
                config.schedule, config.dims.stages, min(config.microbatches, 3 * config.dims.stages)
            )
            self._needs[config, stage] = np.zeros(len(rungs))
            for chunk in range(stage, config.chunks, config.dims.stages):
                stats = chain.stats_of_one(
                    *map(int, borders[chunk : chunk + 2]), device, config.micro_batch_size
                )
                demand = demand_of(chain, stats, config, device, np.array(rungs))
                self._needs[config, stage] += demand.footprint(held[chunk]).device_bytes
        return self._needs[config, stage][rungs.index(rung)] <= min(map(usable_bytes, batch.kinds[stage]))

    def _degrees(self) -> Iterator[ParallelDims]:
        graph, free = self._graph, [node.free_devices for node in self._nodes]
        divisible = graph.tensor_blocks and not graph.whole_weights_reason
        for tensor, context in product(range(1, max(free) + 1 if divisible else 2), context_degrees(graph)):
            groups = sum(count // tensor for count in free) * (graph.tensor_limit % tensor == 0) // context
            for replicas in (count for count in range(1, groups + 1) if self._batch % count == 0):
                yield from (
                    ParallelDims(stages, replicas, context, tensor)
                    for stages in range(1, groups // replicas + 1)
                )

    def _batches(self) -> Iterator[_Batch]:
        lists = node_lists(self._nodes, self._devices)
        for dims in self._degrees():
            by_kinds: dict[Kinds, list[StageNodeNames]] = defaultdict(list)
            for stage_nodes in grid_mappings(lists, dims.stages, dims.gradient_ranks, dims.tensor):
                by_kinds[tuple(frozenset(self._devices[n] for n, _ in s) for s in stage_nodes)].append(
                    stage_nodes
                )
            schedules: list[Schedule] = ["1f1b", "interleaved"] if dims.stages > 1 else ["1f1b"]
            schedules += ["gpipe"] * (1 < dims.stages == dims.devices)
            for sharing, schedule in product(sharings(self._graph, dims), schedules) if by_kinds else ():
                yield from self._batches_of(dims, sharing, schedule, by_kinds)

    def _batches_of(
        self,
        dims: ParallelDims,
        sharing: OpSharing,
        schedule: Schedule,
        by_kinds: dict[Kinds, list[StageNodeNames]],
    ) -> Iterator[_Batch]:
        graph, chain, samples = self._graph, self._problem.chains.of(sharing), self._batch // dims.replicas
        # As in the planner, batch statistics are not taken over a single sample.
        sizes = [size for size in divisors(samples) if size >= graph.min_micro_batch_size]
        chunks = dims.stages * SCHEDULE_TRAITS[schedule].chunks_per_stage
        if not sizes or (cuts := equal_cuts(chain, self._layer_starts, chunks)) is None:
            return
        borders = [0, *np.searchsorted(chain.op_index, cuts), chain.atoms]
        passes = {
            device: np.diff([chain.seconds(device, size)[borders].sum(axis=1) for size in sizes])
            for device in set(self._devices.values())
        }
        options = {name: getattr(sharing, name) for name in ("sequence", "context_exchange", "expert")}
        options["runs_graph"] = graph.fused or sharing.expert > 1
        widest = max(node.free_devices for node in self._nodes)
        floors = {kinds: _floors(passes, kinds, samples // np.array(sizes)) for kinds in by_kinds}
        for at, size in enumerate(sizes):
            plain = ParallelConfig(dims, samples // size, size, schedule, False, None, **options)
            for configs, (kinds, alike) in product(
                [[plain], *shardings(graph, plain, widest)], by_kinds.items()
            ):
                yield _Batch(float(floors[kinds][at]), configs, tuple(cuts), kinds, alike)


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
