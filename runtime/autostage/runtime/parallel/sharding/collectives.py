"""The asynchronous all-gathers and reduce-scatters of a segment's weights.

One flat message for a segment would have to be copied into the weights, or out of their gradients. That pays
only for small weights, so those share a message, and each large one is sent from where it lies.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F

from autostage.api.documents.sharding import SMALL_ELEMENTS
from autostage.runtime.cuda.nccl import all_gather, as_nccl_dtype, reduce_scatter
from autostage.runtime.distributed.local_state import real_view
from autostage.runtime.parallel.sharding.shards import ShardedWeight
from autostage.runtime.parallel.sharding.whole_weights import GatheredWeight
from autostage.runtime.torch_private import foreach_copy_


def start_gathers(weights: Iterable[GatheredWeight]) -> list["AllGather"]:
    return [AllGather(bundle) for bundle in _bundles((weight, weight.dtype) for weight in weights)]


def start_reductions(weights: Iterable[GatheredWeight]) -> list["ReduceScatter"]:
    """Takes the weights' whole gradients away from them."""
    return [ReduceScatter(bundle) for bundle in _bundles((w, w.shard.parameter.dtype) for w in weights)]


def _bundles(weights: Iterable[tuple[GatheredWeight, torch.dtype]]) -> Iterable[list[GatheredWeight]]:
    bundles: dict[object, list[GatheredWeight]] = defaultdict(list)
    for weight, dtype in weights:
        is_small = weight.shard.shape.numel() < SMALL_ELEMENTS and weight.shard.dimension == 0
        bundles[(weight.shard.group, dtype) if is_small else weight].append(weight)
    return bundles.values()


class AllGather:
    """One all-gather in flight, which fills one large weight or several small ones."""

    @torch.no_grad()
    def __init__(self, weights: Sequence[GatheredWeight]) -> None:
        self._weights, first = weights, weights[0].shard
        self._sizes = [weight.shard.padded_numel for weight in weights]
        self._in_place = len(weights) == 1 and first.dimension == 0
        if self._in_place:
            self._message = weights[0].allocate()
        else:
            self._message = first.values.new_empty(first.ranks * sum(self._sizes), dtype=weights[0].dtype)
        own = self._message.view(first.ranks, -1)[first.index]
        slots = [w.shard.unpadded(slot) for w, slot in zip(weights, own.split(self._sizes), strict=True)]
        foreach_copy_(slots, [weight.shard.values for weight in weights])
        self._work = all_gather(as_nccl_dtype(self._message), as_nccl_dtype(own), first.group, async_op=True)

    @torch.no_grad()
    def wait(self) -> None:
        self._work.wait()
        weights, first = self._weights, self._weights[0].shard
        if len(weights) > 1:
            wholes = [weight.allocate().view(first.ranks, -1) for weight in weights]
            torch.split_with_sizes_copy(self._message.view(first.ranks, -1), self._sizes, 1, out=wholes)
        elif not self._in_place:
            shards = first.by_rank(weights[0].allocate())
            shards.copy_(self._message.view(shards.shape))


class ReduceScatter:
    """One reduce-scatter in flight, which holds the whole gradients of its weights."""

    @torch.no_grad()
    def __init__(self, weights: Sequence[GatheredWeight]) -> None:
        self._shards = [weight.shard for weight in weights]
        rows = [_row_for_each_rank(weight) for weight in weights]
        self._message = (rows[0] if len(rows) == 1 else torch.cat(rows, 1)).view(-1)
        self._sums = self._message.new_empty(len(self._message) // self._shards[0].ranks)
        self._work = reduce_scatter(
            real_view(self._sums), real_view(self._message), group=self._shards[0].group, async_op=True
        )

    def wait(self) -> dict[ShardedWeight, torch.Tensor]:
        """Returns the shard group's sum of each of this rank's shards."""
        self._work.wait()
        parts = self._sums.split([shard.padded_numel for shard in self._shards])
        return {shard: shard.unpadded(part) for shard, part in zip(self._shards, parts, strict=True)}


def _row_for_each_rank(weight: GatheredWeight) -> torch.Tensor:
    shard, flat = weight.shard, weight.take_gradient().reshape(-1)
    if missing := shard.padded_numel * shard.ranks - len(flat):
        flat = F.pad(flat, [0, missing])
    return shard.by_rank(flat).contiguous().view(shard.ranks, -1)
