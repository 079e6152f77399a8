"""Finishes the chosen split's gradient exchange: the simplest method that is as fast, and its buckets."""

import math
from dataclasses import replace

from autostage.api.documents.gradient_exchange import GradientExchange, Routes, Tree
from autostage.api.resources.job import JobSpec
from autostage.placement.candidates.candidate import Split
from autostage.placement.config.exchange_rules import ExchangeRules
from autostage.placement.costs.timing import ring_in_effect

_MAX_SLOWDOWN = 1.02
"""A simpler exchange is taken if it makes the step at most this much longer."""
_MIB = 2**20
_LEAST_BUCKET_MIB, _MOST_BUCKET_MIB = 1, 128


def with_simplest_exchange(split: Split) -> Split:
    """Returns the split with a simpler method or fewer aggregators, if its step is about as short.

    The search compares only the exchange's own time, which the step may hide.
    """
    rules, choice = split.candidate.config.exchange, split.candidate.exchange
    simpler = (
        [] if rules.pinned else [_with_rules(split, rules._replace(methods=("ring",))), without_slots(split)]
    )
    for count in range(1, len(choice.points)):
        simpler.append(_with_rules(split, rules._replace(most_aggregators=count)))
    return next((one for one in simpler if one.step_seconds <= _MAX_SLOWDOWN * split.step_seconds), split)


def without_slots(split: Split) -> Split:
    """Returns the split with the best exchange that needs no aggregation slot."""
    rules = split.candidate.config.exchange
    if split.candidate.exchange.method not in ("aggregator", "switch"):
        return split
    return with_simplest_exchange(
        _with_rules(split, rules._replace(methods=("hierarchical", "ring"), pinned=False))
    )


def _with_rules(split: Split, rules: ExchangeRules) -> Split:
    config = replace(split.candidate.config, exchange=rules)
    return replace(split, candidate=replace(split.candidate, config=config))


def exchange_of(split: Split, spec: JobSpec) -> GradientExchange:
    config, choice = split.candidate.config, split.candidate.exchange
    if config.dims.gradient_ranks == 1 or config.sharded:
        return GradientExchange()
    routes = [one.routes for one in choice.per_stage]
    used = sorted({a for r in routes for tree in r.trees for a in (*tree.entries, *tree.parents.values())})
    own_routes = any(one.tiers or one.trees for one in routes)
    return GradientExchange(
        method=choice.method if own_routes or choice.method == "switch" else "ring",
        bucket_bytes=_MIB * (spec.parallelism.bucket_mib or _bucket_mib(split)),
        routes=[_renumbered(one, used) for one in routes] if own_routes else [],
        aggregators=[choice.points[index].name for index in used],
        compression=config.exchange.compression,
        compression_rank=config.exchange.compression_rank,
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
    """Returns the size that best trades each bucket's latency against the first one's unhidden bytes."""
    candidate = split.candidate
    config, hardware = (
        candidate.config,
        min(candidate.stage_hardware, key=lambda hardware: hardware.replica_link),
    )
    link = ring_in_effect(hardware.device, hardware.replica_link)
    rate = link.bytes_per_second / config.exchange.sent_part
    size = math.sqrt(candidate.gradient_bytes * config.dims.gradient_ranks * link.latency_seconds * rate)
    return min(max(round(size / _MIB), _LEAST_BUCKET_MIB), _MOST_BUCKET_MIB)
