"""Lower bounds on the step time of a parallel config, whatever its nodes and cuts.

The model is taken to divide perfectly over the fastest free devices, on the fastest links there are.
"""

import math
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from autostage.api.hardware.gpus import MAX_GPUS, NodeGpus
from autostage.api.resources.job import MAX_DEVICES
from autostage.placement.candidates.problem import Problem
from autostage.placement.config.degrees import group_size
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.chain import Chain, ChunkStats
from autostage.placement.costs.collectives import all_reduce
from autostage.placement.costs.memory import least_bytes, usable_bytes
from autostage.placement.costs.recomputation.ladder import Ladder, Rung
from autostage.placement.hardware.device import Device
from autostage.placement.hardware.link import Link
from autostage.placement.hardware.network import fastest_rate
from autostage.placement.hardware.peers import peer_link


class LowerBounds:
    """Computes, for any config, a step time that none of its plans can beat."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        machines = problem.cluster.machines
        free: Counter[Device] = Counter()
        for machine in machines:
            free[machine.device] += min(machine.node.free_devices, MAX_DEVICES)
        self._free: Counter[Device] = Counter()
        for device, count in free.items():
            self._free[replace(device, memory_bytes=None)] += count
        sizes = sorted(((usable_bytes(device), count) for device, count in free.items()), reverse=True)
        self._memory = np.array([size for size, count in sizes for _ in range(min(count, MAX_DEVICES))])
        self._widest_node = max((machine.node.free_devices for machine in machines), default=0)
        networks = [problem.topology.fabric.tcp, *filter(None, (m.node.network for m in machines))]
        self._network_rate = max(map(fastest_rate, networks))
        self._work = cache(self._weighted_work)
        self._update_rate = cache(self._fastest_update)
        self._peer_link = cache(self._fastest_peer_link)

    def of(self, config: ParallelConfig, branched: bool = False) -> float:
        """Returns the bound, which is infinite if there are too few devices or too little memory."""
        if config.dims.devices > len(self._memory) or group_size(config.dims) > self._widest_node:
            return math.inf
        chain = self._problem.chains.of(config.sharing)
        whole = self._whole(chain, config.micro_batch_size)
        width = config.dims.devices_per_stage
        # A stage is as small as its smallest device, and as slow as its slowest.
        room = self._memory[width - 1 :: width][: config.dims.stages].sum()
        rung = float(bool(config.recompute))
        if least_bytes(chain, whole, config, self._any_device, rung) > room:
            if config.recompute is not None or config.chunks > 1:
                return math.inf
            rungs = np.array(chain.rungs(config)[1:])
            fitting = rungs[least_bytes(chain, whole, config, self._any_device, rungs) <= room]
            if not len(fitting):
                return math.inf
            rung = float(fitting[0])

        ladder = chain.ladder(config) if rung and not config.runs_module else None
        work, speeds = self._work(chain, config.micro_batch_size, ladder, rung)
        speeds = speeds[width - 1 :: width][: config.dims.stages]
        traits = config.traits
        if traits.chunks_per_stage == 1 and not traits.splits_backward and not branched:
            # A stage begins after one forward pass of those before it, and ends before their last backward.
            speeds = speeds * (1 - 1 / config.microbatches) ** np.arange(config.dims.stages)
        seconds = config.microbatches * work / speeds.sum()
        if width > self._widest_node:
            link = Link(self._network_rate / group_size(config.dims), 0)
            # However the gradients are exchanged, a node sends one copy, as each of two in a ring does.
            ranks = config.dims.gradient_ranks if config.exchange.methods == ("ring",) else 2
            dense_bytes = whole.trainable_bytes - whole.expert_trainable_bytes
            sent_bytes = dense_bytes / config.dims.stages * config.exchange.sent_part
            if config.shards:  # Only a rank's shard leaves the nodes of its copy.
                sent_bytes = 0.0
            elif config.sharded:  # Half of the ring gathers the weights, at best in bf16.
                sent_bytes = (
                    sent_bytes + max(sent_bytes - whole.only_in_bf16_bytes / config.dims.stages, 0)
                ) / 2
            seconds = max(seconds, all_reduce(link, ranks, sent_bytes))
        update_seconds = whole.trainable_bytes * self._update_rate(chain) / config.dims.stages
        return float(seconds + update_seconds / config.shard_ranks)

    @property
    def _any_device(self) -> Device:
        return next(iter(self._free))

    def _whole(self, chain: Chain, samples: int) -> ChunkStats:
        return chain.stats_of_one(0, chain.atoms, self._any_device, samples)

    def _fastest_update(self, chain: Chain) -> float:
        return min(map(chain.op_times.update_seconds_per_byte, self._free))

    def _weighted_work(
        self, chain: Chain, samples: int, ladder: Ladder | None, rung: Rung
    ) -> tuple[float, NDArray[np.float64]]:
        """Returns one micro-batch's work, and each free device's speed from the fastest down.

        An atom's work is its time multiplied by the speed, on the device where that is least, so no
        device gets through more work in a second than its speed.
        """
        again = ladder.again(rung) if ladder else bool(rung)
        passes = np.array([chain.op_times.seconds(device, samples).T for device in self._free])
        times = np.add.reduceat(passes[:, 0] * (1 + again) + passes[:, 1], chain.op_index[:-1], axis=1)
        speeds = 1 / np.maximum(times.sum(axis=1), 1e-12)
        work = (times * speeds[:, None]).min(axis=0).sum()
        if (tensor := chain.tensor) > 1:
            sent = self._whole(chain, samples).in_tensor_group
            waited_bytes = sent.forward_bytes + sent.backward_bytes / (3 if chain.sharing.sequence else 1)
            work += speeds.min() * waited_bytes / self._peer_link(tensor).bytes_per_second
        counts = np.minimum(list(self._free.values()), MAX_DEVICES)
        return float(work), np.sort(np.repeat(speeds, counts))[::-1]

    def _fastest_peer_link(self, tensor: int) -> Link:
        nodes = (machine.node for machine in self._problem.cluster.machines)
        distinct = {(n.product, n.shared_by, n.free_devices, n.gpus and _links_key(n.gpus)): n for n in nodes}
        rates = (
            peer_link(node, self._problem.topology, ranks, tensor).bytes_per_second
            for node in distinct.values()
            for ranks in range(tensor, min(node.free_devices, MAX_GPUS) + 1, tensor)
        )
        return Link(max(rates, default=math.inf), 0)


def _links_key(record: NodeGpus) -> str:
    return record.model_dump_json(exclude={"gpus": {"__all__": {"uuid"}}})
