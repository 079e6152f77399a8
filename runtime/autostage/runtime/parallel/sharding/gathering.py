"""Decides when each segment's weights are gathered, and when they are freed."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby

import torch

from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.parallel.chunks.chunk import SegmentReads
from autostage.runtime.parallel.chunks.weight_copies import copy_key
from autostage.runtime.parallel.sharding.collectives import AllGather, start_gathers
from autostage.runtime.parallel.sharding.shards import ShardedWeight
from autostage.runtime.parallel.sharding.whole_weights import GatheredWeight, RoundedWeight
from autostage.runtime.timing.clock import Activity


class WeightTable:
    """The whole forms of the weights that some segments read, which those segments share."""

    def __init__(
        self,
        segments: Sequence[SegmentReads],
        shards: Mapping[str, ShardedWeight],
        held: Mapping[str, torch.Tensor],
        trains: bool,
    ) -> None:
        plain = {name for reads in segments for name in reads.plain}
        trained = {name for reads in segments for name in reads.trained} if trains else set()
        self.gathered: dict[str, GatheredWeight] = {}
        self.rounded: dict[str, RoundedWeight] = {}
        for name in dict.fromkeys(name for reads in segments for name in reads.names if name in shards):
            dtype = shards[name].parameter.dtype if name in plain else torch.bfloat16
            self.gathered[name] = GatheredWeight(shards[name], dtype, name in trained)
        for name in dict.fromkeys(name for reads in segments for name in reads.copied):
            if name not in shards:
                self.rounded[name] = RoundedWeight(held[name])
            elif name in plain:
                self.rounded[name] = RoundedWeight(self.gathered[name].tensor)


class SegmentGather:
    """The part of a `WeightTable` that one segment reads."""

    def __init__(self, reads: SegmentReads, table: WeightTable) -> None:
        self.gathered = {name: table.gathered[name] for name in reads.names if name in table.gathered}
        self.rounded = {name: table.rounded[name] for name in reads.copied if name in table.rounded}
        self.trained = [weight for name, weight in self.gathered.items() if name in reads.trained]
        self.has_backward = reads.has_backward

    @property
    def is_empty(self) -> bool:
        return not (self.gathered or self.rounded)


class Gathering:
    """Gathers weights ahead of the segments that read them.

    With `each_pass` only the running segment and the next one have memory. Otherwise all gathers start with
    the step, and the weights stay until its end. Either way the collectives follow from the order of the
    segments alone, so all ranks of a stage start them in one order.
    """

    def __init__(self, parallel: ParallelContext, each_pass: bool) -> None:
        self._clock, self._each_pass = parallel.clock, each_pass
        self._upcoming: deque[SegmentGather] = deque()
        self._repeats = False
        self._live: dict[SegmentGather, None] = {}
        self._started: dict[GatheredWeight, list[AllGather]] = {}
        """For each weight that is not free, the gathers in flight that started with its own."""

    @contextmanager
    def over(self, order: Iterable[SegmentGather], repeats: bool = False) -> Iterator[None]:
        """Wraps passes that enter the segments in this order, again and again if it `repeats`."""
        visited = (segment for segment in order if not segment.is_empty)
        self._upcoming, self._repeats = deque(segment for segment, _ in groupby(visited)), repeats
        for segment in list(dict.fromkeys(self._upcoming))[: 1 if self._each_pass else None]:
            self._start(segment)
        yield
        for segment in list(self._live):
            self._free(segment)

    def enter(self, segment: SegmentGather) -> dict[str, torch.Tensor]:
        """Returns what the segment reads in place of the held weights, once that has arrived."""
        if segment.is_empty:
            return {}
        following = self._after(segment) if self._each_pass else None
        for other in list(self._live) if self._each_pass else ():
            if other not in (segment, following):
                self._free(other)
        self._start(segment)
        self._wait(segment)
        state = {name: weight.tensor for name, weight in segment.gathered.items()}
        state |= {copy_key(name): weight.fill() for name, weight in segment.rounded.items()}
        if following:
            self._start(following)
        return state

    def _after(self, segment: SegmentGather) -> SegmentGather | None:
        upcoming = self._upcoming
        if upcoming and upcoming[0] is segment:
            upcoming.rotate(-1) if self._repeats else upcoming.popleft()
        return upcoming[0] if upcoming else None

    def _start(self, segment: SegmentGather) -> None:
        if segment not in self._live:
            self._live[segment] = None
            missing = [weight for weight in segment.gathered.values() if weight not in self._started]
            self._started |= dict.fromkeys(missing, start_gathers(missing))

    def _wait(self, segment: SegmentGather) -> None:
        for gathers in (self._started.get(weight) for weight in segment.gathered.values()):
            if gathers:
                with self._clock.doing(Activity.COMMUNICATION):
                    while gathers:
                        gathers.pop(0).wait()

    def _free(self, segment: SegmentGather) -> None:
        self._wait(segment)
        del self._live[segment]
        for copy in segment.rounded.values():
            copy.free()
        for weight in segment.gathered.values():
            self._started.pop(weight, None)
            weight.free()
