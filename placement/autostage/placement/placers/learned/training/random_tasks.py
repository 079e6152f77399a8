"""Puts a graph on a made-up cluster, for the policy to practise on."""

import random
from dataclasses import replace

from autostage.api.dims import ParallelDims
from autostage.api.documents.graph import Graph
from autostage.api.hardware.topology import DataSheet, Fabric, Network, Node, Topology
from autostage.api.resources.job import Schedule
from autostage.placement.candidates.candidate import Candidate
from autostage.placement.candidates.problem import Problem
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.mapping.device_mapping import DeviceMapping
from autostage.placement.placers.learned.local_search.chunking import KEPT, RESIDENT
from autostage.placement.placers.learned.local_search.groups import atoms_of
from autostage.placement.placers.learned.local_search.task import PlacementTask
from autostage.placement.placers.learned.training.generated_graphs import log_uniform

_DEVICES = (2, 2, 3, 4, 4, 4, 5, 6, 6, 8, 8, 8, 12)
_SCHEDULES: tuple[Schedule, ...] = ("zero-bubble", "zero-bubble", "1f1b")
_AMPLE_GIB = 2.0**20
_SHORT_OF_MEMORY = 0.25
"""The fraction of tasks whose devices have little memory."""


def random_task(graph: Graph, rng: random.Random) -> PlacementTask:
    """Returns a task with a group for each atom."""
    devices, seed = rng.choice(_DEVICES), rng.random()
    microbatches = max(round(devices * log_uniform(rng, 0.6, 6)), 2)
    config = ParallelConfig(
        ParallelDims(stages=devices),
        microbatches,
        rng.choice((1, 2, 4)),
        rng.choice(_SCHEDULES),
        False,
        False,
    )
    task = _task(graph, config, _cluster(random.Random(seed), devices, _AMPLE_GIB))
    if rng.random() < _SHORT_OF_MEMORY:
        whole = task.tables.totals[0, -1]
        needed = (2 * whole[RESIDENT] + min(microbatches, devices) * whole[KEPT]) / devices
        reserved = _AMPLE_GIB * 2**30 * 0.93 - task.tables.room_bytes.min()
        memory_gib = (needed * rng.uniform(1, 2.5) + reserved) / 0.93 / 2**30
        task = _task(graph, config, _cluster(random.Random(seed), devices, memory_gib))
    return replace(task, fewest_devices=rng.choice((1, 1, 1, devices)))


def _task(graph: Graph, config: ParallelConfig, topology: Topology) -> PlacementTask:
    problem = Problem(graph, topology, "fp32")
    stage_machines = tuple(
        ((machine, 1),) for machine in problem.cluster.machines for _ in range(machine.node.free_devices)
    )
    mapping = DeviceMapping(problem.cluster, stage_machines, config.dims, pod_per_node=True)
    return PlacementTask(
        atoms_of(problem.chains.undivided), Candidate(problem.chains.undivided, config, mapping)
    )


def _cluster(rng: random.Random, devices: int, memory_gib: float) -> Topology:
    borders = sorted(rng.sample(range(1, devices), min(rng.choice((0, 0, 1, 1, 1, 2, 3)), devices - 1)))
    sizes = [stop - start for start, stop in zip([0, *borders], [*borders, devices], strict=True)]
    teraflops, peer_rate, mixed = log_uniform(rng, 8, 60), log_uniform(rng, 8, 300), rng.random() < 0.75
    nodes, catalogue = [], {}
    for index, size in enumerate(sizes):
        slowness = log_uniform(rng, 1.2, 5) if mixed and index else 1
        catalogue[f"KIND{index}"] = DataSheet(
            memory_gib=memory_gib,
            fp32_teraflops=teraflops / slowness,
            bf16_teraflops=teraflops / slowness,
            memory_gigabytes_per_second=50 * teraflops / slowness ** rng.uniform(0.5, 1),
            nvlink_gigabytes_per_second=peer_rate / slowness,
        )
        nodes.append(
            Node(name=f"node-{index}", free_devices=size, free_memory_bytes=2**60, product=f"KIND{index}")
        )
    network = Network(
        gigabits_per_second=log_uniform(rng, 15, 400), latency_microseconds=log_uniform(rng, 5, 200)
    )
    return Topology(device_type="gpu", nodes=nodes, fabric=Fabric(tcp=network), catalogue=catalogue)
