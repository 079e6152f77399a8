"""Serves one replica's micro-batches, step after step."""

import copy
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import accumulate, islice

from autostage.api.job import TrainingSettings
from autostage.api.plan import Plan
from autostage.runtime.data.batch import Batch
from autostage.runtime.data.layout import Layout
from autostage.runtime.data.packing import PackedBatches
from autostage.runtime.data.samples import Samples
from autostage.runtime.data.workers import Workers
from autostage.runtime.user_code import summary

_PATIENCE_SHARE = 0.25
"""Of `peerTimeoutSeconds`, which leaves the rank time to read a late batch itself."""


def training_batches(
    layout: Layout, settings: TrainingSettings, plan: Plan, replica: int, starts: range
) -> Generator[list[Batch], None, None]:
    """`starts` gives each step's position in the stream of samples."""
    load = partial(_microbatches, layout, settings, plan, replica)
    indexed, on_gpu = not layout.samples.sequential, plan.device_type == "gpu"
    # An allocation in another thread would break the capture of a CUDA graph.
    start_workers = partial(Workers, load, starts, pin_ahead=on_gpu and not plan.streams)

    def unpack(packed: PackedBatches) -> list[Batch]:
        return (packed.pin_memory() if on_gpu else packed).unpack()

    # A fork would have neither the threads nor its own place in the sockets of an iterator that is under way.
    may_fork = not layout.samples.is_under_way
    if settings.loader_workers and may_fork:
        # A sequential set has one order only if one process reads it.
        with closing(start_workers(count=settings.loader_workers if indexed else 1)) as workers:
            yield from map(unpack, iter(workers.take, None))
        return
    served = 0
    if on_gpu and may_fork and not layout.samples.changed_by_training:
        seconds = _PATIENCE_SHARE * settings.peer_timeout_seconds
        for packed in _while_it_works(partial(start_workers, count=1, timeout_seconds=seconds), indexed):
            served += 1
            yield unpack(packed)
    yield from map(load, starts[served:])


def _while_it_works(start_worker: Callable[[], Workers], indexed: bool) -> Iterator[PackedBatches]:
    """Nobody asked for this worker, so a data set must not fail for it, as one with threads or CUDA would.

    A real error or hang comes again in the rank, where the user's line can be named.
    """
    with ExitStack() as stack:
        try:
            worker = stack.enter_context(closing(start_worker()))
            packed, problem = worker.take(), "was too slow"
        except Exception as error:
            packed, problem = None, f"failed ({summary(error)})"
        while packed is not None:
            yield packed
            try:
                packed = worker.take()
                # The rank would have to read a sequential set again from its start.
                while packed is None and not indexed:
                    packed = worker.take()
            except StopIteration:
                return
            except Exception as error:
                if not indexed:
                    raise
                packed, problem = None, f"failed ({summary(error)})"
    print(f"This rank now reads its batches between steps: the loader's process {problem}.", file=sys.stderr)


def _microbatches(
    layout: Layout, settings: TrainingSettings, plan: Plan, replica: int, start: int
) -> list[Batch]:
    samples, sizes, first = layout.samples, plan.pass_sizes, replica * plan.microbatches
    own = range(first, first + plan.microbatches)
    if samples.collate_fn is not None and layout.sliceable and not settings.micro_batch_size:
        # A collate_fn may pad to the longest sample or mix samples, so it sees the batch that
        # plain PyTorch would give it.
        whole = samples.batch(start, settings.global_batch_size)
        parts = layout.split(whole, sizes)
        return [parts[index] for index in own]
    starts = list(accumulate(sizes, initial=start))
    return [samples.batch(starts[i], sizes[i]) for i in own]


def evaluation_batches(
    samples: Samples, layout: Layout | None, size: int, replica: int, replicas: int
) -> Iterator[tuple[Batch, int]]:
    """One pass, as (batch, samples in it). A replica left without a batch repeats one as (batch, 0).

    With a `layout`, samples are collated in training's groups and then sliced, so that neither padding nor
    what a collate_fn draws depends on `size`.
    """
    pieces = _evaluation_pieces(samples, layout, size)
    while dealt := list(islice(pieces, replicas)):
        make, length = dealt[replica] if replica < len(dealt) else (dealt[0][0], 0)
        yield make(), length


def _evaluation_pieces(
    samples: Samples, layout: Layout | None, size: int
) -> Iterator[tuple[Callable[[], Batch], int]]:
    stream, position = samples.one_pass(), 0
    while taken := list(islice(stream, (layout and samples.group_size) or size)):
        if layout:
            lengths = [min(size, len(taken) - first) for first in range(0, len(taken), size)]
            parts = layout.split(samples.collate(taken, position), lengths)
            yield from ((partial(copy.copy, part), n) for part, n in zip(parts, lengths, strict=True))
        else:
            yield partial(samples.collate, taken, position), len(taken)
        position += len(taken)
