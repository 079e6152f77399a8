"""Which ranks to time. The number of trials has a limit, however many ranks there are."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import combinations
from typing import TypeVar

from autostage.api.probe import ProbeGang, ProbePod, Span, Trial

_PAIRS = 3
"""Pairs timed in each span: the fewest whose median ignores one bad pair."""
_KINDS, _RACKS, _UPLINKS, _AT_ONCE, _RING_NODES = 4, 64, 2, 16, 16

Item = TypeVar("Item")


def trials_of(gang: ProbeGang) -> list[Trial]:
    """Returns the trials to run, from the nearest ranks to the farthest."""
    return [*_inside_nodes(gang), *_between_nodes(gang)]


def _inside_nodes(gang: ProbeGang) -> Iterator[Trial]:
    pods = gang.pods_by_rank()
    for kind in grouped(gang.ranks_by_pod(), lambda ranks: pods[ranks[0]].product)[:_KINDS]:
        if len(widest := max(kind, key=len)) > 1:
            for other in sorted({widest[1], widest[-1]}):
                yield Trial(span="pod", pattern="message", ranks=[widest[0], other])
            yield Trial(span="pod", pattern="all-reduce", ranks=list(widest))
        if len(fullest := grouped(kind, lambda ranks: pods[ranks[0]].node)[0]) > 1:
            yield Trial(span="node", pattern="message", ranks=[fullest[0][0], fullest[1][0]])


def _between_nodes(gang: ProbeGang) -> Iterator[Trial]:
    """Yields the trials between nodes, in which each node takes part through its first rank."""
    pods = gang.pods_by_rank()
    nodes = sorted(ranks[0] for ranks in grouped(range(len(pods)), lambda rank: pods[rank].node))
    racks = grouped(nodes, lambda rank: (pods[rank].zone, *pods[rank].switches))
    ways: dict[Span, list[tuple[int, int]]] = {"rack": [], "racks": [], "zones": []}
    for rack in racks:
        ways["rack"] += zip(rack[::2], rack[1::2], strict=False)
    for one, other in combinations(_spread(racks, _RACKS), 2):
        ways[_span(pods[one[0]], pods[other[0]])] += zip(one, other, strict=False)
    for span, pairs in ways.items():
        yield from (Trial(span=span, pattern="message", ranks=list(pair)) for pair in _spread(pairs, _PAIRS))
        if span == "rack" and len(racks[0]) > 1:
            yield Trial(span=span, pattern="all-reduce", ranks=racks[0][:_RING_NODES])
        if span == "racks":
            yield from _uplinks(racks[:_UPLINKS], nodes, pods)
    if len(racks) > 1:
        ring = _spread([rank for rack in racks for rank in rack], _RING_NODES)
        spans = {_span(pods[one], pods[other]) for one, other in combinations(ring, 2)}
        if widest := next((span for span in reversed(ways) if span in spans - {"rack"}), None):
            yield Trial(span=widest, pattern="all-reduce", ranks=ring)


def _uplinks(racks: list[list[int]], nodes: list[int], pods: list[ProbePod]) -> Iterator[Trial]:
    """Yields trials that fill a rack's uplink. Each sender has its own receiver, so only that is shared."""
    for rack in racks:
        outside = [rank for rank in nodes if _span(pods[rack[0]], pods[rank]) == "racks"]
        pairs = list(zip(rack[:_AT_ONCE], outside, strict=False))
        if len(pairs) > 1:
            yield Trial(span="racks", pattern="messages", ranks=[rank for pair in pairs for rank in pair])


def _span(one: ProbePod, other: ProbePod) -> Span:
    if one.zone and other.zone and one.zone != other.zone:
        return "zones"
    return "rack" if one.switches == other.switches else "racks"


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Groups the items by key, with the largest group first."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return sorted(groups.values(), key=len, reverse=True)


def _spread(items: Sequence[Item], most: int) -> list[Item]:
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]
