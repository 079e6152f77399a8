"""Which tokens of a sequence each rank has. The parts may differ in length, or be empty."""

from collections.abc import Sequence
from dataclasses import dataclass

Spans = tuple[range, ...]
"""One rank's positions, in rising order."""


@dataclass(frozen=True)
class TokenSplit:
    """How a group divides one dimension of a tensor, which has outer x tokens x inner elements."""

    dim: int
    outer: int
    inner: int
    spans: tuple[Spans, ...]
    """For each rank of the group."""

    @property
    def counts(self) -> list[int]:
        return list(map(count, self.spans))


def count(spans: Spans) -> int:
    return sum(map(len, spans))


def even_runs(length: int, parts: int) -> list[range]:
    return [range(length * at // parts, length * (at + 1) // parts) for at in range(parts)]


def context_spans(length: int, ranks: int, zigzag: bool) -> tuple[Spans, ...]:
    """With `zigzag`, a rank has an early run and a late one, which balances causal attention."""
    if not zigzag or ranks == 1:
        return tuple((run,) for run in even_runs(length, ranks))
    runs = even_runs(length, 2 * ranks)
    return tuple((runs[rank], runs[-1 - rank]) for rank in range(ranks))


def within(spans: Spans, window: range) -> Spans:
    """Returns the positions that are in the window, counted from its start."""

    def place(position: int) -> int:
        return min(max(position - window.start, 0), len(window))

    return tuple(range(place(span.start), place(span.stop)) for span in spans)


def local_window(spans: Spans, window: range) -> range:
    """Returns the places, among a rank's own tokens, of those that are in the window."""
    before = count(within(spans, range(window.start)))
    return range(before, before + count(within(spans, window)))


def in_order(spans: Sequence[Spans]) -> list[tuple[int, range]]:
    """Returns each run's rank and its places among that rank's tokens, in the order of the sequence."""
    runs = (
        (span.start, rank, range(count(own[:at]), count(own[: at + 1])))
        for rank, own in enumerate(spans)
        for at, span in enumerate(own)
    )
    return [(rank, places) for _, rank, places in sorted(runs, key=lambda run: run[0])]
