"""Turns the whole gradients of a step's backward passes into the shards' means."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist

from autostage.api.documents.sharding import SMALL_ELEMENTS
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.distributed.local_state import real_view
from autostage.runtime.parallel.sharding.collectives import ReduceScatter, start_reductions
from autostage.runtime.parallel.sharding.shards import ShardedWeight
from autostage.runtime.parallel.sharding.whole_weights import GatheredWeight
from autostage.runtime.timing.clock import Activity


class GradientReduction:
    """Reduce-scatters one segment's gradients while the next runs, and all-reduces between the copies.

    With `each_pass` a gradient goes as soon as it is made. Otherwise it accumulates until its last term.
    """

    def __init__(
        self, parallel: ParallelContext, copies: Mapping[ShardedWeight, dist.ProcessGroup], each_pass: bool
    ) -> None:
        """`copies` has the ranks that hold the same shard of each weight."""
        self._clock, self._copies, self.each_pass = parallel.clock, copies, each_pass
        self._factor = 1 / parallel.dims.gradient_ranks
        self._terms_left = Counter[ShardedWeight]()
        self._scatters: list[ReduceScatter] = []
        self._means: dict[ShardedWeight, torch.Tensor] = {}
        self._all_reduces: list[dist.Work] = []
        self._small: dict[tuple[dist.ProcessGroup, torch.dtype], list[torch.Tensor]] = defaultdict(list)

    @contextmanager
    def step(self, terms: Counter[ShardedWeight]) -> Iterator[None]:
        """`terms` says how often each weight will be given to `add`. The parameters get their gradients."""
        self._terms_left = terms.copy()
        yield
        self.finish()
        with self._clock.doing(Activity.COMMUNICATION):
            while self._small:
                (group, _), parts = self._small.popitem()
                dist.all_reduce(bundle := torch.cat(parts), group=group)
                torch.split_with_sizes_copy(bundle, [len(part) for part in parts], out=parts)
            while self._all_reduces:
                self._all_reduces.pop().wait()
        while self._means:
            shard, mean = self._means.popitem()
            shard.parameter.grad = shard.as_dtensor(mean)

    def add(self, weights: Sequence[GatheredWeight]) -> None:
        """Notes that a segment's backward pass has added its term to these weights' gradients."""
        self.finish()
        self._terms_left.subtract(weight.shard for weight in weights)
        self._scatters = start_reductions(
            w for w in weights if self.each_pass or not self._terms_left[w.shard]
        )

    @torch.no_grad()
    def finish(self) -> None:
        """Waits for the reduce-scatters in flight, which frees their whole gradients."""
        while self._scatters:
            with self._clock.doing(Activity.COMMUNICATION):
                sums = self._scatters.pop(0).wait()
            for shard, total in sums.items():
                if shard in self._means:
                    self._means[shard].add_(total, alpha=self._factor)
                else:
                    self._means[shard] = total.mul_(self._factor)
                if not self._terms_left[shard]:
                    self._add_up_copies(shard)

    def _add_up_copies(self, shard: ShardedWeight) -> None:
        group, flat = self._copies[shard], real_view(self._means[shard]).view(-1)
        if group.size() == 1 or not len(flat):
            return
        if len(flat) < SMALL_ELEMENTS // shard.ranks:
            self._small[group, flat.dtype].append(flat)
        else:
            self._all_reduces.append(dist.all_reduce(flat, group=group, async_op=True))
