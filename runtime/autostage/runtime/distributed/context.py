"""One rank's place in a plan, the process groups that go with it, and the clock that times its waits."""

from collections.abc import Iterable
from datetime import timedelta
from itertools import product

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from autostage.api.documents.plan import Plan
from autostage.runtime.parallel.grad_sync.aggregators.protocol import AggregatorLinks
from autostage.runtime.parallel.grad_sync.hierarchical import HierarchicalAllReduce
from autostage.runtime.timing.clock import ActivityClock


class ParallelContext:
    """Every rank must make the same calls in the same order, as each creates groups for all."""

    def __init__(self, plan: Plan, device: torch.device, timeout: timedelta) -> None:
        self.plan, self.device, self._timeout = plan, device, timeout
        self.rank, self.clock = dist.get_rank(), ActivityClock(device)
        self.stage, self.replica, self.shard = plan.dims.position(self.rank)
        stages, replicas, shards = range(len(plan.stages)), range(plan.replicas), range(plan.tensor)
        pipelines = [[plan.dims.rank(s, r, t) for s in stages] for r, t in product(replicas, shards)]
        self.pipeline = self.own(pipelines)
        self.replicas = self.own(
            [plan.dims.rank(s, r, t) for r in replicas] for s, t in product(stages, shards)
        )
        self.tensor = self.own(
            [plan.dims.rank(s, r, t) for t in shards] for s, r in product(stages, replicas)
        )
        # Small CPU messages. Storage sends its own from other threads, so it has its own group.
        self.host_pipeline = self.own(pipelines, "gloo")
        self.host = self.own([list(range(plan.devices))], "gloo")
        self.storage = self.own([list(range(plan.devices))], "gloo")
        self.summation: HierarchicalAllReduce | None = None
        """Takes the place of an all-reduce of gradients over `replicas`."""
        self.aggregation: AggregatorLinks | None = None

    def holders(self, stages: Iterable[int]) -> dist.ProcessGroup:
        """All replicas of the given stages at this rank's tensor shard. Only members may use it."""
        plan, members = self.plan, list(product(stages, range(self.plan.replicas)))
        return self.own([plan.dims.rank(s, r, t) for s, r in members] for t in range(plan.tensor))

    def replica_mesh(self) -> DeviceMesh:
        return DeviceMesh.from_group(self.replicas, self.device.type)

    def rank_of_stage(self, stage: int) -> int:
        return self.plan.dims.rank(stage, self.replica, self.shard)

    def own(
        self, partition: Iterable[list[int]], backend: str | None = None, timeout: timedelta | None = None
    ) -> dist.ProcessGroup:
        parallel = [(ranks, dist.new_group(ranks, timeout or self._timeout, backend)) for ranks in partition]
        return next((group for ranks, group in parallel if self.rank in ranks), parallel[0][1])
