"""Finds which rows of a batch belong to which sample, where a collate_fn makes several rows of each."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from autostage.api.dims import divisors
from autostage.runtime.data.batch import Batch, Dimension

_PROBE_SIZE, _PROBED_PLACE = 4, 1


class SampleRows(NamedTuple):
    """How the samples lie along a batch dimension, which has outer x batch size x inner rows.

    All chosen and then all rejected answers are `(2, 1)`, and each pair in turn is `(2, 2)`.
    """

    per_sample: int = 1
    """outer x inner"""
    inner: int = 1
    """The consecutive rows of one sample."""

    def split(self, tensor: torch.Tensor, dimension: int, sizes: Sequence[int]) -> list[torch.Tensor]:
        """Returns all the rows of each run of samples, laid out as in the whole tensor."""
        by_sample = tensor.unflatten(dimension, (self.per_sample // self.inner, sum(sizes), self.inner))
        return [part.flatten(dimension, dimension + 2) for part in by_sample.split(sizes, dimension + 1)]


def find_sample_rows(
    collate: Callable[[list[Any], int], Batch],
    longest: Any,
    others: Sequence[Any],
    counts: Mapping[Dimension, int],
) -> dict[Dimension, SampleRows] | None:
    """Returns the layout of each batch dimension, given the `counts` of its rows for one sample.

    It swaps one sample of a batch for each of `others`, and sees which rows change. A wrong answer costs
    only speed, since the proof follows the rows as they are sliced. None if a slice would be no batch.
    """
    if set(counts.values()) <= {1}:
        return dict.fromkeys(counts, SampleRows())
    copies = [longest] * _PROBE_SIZE
    whole, three = collate(copies, 0), collate(copies[:3], 0)
    if three.paths != whole.paths or not all(
        _has_rows(three.tensors[index], dimension, 3, count) for (index, dimension), count in counts.items()
    ):
        return None
    swapped = [collate([*copies[:_PROBED_PLACE], other, *copies[_PROBED_PLACE + 1 :]], 0) for other in others]
    redrawn = [collate(copies, position) for position in range(1, 5)]
    if any(batch.paths != whole.paths for batch in (*swapped, *redrawn)):
        return None
    likeliest: dict[Dimension, list[SampleRows]] = {}
    for (index, dimension), count in counts.items():
        tensor = whole.tensors[index]
        layouts = [SampleRows(count, inner) for inner in divisors(count)]
        if all(_changed_rows(tensor, batch.tensors[index], dimension) == [] for batch in redrawn):
            # Offsets and indices that count through the batch are right only in the whole of it.
            layouts = [rows for rows in layouts if _is_alike_for_all_samples(tensor, dimension, rows)]
        if not layouts:
            return None
        changes = list(filter(None, (_changed_rows(tensor, b.tensors[index], dimension) for b in swapped)))
        scores = {rows: sum(_agreement(rows, changed) for changed in changes) for rows in layouts}
        likeliest[index, dimension] = [rows for rows in layouts if scores[rows] == max(scores.values())]
    # A tensor that shows nothing, such as a mask without padding, lies as the others do.
    shown = Counter(layouts[0] for layouts in likeliest.values() if len(layouts) == 1)
    return {place: max(layouts, key=shown.__getitem__) for place, layouts in likeliest.items()}


def _has_rows(tensor: torch.Tensor, dimension: int, samples: int, count: int) -> bool:
    """Whether the dimension has `count` rows for each sample, and is not one row of all their tokens."""
    is_one_row = count > 1 and dimension > 0 and tensor.shape[:dimension].numel() == 1
    return tensor.layout == torch.strided and tensor.shape[dimension] == samples * count and not is_one_row


def _changed_rows(before: torch.Tensor, after: torch.Tensor, dimension: int) -> list[int] | None:
    if before.shape != after.shape or before.dtype != after.dtype:
        return None
    differs = (before != after) & ~(before.isnan() & after.isnan())
    return differs.movedim(dimension, 0).unsqueeze(-1).flatten(1).any(1).nonzero().flatten().tolist()


def _is_alike_for_all_samples(tensor: torch.Tensor, dimension: int, rows: SampleRows) -> bool:
    first, *rest = rows.split(tensor, dimension, [1] * _PROBE_SIZE)
    return not any(_changed_rows(first, other, dimension) for other in rest)


def _agreement(rows: SampleRows, changed: list[int]) -> int:
    """Scores a layout by how many changed rows it gives to one sample, and then by where they begin.

    A collate_fn that sorts moves the swapped sample, and one that draws may change all later rows too.
    """
    owners = [row // rows.inner % _PROBE_SIZE for row in changed]
    return 2 * max(Counter(owners).values()) + (owners[0] == _PROBED_PLACE)
