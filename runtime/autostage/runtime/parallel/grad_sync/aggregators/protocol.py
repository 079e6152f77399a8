"""What ranks and aggregators agree on: who sends which slice to whom, and in what messages.

For each slice that it sums, a rank sends a `SliceHeader` and then the chunks.
The sums come back chunk by chunk.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from itertools import count, product
from math import ceil
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from autostage.api.dims import ParallelDims
from autostage.api.documents.plan import Plan

LINKING = "aggregation/linking"
"""The ranks set this key of the store once they are ready for their `AggregatorLinks`."""

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class SliceHeader(NamedTuple):
    """The size, chunk size and dtype of the slice of gradients that follows it."""

    elements: int
    chunk_elements: int
    dtype_code: int

    @classmethod
    def of(cls, values: torch.Tensor, chunk_bytes: int) -> "SliceHeader":
        """Makes the chunks equal, since a short last one would use up a whole chunk's place in the window."""
        chunks = ceil(values.nbytes / chunk_bytes)
        return cls(len(values), ceil(len(values) / chunks), _DTYPES.index(values.dtype))

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.dtype_code]

    @property
    def chunk_sizes(self) -> list[int]:
        starts = range(0, self.elements, self.chunk_elements)
        return [min(self.chunk_elements, self.elements - start) for start in starts]


@dataclass
class ReductionTree:
    """The path along which some ranks' slices are summed. Aggregators are numbered after the ranks."""

    tag: int
    parents: dict[int, int]

    @property
    def depth(self) -> int:
        def above(member: int) -> int:
            return 1 + above(self.parents[member]) if member in self.parents else 0

        return max(map(above, self.parents))

    def children(self, member: int) -> list[int]:
        return sorted(child for child, parent in self.parents.items() if parent == member)


def header_tag(tag: int) -> int:
    """Returns the tag for headers. They run ahead, so that each receive is posted before its chunk is due."""
    return tag + 1


def replica_ranks(dims: ParallelDims, stage: int) -> list[list[int]]:
    """Returns the ranks of each of a stage's replica groups. A plan's routes name replicas, not ranks."""
    return [ranks for ranks in dims.groups("replica") if dims.position(ranks[0]).stage == stage]


def reduction_trees(plan: Plan) -> Iterator[ReductionTree]:
    tags, first = count(step=2), plan.devices
    for stage, routes in enumerate(plan.exchange.routes):
        _, teams = routes.levels(plan.replicas)
        for ranks, team, tree in product(replica_ranks(plan.dims, stage), teams, routes.trees):
            leaves = {ranks[replica]: first + tree.entries[replica] for replica in team}
            inner = {first + child: first + parent for child, parent in tree.parents.items()}
            yield ReductionTree(next(tags), leaves | inner)


class AggregatorLinks:
    """The gloo groups of all ranks and aggregators of an attempt. Making them waits for every member.

    They are not `ParallelContext` groups, because aggregators are outside the ranks' world.

    A message leaves once its receiver has asked for it. With a group for each direction, that request does
    not queue behind the data that flows the other way.
    """

    def __init__(self, plan: Plan, member: int, store: dist.Store, timeout: timedelta) -> None:
        members = plan.devices + len(plan.exchange.aggregators)

        def connected(way: str) -> Any:  # torch's stubs lack a backend's send and recv.
            return dist.ProcessGroupGloo(
                dist.PrefixStore(f"aggregation/{way}", store), member, members, timeout
            )

        self.up, self.down = connected("up"), connected("down")
