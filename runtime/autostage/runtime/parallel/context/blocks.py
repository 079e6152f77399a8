"""The pairs of a rank's queries and another's keys that a ring attends to, and the mask of each."""

import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

from autostage.runtime.parallel.tokens.parts import Spans, count

TILE_TOKENS = 4096
"""The longest side of a block that has a mask of its own."""
_HIDING = -1e8
"""A bias below this leaves nothing of a score in fp32."""


class TiledMask(NamedTuple):
    """A mask that is built one tile at a time."""

    tile: Callable[[range, range], torch.Tensor]
    """(positions of queries, positions of keys) -> their part, which may broadcast."""
    reach: int = 0
    """Unless 0, a query sees at most itself and the `reach - 1` keys before it."""


class Run(NamedTuple):
    """Some consecutive tokens of a rank."""

    positions: range
    places: slice
    """Among the rank's own."""


class AttentionBlock(NamedTuple):
    """Queries and keys for one call of a kernel."""

    queries: slice
    keys: slice
    is_causal: bool = False
    mask: Callable[[], torch.Tensor] | None = None


def blocks_of(
    queries: Spans, keys: Spans, is_causal: bool, mask: TiledMask | None, device: torch.device
) -> Iterator[AttentionBlock]:
    """Leaves out the blocks that are known, on the host, to be wholly hidden."""
    if not count(queries) or not count(keys):
        return
    if mask is None and (
        not is_causal or queries == keys
    ):  # Positions rise, so the order of places is theirs.
        yield AttentionBlock(slice(0, count(queries)), slice(0, count(keys)), is_causal)
    elif mask is None:
        yield from _causal_blocks(queries, keys, device)
    else:
        for (rows, at), (columns, of) in product(_runs(queries, TILE_TOKENS), _runs(keys, TILE_TOKENS)):
            if not mask.reach or (columns[0] <= rows[-1] and rows[0] - columns[-1] < mask.reach):
                yield AttentionBlock(at, of, mask=partial(mask.tile, rows, columns))


def with_causality(mask: TiledMask, device: torch.device) -> TiledMask:
    """Also hides all later keys. The fused kernels do so if they get both a mask and `is_causal`."""

    def tile(rows: range, columns: range) -> torch.Tensor:
        given, past = mask.tile(rows, columns), _causal_tile(device, rows, columns)
        return given.where(past, -math.inf) if given.is_floating_point() else given & past

    return TiledMask(tile, mask.reach or sys.maxsize)


def without_absorbed_scores(
    mask: TiledMask, query: torch.Tensor, queries: Spans, keys: int
) -> tuple[TiledMask, torch.Tensor]:
    """Makes an additive mask hide with -inf, since a log-sum-exp near its own low values cannot be merged.

    A query whose keys all have such a value gives equal weight to those with the highest. So does a query of
    zeros, which the result has in its place.
    """
    highest = {
        rows: torch.stack(
            [
                mask.tile(rows, run.positions).to(query.dtype).amax(-1, True)
                for run in _runs((range(keys),), TILE_TOKENS)
            ]
        ).amax(0)
        for rows, _ in _runs(queries, TILE_TOKENS)
    }

    def tile(rows: range, columns: range) -> torch.Tensor:
        bias, top = mask.tile(rows, columns).to(query.dtype), highest[rows]
        hiding = bias.masked_fill(bias <= _HIDING, -math.inf)
        return hiding.masked_fill_((bias == top) & (top <= _HIDING) & top.isfinite(), 0)

    absorbed = [(top <= _HIDING).expand(*query.shape[:2], len(rows), 1) for rows, top in highest.items()]
    return TiledMask(tile), query.masked_fill(torch.cat(absorbed, 2), 0) if absorbed else query


def _causal_blocks(queries: Spans, keys: Spans, device: torch.device) -> Iterator[AttentionBlock]:
    """In a zigzag, all queries see another rank's first run of keys, or the last run of queries sees all."""
    pairs = [(q, k) for q, k in product(_runs(queries), _runs(keys)) if k.positions[0] <= q.positions[-1]]
    if not pairs:
        return
    rows, columns = ({each.positions: each.places for each in side} for side in zip(*pairs, strict=True))
    if max(run[-1] for run in columns) <= min(run[0] for run in rows):
        yield AttentionBlock(
            slice(pairs[0][0].places.start, count(queries)), slice(0, pairs[-1][1].places.stop)
        )
    else:  # as when queries and keys differ in number
        causal = TiledMask(partial(_causal_tile, device), reach=sys.maxsize)
        yield from blocks_of(queries, keys, False, causal, device)


def _causal_tile(device: torch.device, rows: range, columns: range) -> torch.Tensor:
    return torch.ones(len(rows), len(columns), dtype=torch.bool, device=device).tril(
        rows.start - columns.start
    )


def _runs(spans: Spans, longest: int = sys.maxsize) -> Iterator[Run]:
    place = 0
    for span in spans:
        for start in range(0, len(span), longest):
            positions = span[start : start + longest]
            yield Run(positions, slice(place, place + len(positions)))
            place += len(positions)
