"""Has rank 0 read batches for all ranks, where each process would otherwise get different samples.

An order that comes from the clock, the process id or a folder's listing would make replicas repeat some
samples and lose others. A tensor or context group needs the very same values, and so the same noise too.
"""

from collections.abc import Generator, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from autostage.runtime.data.batch import Batch
from autostage.runtime.data.nondeterministic_seeds import may_seed_nondeterministically
from autostage.runtime.data.samples import SampleStream
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.identity.samples import summarize_samples

Part = TypeVar("Part")

_HOST = torch.device("cpu")


class BatchDispatcher:
    """Scatters the batches that rank 0 reads to the ranks of the first stage, each its replica's part."""

    def __init__(self, parallel: ParallelContext) -> None:
        self._dims = parallel.dims
        self.reads = parallel.rank == 0
        self._group = parallel.new_group([list(self._dims.ranks_of_stage(0))], "gloo")

    @classmethod
    def if_needed(cls, parallel: ParallelContext, samples: SampleStream) -> "BatchDispatcher | None":
        """Returns a dispatcher if the ranks may read different samples, else None.

        Every rank calls this, before it skips ahead to its position.
        """
        return (
            cls(parallel) if parallel.dims.devices_per_stage > 1 and _may_differ(samples, parallel) else None
        )

    def share(self, rounds: Iterator[list[Part]]) -> Generator[Part, None, None]:
        """Yields this replica's part of each round. Only the rank that `reads` consumes `rounds`."""
        dims = self._dims
        replicas = [dims.position(rank).replica for rank in dims.ranks_of_stage(0)]
        while True:
            parts: Any = next(rounds, [None] * dims.replicas) if self.reads else None
            received: list[Any] = [None]
            sent = parts and [parts[replica] for replica in replicas]
            dist.scatter_object_list(received, sent, group=self._group, group_src=0)
            if received[0] is None:
                return
            yield received[0]


def detached(batch: Batch) -> Batch:
    """Copies a batch, since a slice would be pickled with all of the tensor that it views."""
    return batch.to(_HOST)


def _may_differ(samples: SampleStream, parallel: ParallelContext) -> bool:
    """Whether the ranks may read different samples. Noise counts too, since it could hide another order."""
    own = None
    if not parallel.stage:
        found = summarize_samples(samples, samples.dataset, ())
        own = found, "", False  # Read by position, a replica's generators only make its own noise.
        if parallel.plan.tensor * parallel.plan.context > 1 or samples.sequential:
            own = found, samples.generator_digest, may_seed_nondeterministically(samples)
    everyone: list[Any] = [None] * parallel.plan.devices
    dist.all_gather_object(everyone, own, parallel.host_group)
    (first, generators, _), *_ = summaries = [each for each in everyone if each is not None]
    return any(
        is_suspect or digest != generators or found.length != first.length or not first.has_samples_of(found)
        for found, digest, is_suspect in summaries
    )
