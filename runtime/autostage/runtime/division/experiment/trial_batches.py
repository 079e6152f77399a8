"""The few real samples of an experiment, as one batch and in parts."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch

from autostage.runtime.data.batch import Batch
from autostage.runtime.data.layout import BatchLayout

_MAX_TOKENS = 64
"""Longer sequences are subsampled to this many tokens."""


class TrialBatches:
    """Samples from all over the data set, collated as the loader would."""

    def __init__(self, layout: BatchLayout, count: int, smallest_part: int) -> None:
        self.smallest_part = smallest_part
        self.layout, taken = layout, list(layout.samples.one_pass(count))
        self._samples = [taken[index % len(taken)] for index in range(count)]
        self.count, self.subsamples, self.is_subsampled = count, True, False
        self.checks_shapes = False
        """Whether a size that follows the number of samples is evidence that they are ranked or paired."""

    def whole(self) -> Batch:
        return self._subsampled(self.layout.samples.collate(self._samples))

    def parts(self, sizes: Sequence[int]) -> list[Batch]:
        if self.layout.sliceable:
            return self.layout.split(self.whole(), sizes)
        ends = pairwise(accumulate(sizes, initial=0))
        return [self.layout.samples.collate(self._samples[start:stop]) for start, stop in ends]

    def _subsampled(self, batch: Batch) -> Batch:
        if not (self.subsamples and self.layout.sliceable):
            return batch
        tokens = (t for t in batch.tensors if t.ndim == 2 and not t.is_floating_point())
        lengths, tensors = {t.shape[1] for t in tokens if t.shape[1] > _MAX_TOKENS}, list(batch.tensors)
        for index, tensor in enumerate(tensors):
            for dim in (dim for dim, size in enumerate(tensor.shape) if dim and size in lengths):
                kept = torch.linspace(0, tensor.shape[dim] - 1, _MAX_TOKENS).long()
                tensors[index], self.is_subsampled = tensors[index].index_select(dim, kept), True
        return batch.with_tensors(tensors)


def doubling_sizes(count: int, smallest: int) -> list[int]:
    """Sizes that add up to `count`, such as 1, 1, 2, 4. Unequal parts show what equal ones would hide."""
    sizes = [smallest]
    while (left := count - sum(sizes)) >= smallest:
        sizes.append(sum(sizes) if left - sum(sizes) >= smallest else left)
    return sizes
