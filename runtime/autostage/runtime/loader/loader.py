"""Serves one replica's micro-batches, step after step."""

import copy
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import accumulate, islice
from typing import cast

import torch

from autostage.api.documents.plan import Plan
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.data.batch import Batch
from autostage.runtime.data.layout import BatchLayout
from autostage.runtime.data.samples import SampleStream
from autostage.runtime.loader.dispatcher import BatchDispatcher, detached
from autostage.runtime.loader.packing import PackedBatches
from autostage.runtime.loader.workers import LoaderWorkers
from autostage.runtime.user_code.frames import summary
from autostage.runtime.user_code.plain_numbers import HeldNumber

_STEPS_FOR_A_FORK = 20
"""Workers are forked anew when training changes the data set, unless it does so more often than this."""
_TIMEOUT_SHARE = 0.25
"""The share of `peerTimeoutSeconds` that a worker may take.

The rest lets the rank read a late batch itself.
"""


def training_batches(
    layout: BatchLayout, settings: TrainingSettings, plan: Plan, replica: int | None, starts: range
) -> Generator[list[Batch], None, None]:
    """Yields each step's micro-batches for one replica, or for all if `replica` is None.

    `starts` gives each step's position in the stream of samples.
    """
    load = partial(_microbatches, layout, settings, plan, replica)
    indexed, on_gpu = not layout.samples.sequential, plan.device_type == "gpu"
    # An allocation in another thread would break the capture of a CUDA graph.
    start_workers = partial(LoaderWorkers, load, pin_ahead=on_gpu and not plan.streams)

    def unpack(packed: PackedBatches) -> list[Batch]:
        return (packed.pin_memory() if on_gpu else packed).unpack()

    # A fork would have neither the threads nor its own place in the sockets of an iterator that is under way.
    may_fork = not layout.samples.is_under_way
    changing, served = layout.samples.changed_by_training, 0
    if settings.loader_workers and may_fork and (indexed or not changing):
        # A sequential set has one order only if one process reads it.
        count, lasted = settings.loader_workers if indexed else 1, _STEPS_FOR_A_FORK
        while served < len(starts) and lasted >= _STEPS_FOR_A_FORK:
            first, forked_with = served, _values(changing)
            with closing(start_workers(starts[served:], count)) as workers:
                while served < len(starts) and _values(changing) == forked_with:
                    served += 1
                    yield unpack(cast(PackedBatches, workers.take()))
            lasted = served - first
    elif on_gpu and may_fork and not changing:
        seconds = _TIMEOUT_SHARE * settings.peer_timeout_seconds
        for packed in _prefetch_until_failure(
            partial(start_workers, starts, 1, timeout_seconds=seconds), indexed
        ):
            served += 1
            yield unpack(packed)
    yield from map(load, starts[served:])


def _values(numbers: list[HeldNumber]) -> list[object]:
    return [held.item() if isinstance(held := number.now(), torch.Tensor) else held for number in numbers]


def shared_training_batches(
    dispatcher: BatchDispatcher, layout: BatchLayout, settings: TrainingSettings, plan: Plan, starts: range
) -> Generator[list[Batch], None, None]:
    """Like `training_batches`, but rank 0 reads for all replicas and scatters the batches."""

    def by_replica(batches: list[Batch]) -> list[list[Batch]]:
        sent = map(detached, batches)
        return [list(islice(sent, plan.microbatches)) for _ in range(plan.replicas)]

    with closing(training_batches(layout, settings, plan, None, starts)) as steps:
        yield from dispatcher.share(map(by_replica, steps))


def _prefetch_until_failure(
    start_worker: Callable[[], LoaderWorkers], indexed: bool
) -> Iterator[PackedBatches]:
    """Yields batches from a worker process until it fails or is too slow.

    The user did not ask for this worker, so it must not fail a job whose data set uses threads or CUDA.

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
    layout: BatchLayout, settings: TrainingSettings, plan: Plan, replica: int | None, start: int
) -> list[Batch]:
    samples, sizes = layout.samples, plan.pass_sizes
    own = range(len(sizes))
    if replica is not None:
        own = own[replica * plan.microbatches :][: plan.microbatches]
    is_whole = layout.sliceable and not (settings.micro_batch_size or samples.collates_apart)
    if samples.collate_fn is not None and is_whole:
        # A collate_fn may pad to the longest sample or mix samples, so it sees the batch that
        # plain PyTorch would give it.
        whole = samples.batch(start, settings.global_batch_size)
        parts = layout.split(whole, sizes)
        return [parts[index] for index in own]
    starts = list(accumulate(sizes, initial=start))
    return [samples.batch(starts[i], sizes[i]) for i in own]


def evaluation_batches(
    samples: SampleStream, layout: BatchLayout | None, size: int, replica: int, replicas: int
) -> Iterator[tuple[Batch, int]]:
    """Yields (batch, samples in it) for one pass.

    A replica left without a batch repeats one as (batch, 0).

    With a `layout`, samples are collated in training's groups and then sliced, so that neither padding nor
    what a collate_fn draws depends on `size`.
    """
    for assigned in _evaluation_rounds(samples, layout, size, replicas):
        make, length = assigned[replica]
        yield make(), length


def shared_evaluation_batches(
    dispatcher: BatchDispatcher, samples: SampleStream, layout: BatchLayout | None, size: int, replicas: int
) -> Iterator[tuple[Batch, int]]:
    rounds = _evaluation_rounds(samples, layout, size, replicas)
    return dispatcher.share([(detached(make()), length) for make, length in assigned] for assigned in rounds)


def _evaluation_rounds(
    samples: SampleStream, layout: BatchLayout | None, size: int, replicas: int
) -> Iterator[list[tuple[Callable[[], Batch], int]]]:
    pieces = _evaluation_pieces(samples, layout, size)
    while assigned := list(islice(pieces, replicas)):
        yield assigned + [(assigned[0][0], 0)] * (replicas - len(assigned))


def _evaluation_pieces(
    samples: SampleStream, layout: BatchLayout | None, size: int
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
