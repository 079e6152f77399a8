"""Refuses the pins that a job's model cannot meet on any devices."""

from autostage.api.dims import divisors
from autostage.api.documents.graph import Graph
from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from autostage.placement.config.degrees import pinned_dims
from autostage.placement.costs.chain import Chains
from autostage.placement.schedules.table import SCHEDULE_TRAITS
from autostage.placement.search.config_grid import recompute_pins
from autostage.placement.search.degrees import (
    Techniques,
    context_degrees,
    expert_degrees,
    has_sequence,
    sharding_pin,
    tensor_degrees,
)

_NO_EXPERTS = (
    "the model has no experts that can be divided, which takes stacked weights without an adapter, run by "
    "transformers' grouped_mm experts"
)


def check_pins(chains: Chains, spec: JobSpec) -> None:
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
    if graph.whole_reason and any(selective := recompute_pins(pins)):
        raise UserError(
            f"parallelism.{'recomputeOps' if selective.ops else 'recomputeLayers'} needs a graph, but "
            f"{graph.whole_reason.rstrip('.')}; set parallelism.recompute in its place, or change that code",
            "CannotSplit",
        )
    if graph.whole_weights_reason and (dividing := "tensor" if tensor > 1 else sharding_pin(pins)):
        raise UserError(
            f"parallelism.{dividing} divides matrices between devices, but "
            f"{graph.whole_weights_reason}; remove the pin",
            "NoLegalPlan",
        )
    if tensor not in (degrees := tensor_degrees(graph)):
        cause = (
            f"the model's heads and widths allow only {listed(degrees)}; use one of those"
            if graph.tensor_blocks
            else "no attention or MLP block was found that could be divided; remove the pin"
        )
        raise UserError(f"parallelism.tensor is {tensor}, but {cause}", "NoLegalPlan")
    if pins.offload and graph.offload_reason and spec.devices.type == "gpu":
        raise UserError(
            "parallelism.offload steps the optimizer for a few weights at a time, but "
            f"{graph.offload_reason}; remove the pin, or use one of torch's optimizers",
            "NoLegalPlan",
        )
    _check_token_pins(graph, spec)
    _check_expert_pin(graph, spec)
    _check_shard_pins(graph, spec)
    per_stage = SCHEDULE_TRAITS[pins.schedule].chunks_per_stage if pins.schedule else 1
    if stages > (most := max(chains.max_chunks(tensor) // per_stage, 1)):
        how = f" of {per_stage} chunks each, as the {pins.schedule} schedule needs" if per_stage > 1 else ""
        raise UserError(
            f"parallelism.stages is {stages}, but the model's legal cuts give work to at most {most}{how}; "
            f"use {most} or fewer",
            "CannotSplit",
        )


def _refusal(pin: str, cause: str, remedy: str = "remove the pin") -> UserError:
    return UserError(f"parallelism.{pin}, but {cause.rstrip('.')}; {remedy}", "NoLegalPlan")


def _check_token_pins(graph: Graph, spec: JobSpec) -> None:
    pins = spec.parallelism
    context, exchange = pins.context or 1, pins.context_exchange
    unknown = graph.context_reason or "no attention over a sequence was found in the model"
    if context > 1 and graph.context_limit == 1:
        raise _refusal(f"context is {context}", unknown)
    if context > graph.context_limit:
        cause = f"the samples' tokens can be shared by at most {graph.context_limit} devices"
        raise _refusal(f"context is {context}", cause, "lower it")
    if context > 1 and exchange and exchange not in graph.context_exchanges:
        raise _refusal(f"contextExchange is {exchange}", unknown)
    if context > 1 and (exchange == "all-to-all" or "ring" not in graph.context_exchanges):
        _check_heads(graph, spec)
    if pins.sequence and not has_sequence(graph):
        raise _refusal(
            "sequence is true", "no ops between tensor blocks were found that take tokens one by one"
        )


def _check_heads(graph: Graph, spec: JobSpec) -> None:
    """For a pinned context whose exchange must be an all-to-all."""
    pins, techniques = spec.parallelism, Techniques(graph, spec)
    dims, tensors = pinned_dims(pins), [pins.tensor] if pins.tensor else tensor_degrees(graph)
    undivided = [techniques.undivided_heads(dims._replace(tensor=tensor)) for tensor in tensors]
    if not all(undivided):
        return
    heads, keys, ranks = undivided[0][0]
    who = f"{ranks} devices" + f" (context {dims.context} x tensor {dims.tensor})" * (ranks > dims.context)
    what = f"{heads} heads" if heads % ranks else f"{keys} key-value heads"
    cause, other = f"{who} cannot divide an attention's {what}", "another parallelism.context"
    if "ring" in graph.context_exchanges:
        raise _refusal("contextExchange is all-to-all", cause, f"use ring, or {other}")
    why_no_ring = f", and {graph.context_reason}" if graph.context_reason else ""
    raise _refusal(f"context is {dims.context}", cause + why_no_ring, f"use {other}")


def _check_expert_pin(graph: Graph, spec: JobSpec) -> None:
    pins = spec.parallelism
    if (pins.expert or 1) not in (degrees := expert_degrees(graph)):
        if degrees[1:]:
            raise _refusal(
                f"expert is {pins.expert}", f"the experts divide among {listed(degrees)}", "use one of those"
            )
        if spec.training.fuse is False:
            cause = "training.fuse is false, and only fused experts can be divided"
            raise _refusal(f"expert is {pins.expert}", cause, "remove one of the two")
        cause = graph.whole_reason or graph.whole_weights_reason or _NO_EXPERTS
        raise _refusal(f"expert is {pins.expert}", cause)
    if not (pins.expert and pins.replicas):
        return
    sizes = [pins.replicas * context for context in context_degrees(graph, spec)]
    if all(size % pins.expert for size in sizes):
        cause = f"the experts are divided among replicas x context, which is {sizes[0]}"
        raise _refusal(f"expert is {pins.expert}", cause, f"make that a multiple of {pins.expert}")


def _check_shard_pins(graph: Graph, spec: JobSpec) -> None:
    pins, batch = spec.parallelism, spec.training.global_batch_size
    if graph.whole_reason and pins.shard_level not in (None, "weights"):
        cause = f"that needs a graph, and {graph.whole_reason}"
        raise _refusal(f"shardLevel is {pins.shard_level}", cause, "use weights, or change that code")
    if not (shards := pins.shards):
        return
    if batch % shards:
        cause = f"it must divide the replicas, which must divide training.globalBatchSize {batch}"
        counts = [count for count in divisors(batch) if count <= spec.max_devices]
        raise _refusal(f"shards is {shards}", cause, f"use {listed(counts)}")
    sizes = [shards * context for context in context_degrees(graph, spec)]
    if sizes == [1] and (pin := sharding_pin(pins)):
        raise _refusal("shards is 1", f"parallelism.{pin} needs two devices for a copy", "remove one of them")
    if (expert := pins.expert) and all(size % expert and expert % size for size in sizes):
        cause = f"{sizes[0]} devices share a copy of the weights, and parallelism.expert is {expert}"
        raise _refusal(f"shards is {shards}", cause, "make one of these numbers a multiple of the other")


def listed(numbers: list[int]) -> str:
    *rest, last = map(str, numbers[-12:])
    return f"{', '.join(rest)} or {last}" if rest else last
