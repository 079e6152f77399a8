"""Adds gradients up within a node or a rack, so that only one copy of them has to leave it."""

from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass
class DomainGroup:
    """The ranks in this rank's node or rack. The first `width` of them each own one part of the sum."""

    up: dist.ProcessGroup
    down: dist.ProcessGroup
    width: int

    def own_part(self, whole: torch.Tensor) -> torch.Tensor:
        position = self.up.rank()
        return whole.tensor_split(self.width)[position] if position < self.width else whole[:0]

    def reduce_scatter(self, whole: torch.Tensor) -> torch.Tensor:
        """Returns this rank's part of the sum. It uses all-to-all, as gloo cannot scatter uneven parts."""
        members, own = self.up.size(), self.own_part(whole)
        sizes = [len(part) for part in whole.tensor_split(self.width)] + [0] * (members - self.width)
        terms = whole.new_empty(members, len(own))
        dist.all_to_all_single(terms.view(-1), whole, [len(own)] * members, sizes, self.up)
        return torch.sum(terms, 0, out=own)

    def broadcast(self, whole: torch.Tensor) -> None:
        broadcasts = [
            dist.broadcast(part, group=self.down, group_src=owner, async_op=True)
            for owner, part in enumerate(whole.tensor_split(self.width))
            if len(part)
        ]
        for broadcast in broadcasts:
            broadcast.wait()
