"""What one op does to operands whose rows belong to different samples."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import fx

from autostage.runtime.capture.program import arguments, tensors, value
from autostage.runtime.division.proof.axes import SAMPLES, SampleAxes, SampleAxis
from autostage.runtime.division.proof.op_dims import (
    CLASS_LOSSES,
    PAIR_LOSSES,
    PRODUCTS,
    RESHAPES,
    VECTOR_LOSSES,
    across,
    base_name,
    contracted_in_einsum,
    einsum_letters,
)
from autostage.runtime.torch_private import tree_leaves

MEAN, SUM = 1, 2  # ATen's `reduction` argument
_REORDERING = {"sort", "argsort", "gather", "take_along_dim", "repeat_interleave"}
"""Along the batch, these and the `index_` and `scatter` ops also route tokens to experts and back."""


class RowEffect(Enum):
    """What an op does to the samples' rows, if it does not keep them apart."""

    SUM = auto()
    """It adds the rows up."""
    MEAN = auto()
    MIXES = auto()
    """Its result for one sample depends on the others."""
    UNKNOWN = auto()


@dataclass(frozen=True)
class RowsKept:
    """The result for an op that keeps the samples' rows apart. `inner` is that of its `SampleAxis`."""

    inner: int | None


def effect_on_rows(
    op: fx.Node, rows: Mapping[fx.Node, SampleAxis], positions: set[fx.Node], axes: SampleAxes
) -> RowsKept | RowEffect:
    """Returns what the op does to the rows of its operands.

    `rows` are the operands that have a sample axis, and `positions` those of them that are `arange(number
    of rows)`.
    """
    name = base_name(op)
    if name in RESHAPES and op.args[0] in rows and not isinstance(op.args[-1], torch.dtype):
        return _reshaped(op, rows[op.args[0]], axes)  # type: ignore[index]
    if name in ("index", "index_put", "masked_select"):
        return _indexed(op, rows, positions, axes)
    if is_histogram(op) and op.args[0 if name == "histc" else 2] in rows:
        return _reduced(op, rows, axes, is_mean=False)
    if (combined := _operands_combined_along_rows(op, rows)) is None:
        return RowEffect.UNKNOWN
    if name in ("repeat", "tile"):
        return _kept(op, rows, axes, same_size=False)
    reduction = (
        arguments(op).get("reduction") if "loss" in name or "entropy" in name or name == "kl_div" else 0
    )
    if not combined:
        return _reduced(op, rows, axes, reduction == MEAN) if reduction else _kept(op, rows, axes)
    if name in ("sum", "nansum", "count_nonzero", "mean"):
        return _reduced(op, rows, axes, name == "mean")
    if name in PRODUCTS - {"addmm", "baddbmm", "linear"} and combined == rows.keys():
        return _reduced(op, rows, axes, is_mean=False)
    if kept := _whole_copies(op, rows, axes):
        return kept
    return (
        RowEffect.UNKNOWN
        if name in _REORDERING or name.startswith(("index_", "scatter"))
        else RowEffect.MIXES
    )


def is_histogram(op: fx.Node) -> bool:
    """Whether the op counts, or adds up by index, into a fixed number of empty bins."""
    name, given = base_name(op), arguments(op)
    if name == "histc":
        return given["min"] != given["max"]
    if name not in ("scatter_add", "index_add") or value(op).ndim != 1:
        return False
    bins = given["self"]
    is_fixed = isinstance(value(op).shape[0], int)
    return is_fixed and base_name(bins) in ("zeros", "new_zeros") and len(bins.users) == 1


def _operands_combined_along_rows(op: fx.Node, rows: Mapping[fx.Node, SampleAxis]) -> set[fx.Node] | None:
    if base_name(op) == "einsum":
        given = arguments(op)
        return {
            node
            for index, node in enumerate(given["tensors"])
            if node in rows
            and rows[node].dim in contracted_in_einsum(given["equation"], index, value(node).ndim)
        }
    if (dims := across(op)) is None:
        return None
    return {
        node
        for argument, node in named_operands(op)
        if node in rows
        and (ndim := tensors(node)[0].ndim)
        and rows[node].dim in {dim % ndim for dim in dims(argument, ndim)}
    }


def named_operands(op: fx.Node) -> Iterator[tuple[str, fx.Node]]:
    """Yields each node that the op reads, with the name of its argument."""
    for argument, given in arguments(op).items():
        if isinstance(given, fx.Node):
            yield argument, given
        elif isinstance(given, list | tuple | dict):
            yield from ((argument, leaf) for leaf in tree_leaves(given) if isinstance(leaf, fx.Node))


def _common_inner(rows: Mapping[fx.Node, SampleAxis]) -> RowsKept | None:
    inners = {axis.inner for axis in rows.values()} - {None}
    return RowsKept(next(iter(inners), None)) if len(inners) < 2 else None


def _kept(
    op: fx.Node, rows: Mapping[fx.Node, SampleAxis], axes: SampleAxes, same_size: bool = True
) -> RowsKept | RowEffect:
    """Checks that the op's results have the same rows as its operands.

    Rows that meet at other places than their own give a result with two growing dimensions.
    """
    results = [axes.of(tensor) for tensor in tensors(op)]
    if not results or (any(map(axes.is_ragged, tensors(op))) and None in results):
        return RowEffect.UNKNOWN
    if None in results:
        return RowEffect.MIXES
    sizes = {axis.per_sample for axis in (*rows.values(), *results) if axis}
    if same_size and len(sizes) > 1:
        return RowEffect.UNKNOWN
    return _common_inner(rows) or RowEffect.MIXES


