"""Chooses a job's aggregation points, and builds its reduction trees over them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import cycle, islice

from autostage.api.documents.gradient_exchange import Tree
from autostage.api.hardware.topology import AggregationPoint, Node
from autostage.placement.gradients.tiers import Place, place_of

MAX_AGGREGATORS = 16


def nearest_points(
    nodes: Sequence[Node], points: Sequence[AggregationPoint], most: int | None
) -> list[AggregationPoint]:
    """Lets the racks take turns to pick the nearest free point, up to one point for each node."""
    racks, workers = list(dict.fromkeys(map(place_of, nodes))), {node.name for node in nodes}
    left, taken = list(points), []
    for rack in islice(cycle(racks), min(len(nodes), len(points), most or MAX_AGGREGATORS)):
        best = min(left, key=lambda p: (-_in_common(rack, place_of(p)), p.name in workers, p.slots, p.name))
        left.remove(best)
        taken.append(best)
    return taken


def trees_for(senders: Sequence[Place], aggregators: Sequence[Place]) -> list[Tree]:
    """Returns a tree for each aggregator, so that they share the gradient evenly.

    A domain that has an aggregator forwards a single sum. Of several aggregators, the least loaded is used.
    """
    load = Counter[int]()
    depth = max(map(len, senders))
    # Nodes that lack a tier's label form a domain of their own, so that no two domains share an aggregator.
    senders, aggregators = (
        [(*place, *[""] * depth)[:depth] for place in kind] for kind in (senders, aggregators)
    )

    def leaving(members: list[int], level: int, parents: dict[int, int]) -> list[int]:
        """Returns the members or aggregators that send out of this domain, and adds to `parents`.

        Senders are numbered from -1 down, and aggregators from 0 up.
        """
        domains = defaultdict(list)
        for member in members:
            domains[senders[~member][: level + 1]].append(member)
        ends = members
        if level < depth:
            ends = [end for domain in domains.values() for end in leaving(domain, level + 1, parents)]
        here = senders[~members[0]][:level]
        choices = [end for end in ends if end >= 0] or [
            index for index, place in enumerate(aggregators) if place[: len(here)] == here
        ]
        if not choices or (len(ends) == 1 and (level or ends[0] >= 0)):
            return ends
        head = min(choices, key=load.__getitem__)
        parents |= {end: head for end in ends if end != head}
        load[head] += len(ends)
        return [head]

    trees = []
    for _ in aggregators:
        parents: dict[int, int] = {}
        leaving([~sender for sender in range(len(senders))], 0, parents)
        entries = [parents.pop(~sender) for sender in range(len(senders))]
        trees.append(Tree(entries=entries, parents=parents))
    return trees


def _in_common(one: Place, other: Place) -> int:
    return [*(a == b for a, b in zip(one, other, strict=False)), False].index(False)
