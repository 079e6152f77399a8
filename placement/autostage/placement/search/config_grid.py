"""Lists the parallel configs that a job's pins, its model and the runtime allow, on any devices."""

from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from itertools import product

from autostage.api.dims import ParallelDims, divisors
from autostage.api.documents.division import Division
from autostage.api.documents.graph import Graph
from autostage.api.documents.sharding import padding, shard_dimension
from autostage.api.resources.job import JobSpec, Parallelism
from autostage.placement.config.exchange_rules import RING, ExchangeRules
from autostage.placement.config.parallel_config import MAX_ACTIONS, ParallelConfig, RecomputePins
from autostage.placement.costs.chain import Chains
from autostage.placement.schedules.table import SCHEDULE_TRAITS
from autostage.placement.search.degrees import (
    Techniques,
    context_degrees,
    tensor_degrees,
)

_STAGE_COUNTS = (*range(1, 17), 20, 24, 28, 32, 40, 48, 64)
_MAX_MICROBATCH_CHOICES = 12


def division_of(graph: Graph, spec: JobSpec, micro_batch_size: int) -> Division:
    is_divided = micro_batch_size < spec.training.global_batch_size and not spec.training.micro_batch_size
    return graph.division if is_divided else Division()


def is_coupled(graph: Graph, spec: JobSpec) -> bool:
    """Whether a batch's samples depend on each other, so that a replica must take its own in one pass."""
    return bool(graph.coupling_reason) and not spec.training.micro_batch_size


def shards_evenly(graph: Graph, replicas: int) -> bool:
    """Whether the shards' padding is small enough for the memory model's margin to cover it."""
    sizes = Counter[tuple[int, ...]]()
    for parameter in graph.parameters:
        sizes[tuple(parameter.shape)] += parameter.size_bytes
    padded = sum(size * padding(s, replicas, shard_dimension(s, replicas)) for s, size in sizes.items())
    return padded <= max(0.02 * sizes.total(), 2**27)


def _why_one_replica(graph: Graph, spec: JobSpec) -> str | None:
    if spec.training.micro_batch_size:
        return graph.sequence_reason
    return None if graph.division.over_replicas else graph.coupling_reason


def pinned_recompute(pins: Parallelism) -> bool | None:
    """A pin on what is recomputed also asks to recompute."""
    return True if pins.recompute_ops or pins.recompute_layers else pins.recompute


def recompute_pins(pins: Parallelism) -> RecomputePins:
    """Returns the pins on what is recomputed, less those that only say "all"."""
    ops, layers = pins.recompute_ops, pins.recompute_layers
    return RecomputePins(None if ops == "all" else ops, None if layers == 1 else layers)


def _degrees(chains: Chains, spec: JobSpec, fewest: int, most: int) -> Iterator[ParallelDims]:
    """Yields the degrees to try on `fewest` to `most` devices. A new degree joins the search here."""
    pins = spec.parallelism
    batch_divisors = divisors(spec.training.global_batch_size)
    for tensor, context in product(tensor_degrees(chains.graph), context_degrees(chains.graph, spec)):
        if pins.tensor not in (None, tensor) or tensor * context > most or (pins.sequence and tensor == 1):
            continue
        for replicas in batch_divisors:
            if pins.replicas not in (None, replicas):
                continue
            one_stage = ParallelDims(replicas=replicas, context=context, tensor=tensor)
            low = -(-fewest // one_stage.devices)
            high = min(most // one_stage.devices, chains.max_chunks(tensor))
            counts = {pins.stages} if pins.stages else {*_STAGE_COUNTS, low, min(high, _STAGE_COUNTS[-1])}
            yield from (
                one_stage._replace(stages=stages) for stages in sorted(counts) if low <= stages <= high
            )


def config_grid(
    chains: Chains, spec: JobSpec, fewest: int, most: int, graph: Graph | None = None
) -> Iterator[ParallelConfig]:
    """Yields the configs on `fewest` to `most` devices. `graph` stands in for that of the `chains`."""
    graph, pins, batch = graph or chains.graph, spec.parallelism, spec.training.global_batch_size
    batch_divisors, rules = divisors(batch), ExchangeRules.of_job(spec)
    divides_evenly, techniques = cache(partial(shards_evenly, graph)), Techniques(graph, spec)
    selective, pinned = recompute_pins(pins), pinned_recompute(pins)
    needs_graph = (
        graph.fused
        or any(selective)
        or (pins.shard_level not in (None, "weights") and not graph.whole_reason)
    )
    for dims in _degrees(chains, spec, fewest, most):
        stages, replicas = dims.stages, dims.replicas
        if replicas > 1 and _why_one_replica(graph, spec):
            continue
        samples = batch // replicas
        required_size = samples if is_coupled(graph, spec) else spec.training.micro_batch_size
        sizes = [
            size
            for size in batch_divisors
            if samples % size == 0
            and required_size in (None, size)
            and pins.microbatches in (None, samples // size)
        ]
        if dims.splits_model or needs_graph:
            sizes = [
                size
                for size in sizes
                if size >= graph.min_micro_batch_size and graph.fixed_micro_batch_size in (None, size)
            ]
        if not spec.training.micro_batch_size:
            sizes = [size for size in sizes if size >= min(graph.min_micro_batch_size, batch)]
        sizes = _thinned([size for size in sizes if 2 * stages * samples // size <= MAX_ACTIONS])
        for schedule, traits in SCHEDULE_TRAITS.items():
            if schedule != "1f1b" if stages == 1 else pins.schedule not in (None, schedule):
                continue
            if stages * traits.chunks_per_stage > chains.max_chunks(dims.tensor):
                continue
            if traits.splits_backward and (pinned or (dims.gradient_ranks > 1 and rules.needs_ddp)):
                continue
            recompute = False if traits.splits_backward else pinned
            can_shard = traits.can_shard and not graph.whole_weights_reason and rules.may_shard
            for sharing in techniques.sharings(dims):
                # The other exchanges know only replicas that all hold the same weights.
                is_plain = dims.context == sharing.expert == 1
                if not (is_plain or rules.may_shard):
                    continue
                runs_graph = needs_graph or sharing.expert > 1
                for sharding in techniques.shardings(dims, sharing.expert, runs_graph or dims.splits_model):
                    sharded, ranks = sharding.sharded, (sharding.shards or replicas) * dims.context
                    if sharded and not (can_shard and divides_evenly(ranks)):
                        continue
                    for size in sizes:
                        config = ParallelConfig(
                            dims,
                            samples // size,
                            size,
                            schedule,
                            sharded,
                            recompute,
                            rules if replicas > 1 and is_plain and not sharded else RING,
                            division_of(graph, spec, size),
                            sharing.sequence,
                            sharing.context_exchange,
                            sharing.expert,
                            sharding.shards,
                            sharding.level,
                            bool(pins.offload),
                            runs_graph,
                            selective,
                        )
                        if config.actions <= MAX_ACTIONS:
                            yield config


def _thinned(sizes: list[int]) -> list[int]:
    """Keeps a few sizes, with the smallest, which needs the least memory, and the largest, the fastest."""
    if len(sizes) <= _MAX_MICROBATCH_CHOICES:
        return sizes
    last = _MAX_MICROBATCH_CHOICES - 1
    return [sizes[round(index * (len(sizes) - 1) / last)] for index in range(last + 1)]