def _reduced(op: fx.Node, rows: Mapping[fx.Node, SampleAxis], axes: SampleAxes, is_mean: bool) -> RowEffect:
    if any(map(axes.growing, tensors(op))) or not _common_inner(rows) or not _are_aligned(op, rows):
        return RowEffect.MIXES
    if is_mean and any(axis.per_sample is None for axis in rows.values()):
        return RowEffect.MIXES
    if is_mean and base_name(op) in CLASS_LOSSES and not value(op.args[1]).is_floating_point():
        return RowEffect.MIXES  # It divides by a count of labels.
    return RowEffect.MEAN if is_mean else RowEffect.SUM


def _are_aligned(op: fx.Node, rows: Mapping[fx.Node, SampleAxis]) -> bool:
    """Whether the operands' rows line up. If not, every row meets every other, which a reduction hides."""
    name, given = base_name(op), arguments(op)
    if name == "einsum":
        inputs = enumerate(given["tensors"])
        letters = {
            einsum_letters(given["equation"], at, value(n).ndim)[rows[n].dim] for at, n in inputs if n in rows
        }
        return len(letters) == 1 and letters != {"."}
    if name in VECTOR_LOSSES:
        return {axis.dim for axis in rows.values()} == {0} and all(value(node).ndim <= 2 for node in rows)
    return name not in PAIR_LOSSES or len({axis.dim - value(node).ndim for node, axis in rows.items()}) == 1


def _reshaped(op: fx.Node, source: SampleAxis, axes: SampleAxes) -> RowsKept | RowEffect:
    """Finds the rows after a reshape, which keeps the distance in memory from one sample to the next."""
    before, after = value(op.args[0]), value(op)
    if (result := axes.of(after)) is None:
        return RowEffect.UNKNOWN if axes.is_ragged(after) else RowEffect.MIXES
    if source.per_sample is None or result.per_sample is None:
        return RowsKept(None) if source.dim == result.dim == 0 else RowEffect.UNKNOWN
    for inner in [source.inner] if source.inner else [source.per_sample, 1]:
        stride = inner * axes.elements_after(before, source.dim)
        new_inner, rest = divmod(stride, axes.elements_after(after, result.dim) or 1)
        if new_inner and not rest and result.per_sample % new_inner == 0:
            return RowsKept(new_inner)
    return RowEffect.UNKNOWN


def _whole_copies(op: fx.Node, rows: Mapping[fx.Node, SampleAxis], axes: SampleAxes) -> RowsKept | None:
    """Handles an op that joins, splits or repeats whole copies of the batch, as for a sample's two views."""
    name, given, kept = base_name(op), arguments(op), _common_inner(rows)
    results = [axes.of(tensor) for tensor in tensors(op)]
    if kept is None or None in results:
        return None
    if name in ("cat", "concat", "concatenate"):
        return kept if rows.keys() >= set(given["tensors"]) else None
    source = next(iter(rows.values()))
    if name == "slice" and given["step"] == 1 and not given["start"] and _is_open(given["end"]):
        return kept
    inner = kept.inner or source.per_sample
    if inner is None or any(axis is None or axis.per_sample is None for axis in results):
        return None
    if name == "repeat_interleave" and isinstance(given["repeats"], int):
        keeps_shape = given["dim"] is not None or value(given["self"]).ndim == 1
        return RowsKept(inner * given["repeats"]) if keeps_shape else None
    if name == "roll" and len(given["dims"]) == 1:
        shift = axes.number(given["shifts"][0])
        return kept if shift is not None and shift % (SAMPLES * inner) == 0 else None
    if name not in ("slice", "narrow", "split", "split_with_sizes", "chunk", "tensor_split"):
        return None
    start, step = axes.number(given.get("start") or 0), axes.number(given.get("step", 1))
    if step != 1:  # As in `x[1::2]`, it may take the same rows of each sample's run.
        is_even = step and start is not None and inner % step == 0 and 0 <= start < step
        return RowsKept(inner // step) if is_even and _is_open(given["end"]) else None
    whole_runs = all(axis and axis.per_sample and axis.per_sample % inner == 0 for axis in results)
    return RowsKept(inner) if whole_runs and start is not None and start % (SAMPLES * inner) == 0 else None


def _is_open(end: Any) -> bool:
    return end is None or (isinstance(end, int) and end >= 2**62)


def _indexed(
    op: fx.Node, rows: Mapping[fx.Node, SampleAxis], positions: set[fx.Node], axes: SampleAxes
) -> RowsKept | RowEffect:
    given = arguments(op)
    source, indices = given["self"], given.get("indices") or [given["mask"]]
    masks = [index for index in indices if index in rows and value(index).dtype in (torch.bool, torch.uint8)]
    if source not in rows:  # A look-up in a table.
        return _kept(op, rows, axes) if base_name(op) == "index" and not masks else RowEffect.UNKNOWN
    at, index = 0, None
    for index in indices:
        span = value(index).ndim if index is not None and value(index).dtype == torch.bool else 1
        if at + span > rows[source].dim:
            break
        at += span
    else:
        index = None
    if index is None or index in positions:
        return _kept(op, rows, axes)
    is_own_mask = masks == [index] and at + rows[index].dim == rows[source].dim
    if not is_own_mask or not _common_inner({node: rows[node] for node in (source, index)}):
        return RowEffect.UNKNOWN
    if base_name(op) == "index_put":
        values = rows.get(given["values"])
        return (
            RowsKept(rows[source].inner) if values is None or values.per_sample is None else RowEffect.UNKNOWN
        )
    return RowsKept(None) if axes.of(value(op)) else RowEffect.UNKNOWN
