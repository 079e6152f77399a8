"""The last word on a chosen split's exchange: the plainest that is about as fast, and its bucket size."""

import math
from dataclasses import replace

from autostage.api.documents.gradient_exchange import GradientExchange, Routes, Tree
from autostage.api.resources.job import JobSpec
from autostage.placement.costs.timing import ring_in_effect
from autostage.placement.gradients.rules import Rules
from autostage.placement.search.candidate import Split

_WORTH = 1.02
_MIB = 2**20
_LEAST_BUCKET_MIB, _MOST_BUCKET_MIB = 1, 128


def settled(split: Split) -> Split:
    """The search goes by the exchange's own time. A method or an aggregator stays if it shortens the step."""
    rules, choice = split.candidate.shape.exchange, split.candidate.exchange
    plainer = [] if rules.pinned else [_under(split, rules._replace(methods=("ring",))), without_slots(split)]
    for count in range(1, len(choice.points)):
        plainer.append(_under(split, rules._replace(most_aggregators=count)))
    return next((one for one in plainer if one.step_seconds <= _WORTH * split.step_seconds), split)


def without_slots(split: Split) -> Split:
    rules = split.candidate.shape.exchange
    if split.candidate.exchange.method not in ("aggregator", "switch"):
        return split
    return settled(_under(split, rules._replace(methods=("hierarchical", "ring"), pinned=False)))


def _under(split: Split, rules: Rules) -> Split:
    shape = split.candidate.shape._replace(exchange=rules)
    return replace(split, candidate=replace(split.candidate, shape=shape))


def exchange_of(split: Split, spec: JobSpec) -> GradientExchange:
    shape, choice = split.candidate.shape, split.candidate.exchange
    if shape.replicas == 1 or shape.sharded:
        return GradientExchange()
    routes = [offer.routes for offer in choice.offers]
    used = sorted({a for r in routes for tree in r.trees for a in (*tree.entries, *tree.parents.values())})
    own_routes = any(one.tiers or one.trees for one in routes)
    return GradientExchange(
        method=choice.method if own_routes or choice.method == "switch" else "ring",
        bucket_bytes=_MIB * (spec.parallelism.bucket_mib or _bucket_mib(split)),
        routes=[_renumbered(one, used) for one in routes] if own_routes else [],
        aggregators=[choice.points[index].name for index in used],
        compression=shape.exchange.compression,
        compression_rank=shape.exchange.compression_rank,
    )


def _renumbered(routes: Routes, used: list[int]) -> Routes:
    trees = [
        Tree(
            entries=list(map(used.index, tree.entries)),
            parents={used.index(child): used.index(parent) for child, parent in tree.parents.items()},
        )
        for tree in routes.trees
    ]
    return Routes(tiers=routes.tiers, trees=trees)


def _bucket_mib(split: Split) -> int:
    """Each bucket pays the latency, and the first one's bytes overlap nothing. This has the least sum."""
    candidate = split.candidate
    shape, site = candidate.shape, min(candidate.sites, key=lambda site: site.replica_link)
    link = ring_in_effect(site.device, site.replica_link)
    rate = link.bytes_per_second / shape.exchange.sent_part
    size = math.sqrt(candidate.gradient_bytes * shape.replicas * link.latency_seconds * rate)
    return min(max(round(size / _MIB), _LEAST_BUCKET_MIB), _MOST_BUCKET_MIB)
