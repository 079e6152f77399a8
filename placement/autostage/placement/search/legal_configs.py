"""Lists the parallel configs that a job's pins, its model and the runtime allow, on any devices."""

from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from itertools import product

from autostage.api.dims import ParallelDims, divisors
from autostage.api.documents.division import Division
from autostage.api.documents.graph import Graph
from autostage.api.documents.sharding import padding, shard_dimension
from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec, Parallelism
from autostage.placement.config.degrees import pinned_dims
from autostage.placement.config.exchange_rules import RING, ExchangeRules
from autostage.placement.config.parallel_config import MAX_ACTIONS, ParallelConfig
from autostage.placement.costs.chain import Chains
from autostage.placement.schedules.table import SCHEDULE_TRAITS
from autostage.placement.search.degrees import (
    Techniques,
    context_degrees,
    expert_degrees,
    has_sequence,
    tensor_degrees,
)

_STAGE_COUNTS = (*range(1, 17), 20, 24, 28, 32, 40, 48, 64)
_MAX_MICROBATCH_CHOICES = 12
_NO_OBSTACLE = (
    "placer",
    "pod_layout",
    "gradient_exchange",
    "bucket_mib",
    "streams",
    "offload",
    "recompute_ops",
    "recompute_layers",
)


def legal_configs(chains: Chains, spec: JobSpec) -> list[ParallelConfig]:
    """Raises a UserError that names the obstacle if there is no config."""
    _check_pins(chains, spec)
    configs = list(_configs(chains, spec, spec.devices.min, spec.max_devices))
    if not configs:
        _refuse_if_coupled(chains, spec)
        raise UserError(_why_none(chains, spec), "NoLegalPlan")
    if spec.parallelism.schedule:
        configs = [config for config in configs if config.schedule == spec.parallelism.schedule] or configs
    if spec.parallelism.gradient_exchange in ("hierarchical", "aggregator"):
        configs = [config for config in configs if config.dims.replicas > 1] or configs
    return configs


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


