"""Refuses the pins that a job's model cannot meet on any devices."""

from autostage.api.documents.graph import Graph
from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from autostage.placement.config.degrees import pinned_dims
from autostage.placement.costs.chain import Chains
from autostage.placement.schedules.table import SCHEDULE_TRAITS
from autostage.placement.search.config_grid import recompute_pins
from autostage.placement.search.degrees import (
    expert_degrees,
    has_sequence,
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
    if graph.whole_weights_reason and (tensor > 1 or pins.sharded):
        raise UserError(
            f"parallelism.{'tensor' if tensor > 1 else 'sharded'} divides matrices between devices, but "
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
    per_stage = SCHEDULE_TRAITS[pins.schedule].chunks_per_stage if pins.schedule else 1
    if stages > (most := max(chains.max_chunks(tensor) // per_stage, 1)):
        how = f" of {per_stage} chunks each, as the {pins.schedule} schedule needs" if per_stage > 1 else ""
        raise UserError(
            f"parallelism.stages is {stages}, but the model's legal cuts give work to at most {most}{how}; "
            f"use {most} or fewer",
            "CannotSplit",
        )


def _check_token_pins(graph: Graph, spec: JobSpec) -> None:
    pins = spec.parallelism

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
    heads = (op.attention.heads for op in graph.ops if op.attention)
    if exchange == "all-to-all" and (odd := next((count for count in heads if count % context), None)):
        cause = f"{context} devices cannot divide an attention's {odd} heads"
        raise refusal("contextExchange is all-to-all", cause, "use ring, or another parallelism.context")
    if pins.sequence and not has_sequence(graph):
        raise refusal(
            "sequence is true", "no ops between tensor blocks were found that take tokens one by one"
        )
    if (pins.expert or 1) not in (degrees := expert_degrees(graph)):
        if degrees[1:]:
            raise refusal(
                f"expert is {pins.expert}", f"the experts divide among {listed(degrees)}", "use one of those"
            )
        if spec.training.fuse is False:
            cause = "training.fuse is false, and only fused experts can be divided"
            raise refusal(f"expert is {pins.expert}", cause, "remove one of the two")
        cause = graph.whole_reason or graph.whole_weights_reason or _NO_EXPERTS
        raise refusal(f"expert is {pins.expert}", cause)


def listed(numbers: list[int]) -> str:
    *rest, last = map(str, numbers[-12:])
    return f"{', '.join(rest)} or {last}" if rest else last
