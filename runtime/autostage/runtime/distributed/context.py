"""One rank's position among the ranks of a plan, and the process groups through which it reaches them."""

from collections.abc import Iterable
from datetime import timedelta
from itertools import product
from typing import get_args

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from autostage.api.dims import Axis
from autostage.api.documents.plan import Plan
from autostage.runtime.cuda.communicators import connect
from autostage.runtime.timing.clock import ActivityClock

_AXES: tuple[Axis, ...] = get_args(Axis)


class ParallelContext:
    """A rank's device, its position in the plan's `DeviceMesh`, and its process groups.

    Making a group is a collective call, so all ranks must make the same groups in the same order.
    """

    def __init__(self, plan: Plan, device: torch.device, timeout: timedelta) -> None:
        self.plan, self.dims, self.device, self._timeout = plan, plan.dims, device, timeout
        self.rank = dist.get_rank()
        position = self.dims.position(self.rank)
        self.stage, self.replica, self.tensor_rank = position.stage, position.replica, position.tensor
        self.context_rank = position.context
        self.gradient_rank = self.replica * self.dims.context + self.context_rank
        self.clock = ActivityClock(device)
        """Code that waits for another rank records that time here."""

        self.mesh = self._new_mesh()
        """Has one named dimension for each axis of `ParallelDims`."""
        self.pipeline_group = self.mesh.get_group("stage")
        self.replica_group = self.mesh.get_group("replica")
        self.context_group = self.mesh.get_group("context")
        self.tensor_group = self.mesh.get_group("tensor")

        self.host_pipeline_group = self.new_group(self.dims.groups("stage"), "gloo")
        """The ranks of `pipeline_group`, for small messages in host memory."""
        self.host_group = self.new_host_group()
        """All ranks, for small messages in host memory."""
        self.io_group = self.new_host_group()
        """Like `host_group`, but for the threads that read and write files during training."""

        for axis in reversed(_AXES):
            if axis != "stage":  # `PipelineTransfers` connects only the pairs of stages that it needs.
                connect(self.mesh.get_group(axis), device)
        alone = next((axis for axis, size in zip(_AXES, self.dims, strict=True) if size == 1), None)
        self._subgroups = {(1, 1): self.mesh.get_group(alone)} if alone else {}
        # Not the context group, whose exchanges inside a pass must not queue behind gradients and weights.
        self._subgroups[self.dims.replicas, self.dims.context] = self.replica_group
        self.gradient_group = self.gradient_subgroup(self.dims.gradient_ranks)
        """The replicas and their context groups. A weight's gradient is the mean of theirs."""
        # Made now, since only some stages may come to ask for them.
        self.shard_group = self.gradient_subgroup(plan.shard_ranks)
        """The ranks that share one copy of the sharded weights."""
        self.expert_shard_group = self.gradient_subgroup(max(plan.shard_ranks // plan.expert, 1), plan.expert)
        """The ranks that share one copy of the experts that this rank runs."""
        self.copy_group(plan.shard_ranks)
        self.copy_group(max(plan.shard_ranks, plan.expert))

    @property
    def leads_replica(self) -> bool:
        """Whether this rank reports what all ranks of its replica's stage know, such as the loss."""
        return not (self.context_rank or self.tensor_rank)

    def gradient_subgroup(self, size: int, stride: int = 1) -> dist.ProcessGroup:
        """Returns this rank's group of `ParallelDims.gradient_groups`. All ranks must ask in one order."""
        stride = stride if size > 1 else 1
        if (size, stride) not in self._subgroups:
            self._subgroups[size, stride] = self.new_group(self.dims.gradient_groups(size, stride))
        return self._subgroups[size, stride]

    def copy_group(self, ranks_per_copy: int) -> dist.ProcessGroup:
        """Returns the ranks that hold the same part of a weight, of which so many neighbours share a copy."""
        return self.gradient_subgroup(self.dims.gradient_ranks // ranks_per_copy, ranks_per_copy)

    def peer(self, **indices: int) -> int:
        """The rank whose position differs from this one's only in `indices`, as in `peer(stage=0)`."""
        return self.dims.peer(self.rank, **indices)

    def ranks_along(self, *axes: Axis) -> list[int]:
        """The ranks whose positions differ from this one's only along `axes`, with this one."""
        return next(ranks for ranks in self.dims.groups(*axes) if self.rank in ranks)

    def new_group(
        self, partition: Iterable[list[int]], backend: str | None = None, timeout: timedelta | None = None
    ) -> dist.ProcessGroup:
        """Makes a group of each list of ranks, and returns this rank's.

        A rank that is in none of them gets a placeholder, which it must not use. Without a `backend`
        the group is for tensors on the device.
        """
        group = self._unconnected_group(partition, backend, timeout)
        if backend is None:
            connect(group, self.device)
        return group

    def new_host_group(self, timeout: timedelta | None = None) -> dist.ProcessGroup:
        """Makes a group of all ranks, for tensors in host memory."""
        return self.new_group(self.dims.groups(*_AXES), "gloo", timeout)

    def _new_mesh(self) -> DeviceMesh:
        """Gives the mesh its groups, since those of `init_device_mesh` would not do.

        It takes a timeout only through private options, and reuses the default group for a dimension
        that spans all ranks, where a collective of the user's own code could get between ours.
        """
        groups = [self._unconnected_group(self.dims.groups(axis)) for axis in _AXES]
        positions = product(*map(range, self.dims))
        ranks = torch.tensor([self.dims.rank(*each) for each in positions], device="cpu").view(*self.dims)
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=_AXES)

    def _unconnected_group(
        self, partition: Iterable[list[int]], backend: str | None = None, timeout: timedelta | None = None
    ) -> dist.ProcessGroup:
        timeout = timeout or self._timeout
        groups = [(ranks, dist.new_group(ranks, timeout, backend)) for ranks in partition]  # noqa: TID251
        return next((group for ranks, group in groups if self.rank in ranks), groups[0][1])
