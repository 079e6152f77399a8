"""Makes NCCL's communicators at start-up.

NCCL allocates for a group on its first use, by when torch's allocator may hold all of the GPU. A rank
blocks until the group's other members arrive. All take their groups in one order, so none waits in a circle.
"""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from autostage.runtime.distributed.context import ParallelContext


class ConnectedGroups(ParallelContext):
    """Also connects each group that is made later. A pipeline connects its own pairs."""

    _started = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._started = True
        self._connect(self.tensor)
        self._connect(self.replicas)

    def own(
        self, partition: Iterable[list[int]], backend: str | None = None, timeout: timedelta | None = None
    ) -> dist.ProcessGroup:
        group = super().own(partition, backend, timeout)
        if self._started and backend is None:
            self._connect(group)
        return group

    def connect_tiers(self) -> None:
        """Their all-to-alls need a connection for each pair. Aggregators expect only a step's sums."""
        if self.summation and not self.plan.exchange.aggregators:
            self.summation.add_up([torch.zeros(self.plan.replicas, device=self.device)])

    def _connect(self, group: dist.ProcessGroup) -> None:
        if dist.get_world_size(group) > 1:  # It is -1 for a rank that is no member.
            token = torch.zeros(1, device=self.device)
            dist.all_reduce(token, group=group)
            # Each algorithm connects by itself. Large messages take the ring, as every broadcast does.
            dist.broadcast(token, group=group, group_src=0)
