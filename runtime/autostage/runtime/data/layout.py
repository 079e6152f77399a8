"""Finds out, by collating a few samples, which dimensions of a batch are the batch and which vary."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from autostage.api.errors import UserError
from autostage.runtime.data.batch import Batch, Dimension
from autostage.runtime.data.sample_rows import SampleRows, find_sample_rows
from autostage.runtime.data.samples import INSPECTED_SAMPLES, SampleStream

_SCAN_SECONDS = 30.0
_SWAPPED_SAMPLES = 8

BatchDimensions = dict[Dimension, SampleRows]


@dataclass
class BatchLayout:
    """Which dimensions of a batch's tensors count samples, which vary in length, and if it can be sliced."""

    samples: SampleStream
    longest: Any
    """The largest of the probed samples."""
    batch_dimensions: BatchDimensions
    """The dimensions that grow in proportion to the number of samples, and which rows each sample has."""
    lengths: list[list[Dimension]]
    """Dimensions that vary between samples, in groups that were always equal."""
    varying_extras: set[str]
    """Paths of the parts that are not tensors and differ between batches."""
    regular: bool
    """Whether only `batch_dimensions` change with the number of samples."""
    sliceable: bool
    """Whether a slice of a collated batch is a valid smaller batch."""

    def example(self, size: int) -> Batch:
        return self.samples.collate([self.longest] * size)

    def split(self, batch: Batch, sizes: Sequence[int]) -> list[Batch]:
        """Slices a batch into parts of `sizes` samples, each sample with all of its rows."""
        pieces, total = [[tensor] * len(sizes) for tensor in batch.tensors], sum(sizes)
        for (index, dimension), rows in self.batch_dimensions.items() if len(sizes) > 1 else ():
            length = batch.tensors[index].shape[dimension]
            if rows.per_sample == 1:
                ends = [length * end // total for end in accumulate(sizes[:-1])]
                pieces[index] = list(batch.tensors[index].tensor_split(ends, dimension))
            elif length == rows.per_sample * total:
                pieces[index] = rows.split(batch.tensors[index], dimension, sizes)
            else:
                raise UserError(
                    f"{batch.paths[index]} has {length} rows for {total} samples, though the inspected "
                    f"samples had {rows.per_sample} each; give every sample as many rows, or set "
                    "training.microBatchSize",
                    "InvalidData",
                )
        return [batch.with_tensors([piece[part] for piece in pieces]) for part in range(len(sizes))]

    def scan_lengths(self) -> tuple[list[int], bool]:
        """The greatest size of each of `lengths` in the data set, and whether all of it was read."""
        greatest, deadline = [1] * len(self.lengths), time.monotonic() + _SCAN_SECONDS
        # An iterable may be endless.
        limit = None if self.samples.map_style else 20_000
        for seen, sample in enumerate(self.samples.one_pass(limit) if self.lengths else (), 1):
            tensors = self.samples.collate([sample] * 2).tensors
            for group, ((index, dimension), *_) in enumerate(self.lengths):
                greatest[group] = max(greatest[group], tensors[index].shape[dimension])
            if seen == limit or time.monotonic() > deadline:
                return greatest, False
        return greatest, True


def infer_layout(samples: SampleStream) -> BatchLayout:
    """Returns the layout of a stream's batches. It is deterministic, so all processes trace one example."""
    # Without a collate_fn nothing pads, so two samples show all that there is to see.
    limit = 2 if samples.collate_fn is None else INSPECTED_SAMPLES
    shapes: list[list[tuple[int, ...]]] = []
    varying_extras: set[str] = set()
    others: list[Any] = []
    first, longest, most, regular = None, None, -1, True
    for sample in samples.one_pass(limit):
        pair = samples.collate([sample] * 2)
        first = first or pair
        if pair.paths != first.paths or [t.ndim for t in pair.tensors] != [t.ndim for t in first.tensors]:
            regular = False
            continue
        shapes.append([tuple(tensor.shape) for tensor in pair.tensors])
        varying_extras |= _differing_extras(first, pair)
        if len(others) < _SWAPPED_SAMPLES:
            others.append(sample)
        if (elements := sum(tensor.numel() for tensor in pair.tensors)) > most:
            longest, most = sample, elements
    if first is None:
        raise UserError("the data set is empty", "InvalidData")

    two, four = samples.collate([longest] * 2), samples.collate([longest] * 4)
    varying_extras |= _differing_extras(two, four)
    regular &= two.paths == four.paths
    counts, lengths = dict[Dimension, int](), dict[tuple[int, ...], list[Dimension]]()
    sliceable = regular and not varying_extras
    for index, (small, large) in enumerate(zip(two.tensors, four.tensors, strict=True) if regular else ()):
        grown = [d for d in range(small.ndim) if small.shape[d] != large.shape[d]]
        count = small.shape[grown[0]] // 2 if len(grown) == 1 else 0
        if count and (small.shape[grown[0]], large.shape[grown[0]]) == (2 * count, 4 * count):
            counts[index, grown[0]] = count
        elif grown:
            regular = sliceable = False
        else:
            # Such a tensor may sum up the whole batch, as a count of its labels does.
            sliceable &= small.equal(large)
        for dimension in range(small.ndim):
            sizes = tuple(shape[index][dimension] for shape in shapes)
            if len(set(sizes)) > 1:
                lengths.setdefault(sizes, []).append((index, dimension))
    has_even_counts = all(counts.get(place, 1) == 1 for group in lengths.values() for place in group)
    batch_dimensions = None
    if regular and has_even_counts:
        batch_dimensions = find_sample_rows(samples.collate, longest, others, counts)
    if batch_dimensions is None:
        regular = sliceable = False
        batch_dimensions = {place: SampleRows() for place, count in counts.items() if count == 1}
    return BatchLayout(
        samples, longest, batch_dimensions, list(lengths.values()), varying_extras, regular, sliceable
    )


def same_extra(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except (ValueError, RuntimeError):  # arrays do not compare to one bool
        return False


def _differing_extras(one: Batch, other: Batch) -> set[str]:
    return {path for path, value in one.extras.items() if not same_extra(value, other.extras.get(path))}