def _check_pins(chains: Chains, spec: JobSpec) -> None:
    graph, pins = chains.graph, spec.parallelism
    dims = pinned_dims(pins)
    stages, tensor = dims.stages, dims.tensor
    if graph.whole_reason and dims.splits_model:
        pin = next(
            f"{name} is {degree}"
            for name, degree in dims._asdict().items()
            if degree > 1 and name != "replicas"
        )
        raise UserError(
            f"parallelism.{pin}, but the model cannot be split: {graph.whole_reason.rstrip('.')}; "
            "remove the pin to train it whole on each device, or change that code",
            "CannotSplit",
        )
    if graph.whole_weights_reason and (tensor > 1 or pins.sharded):
        raise UserError(
            f"parallelism.{'tensor' if tensor > 1 else 'sharded'} divides matrices between devices, but "
            f"{graph.whole_weights_reason}; remove the pin",
            "NoLegalPlan",
        )
    if tensor not in (degrees := tensor_degrees(graph)):
        cause = (
            f"the model's heads and widths allow only {_listed(degrees)}; use one of those"
            if graph.tensor_blocks
            else "no attention or MLP block was found that could be divided; remove the pin"
        )
        raise UserError(f"parallelism.tensor is {tensor}, but {cause}", "NoLegalPlan")
    _check_token_pins(graph, pins)
    per_stage = SCHEDULE_TRAITS[pins.schedule].chunks_per_stage if pins.schedule else 1
    if stages > (most := max(chains.max_chunks(tensor) // per_stage, 1)):
        how = f" of {per_stage} chunks each, as the {pins.schedule} schedule needs" if per_stage > 1 else ""
        raise UserError(
            f"parallelism.stages is {stages}, but the model's legal cuts give work to at most {most}{how}; "
            f"use {most} or fewer",
            "CannotSplit",
        )


def _check_token_pins(graph: Graph, pins: Parallelism) -> None:
    def refusal(pin: str, cause: str, remedy: str = "remove the pin") -> UserError:
        return UserError(f"parallelism.{pin}, but {cause.rstrip('.')}; {remedy}", "NoLegalPlan")

    context, exchange = pins.context or 1, pins.context_exchange
    unknown = graph.context_reason or "no attention over a sequence was found in the model"
    if context > 1 and graph.context_limit == 1:
        raise refusal(f"context is {context}", unknown)
    if context > graph.context_limit:
        cause = f"the samples' tokens can be shared by at most {graph.context_limit} devices"
        raise refusal(f"context is {context}", cause, "lower it")
    if context > 1 and exchange and exchange not in graph.context_exchanges:
        raise refusal(f"contextExchange is {exchange}", unknown)
    if pins.sequence and not has_sequence(graph):
        raise refusal(
            "sequence is true", "no ops between tensor blocks were found that take tokens one by one"
        )
    if (pins.expert or 1) not in (degrees := expert_degrees(graph)):
        if degrees[1:]:
            raise refusal(
                f"expert is {pins.expert}", f"the experts divide among {_listed(degrees)}", "use one of those"
            )
        cause = graph.whole_reason or graph.whole_weights_reason or "no fused experts were found in the model"
        raise refusal(f"expert is {pins.expert}", cause)


def _refuse_if_coupled(chains: Chains, spec: JobSpec) -> None:
    """Raises if coupled samples are the only reason that the job has no config."""
    graph, training = chains.graph, spec.training
    reason = graph.sequence_reason if training.micro_batch_size else graph.coupling_reason
    free = graph.model_copy(update={"coupling_reason": None, "sequence_reason": None})
    if not reason or not any(_configs(chains, spec, spec.devices.min, spec.max_devices, free)):
        return
    pins = [name for name in ("replicas", "microbatches") if (getattr(spec.parallelism, name) or 1) > 1]
    loosen = f"remove the pin on parallelism.{' and '.join(pins)}" if pins else "set devices.min to 1"
    if training.micro_batch_size:
        message = (
            f"the groups of training.microBatchSize must run on one replica: {reason.rstrip('.')}; {loosen}"
        )
    else:
        message = (
            f"dividing the batch as this job must would change its result: {reason.rstrip('.')}; {loosen}, "
            "or set training.microBatchSize to the number of samples that one pass should see"
        )
    raise UserError(message, "CoupledLoss")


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


def _configs(
    chains: Chains, spec: JobSpec, fewest: int, most: int, graph: Graph | None = None
) -> Iterator[ParallelConfig]:
    graph, pins, batch = graph or chains.graph, spec.parallelism, spec.training.global_batch_size
    batch_divisors, rules = divisors(batch), ExchangeRules.of_job(spec)
    divides_evenly, techniques = cache(partial(shards_evenly, graph)), Techniques(graph, spec)
    needs_graph = graph.fused or (pins.shard_level not in (None, "weights") and not graph.whole_reason)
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
            if traits.splits_backward and (pins.recompute or (dims.gradient_ranks > 1 and rules.needs_ddp)):
                continue
            recompute = False if traits.splits_backward else pins.recompute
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
                        )
                        if config.actions <= MAX_ACTIONS:
                            yield config


def _thinned(sizes: list[int]) -> list[int]:
    """Keeps a few sizes, with the smallest, which needs the least memory, and the largest, the fastest."""
    if len(sizes) <= _MAX_MICROBATCH_CHOICES:
        return sizes
    last = _MAX_MICROBATCH_CHOICES - 1
    return [sizes[round(index * (len(sizes) - 1) / last)] for index in range(last + 1)]


def _why_none(chains: Chains, spec: JobSpec) -> str:
    graph, pins, training = chains.graph, spec.parallelism, spec.training
    fewest, most, batch = spec.devices.min, spec.max_devices, training.global_batch_size
    facts = [
        f"parallelism.{name} is {str(value).lower()}"
        for name, value in pins
        if value is not None and name not in _NO_OBSTACLE
    ]
    unit = (training.micro_batch_size or 1) * (pins.microbatches or 1)
    if not ExchangeRules.of_job(spec).may_shard:
        facts.append("its gradient exchange rules out sharded weights")
    if pins.sharded and pins.replicas and not shards_evenly(graph, pins.replicas):
        facts.append(f"its weights have no dimension that {pins.replicas} shards divide")
    if training.micro_batch_size:
        facts.append(f"training.microBatchSize is {training.micro_batch_size}")
    if not pins.replicas:
        replicas = [count for count in divisors(max(batch // unit, 1)) if count <= most]
        facts.append(f"training.globalBatchSize {batch} divides into {_listed(replicas)} replicas")
    if graph.whole_reason:
        facts.append(f"the model cannot be split ({graph.whole_reason.rstrip('.')})")
    elif graph.fixed_micro_batch_size:
        facts.append(f"the model splits only with micro-batches of {graph.fixed_micro_batch_size} samples")
    elif graph.min_micro_batch_size > 1:
        facts.append(
            f"the model splits only with micro-batches of {graph.min_micro_batch_size} or more samples"
        )
    if not graph.whole_reason and chains.undivided.max_chunks < most:
        facts.append(f"its legal cuts allow at most {chains.undivided.max_chunks} stages")
    if 2 * batch // (training.micro_batch_size or batch) > MAX_ACTIONS // most:
        facts.append(f"a step may have at most {MAX_ACTIONS:,} passes")

    counts = {config.dims.devices for config in _configs(chains, spec, 1, 2 * most)}
    nearest = sorted(sorted(counts, key=lambda count: (abs(count - fewest), count))[:2])
    remedy = "change training.globalBatchSize or the pins"
    if nearest:
        remedy = f"set devices.min and devices.max to allow {_listed(nearest)}, or {remedy}"
    wanted = f"{fewest} to {most}" if most > fewest else str(most)
    return f"no plan uses {wanted} device{'s' * (most > 1)}: {'; '.join(facts)}. To fix it, {remedy}"


def _listed(numbers: list[int]) -> str:
    *rest, last = map(str, numbers[-12:])
    return f"{', '.join(rest)} or {last}" if rest else last
