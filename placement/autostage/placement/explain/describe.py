"""Writes a split out as a `Plan`, with the words that explain it."""

import re
from itertools import count, islice, pairwise
from math import ceil

from autostage.api.documents.gradient_exchange import ALL_REDUCE_BECAUSE, Fallback
from autostage.api.documents.graph import Graph, Op
from autostage.api.documents.plan import Chunk, PassSeconds, Plan, Pod, Stage
from autostage.api.resources.job import JobSpec
from autostage.api.schedule.transfer_order import with_transfers
from autostage.placement.costs.chain import Share
from autostage.placement.costs.memory import MARGIN, communicator_bytes
from autostage.placement.costs.peaks import peak_bytes
from autostage.placement.costs.traffic import sent_bytes
from autostage.placement.explain.bottleneck import bottleneck, step_parts
from autostage.placement.explain.surroundings import links_of, nodes_of
from autostage.placement.gradients.settle import exchange_of, without_slots
from autostage.placement.hardware.catalogue import caveat_of, device_of, passed_over, peak_flops_per_second
from autostage.placement.search.candidate import Split
from autostage.placement.search.shapes import division_of
from autostage.placement.seating.layouts import Layout

_MAX_NAME_LENGTH, _MAX_RUNS = 80, 4
_NOTABLE_GAIN = 1.5


def plan_of(split: Split, spec: JobSpec, placer: str = "dp") -> Plan:
    candidate = split.candidate
    graph, shape, groups = candidate.chain.graph, candidate.shape, candidate.layout.groups
    borders = candidate.chain.op_index[split.positions].tolist()
    chunks = [
        Chunk(stage=stage, start=start, stop=stop, seconds=PassSeconds(**seconds._asdict()))
        for stage, (start, stop), seconds in zip(
            candidate.stage_of, pairwise(borders), split.seconds[0], strict=True
        )
    ]
    for chunk, sources in zip(chunks, split.sources, strict=False):
        chunk.sources = sources
    for chunk, ends in zip(chunks, pairwise(split.positions), strict=True):
        if split.recompute[chunk.stage] and not shape.runs_module:
            chunk.segment_starts = candidate.chain.segment_starts(*ends)
    unread = set(range(len(graph.parameters))).difference(*(op.parameters for op in graph.ops))
    orders, busy_seconds, parts = candidate.order.actions, split.busy_seconds, step_parts(split)
    exchange_seconds = _exchange_seconds(split)

    stages = []
    for index, (group, footprint) in enumerate(zip(groups, split.footprints, strict=True)):
        runs = [graph.ops[chunk.start : chunk.stop] for chunk in chunks if chunk.stage == index]
        held = {parameter for ops in runs for op in ops for parameter in op.parameters}
        held |= unread if index == 0 else set()
        collectives, site = split.seconds[1][index], candidate.sites[index]
        stages.append(
            Stage(
                nodes=[seat.machine.node.name for seat in group.seats],
                device=" and ".join(dict.fromkeys(seat.machine.device.name for seat in group.seats)),
                layers=_listed(runs) if shape.stages > 1 else "whole model",
                parameters=sum(graph.parameters[parameter].elements for parameter in held),
                peak_memory_bytes=0,
                required_memory_bytes=ceil(footprint.device_bytes),
                sent_bytes=round(
                    sent_bytes(
                        candidate.chain, shape, _shares_of(split, index), split.edges, split.recompute[index]
                    )
                ),
                busy_seconds=busy_seconds[index],
                compute_seconds=parts.compute_seconds[index],
                gather_seconds=collectives.before,
                exchange_seconds=exchange_seconds[index],
                replica_bytes_per_second=site.replica_link.bytes_per_second if shape.replicas > 1 else None,
                tensor_bytes_per_second=site.tensor_link.bytes_per_second if shape.tensor > 1 else None,
                recompute=split.recompute[index],
                actions=orders[index],
            )
        )
    plan = Plan(
        fingerprint=graph.fingerprint,
        placer=placer,
        device_type=spec.devices.type,
        step_seconds=split.step_seconds,
        replicas=shape.replicas,
        tensor=shape.tensor,
        sharded=shape.sharded,
        microbatches=shape.microbatches,
        micro_batch_size=shape.micro_batch_size,
        replica_sizes=list(split.replica_sizes),
        division=division_of(graph, spec, shape.micro_batch_size),
        evaluation_batch_size=graph.evaluation_batch_size,
        schedule=shape.schedule,
        branched=bool(split.sources),
        exchange=exchange_of(split, spec),
        chunks=chunks,
        stages=stages,
        pods=_pods(split),
        nodes=nodes_of(candidate.layout),
        op_order=candidate.chain.op_order,
        network_profile=candidate.layout.profile,
        measured=all(map(candidate.chain.op_times.is_measured, candidate.layout.devices)),
        peak_flops_per_second=sum(
            seat.ranks * peak_flops_per_second(seat.machine.device)
            for group in groups
            for seat in group.seats
        ),
        link_seconds=max(sum(parts.traffic_seconds.values()), 0),
        bottleneck=bottleneck(parts),
    )
    for stage, peak in zip(plan.stages, _peaks(split, plan), strict=True):
        stage.peak_memory_bytes = ceil(peak)
    if plan.exchange.method in ("aggregator", "switch"):
        other = without_slots(split)
        plan.exchange.fallback = Fallback(
            exchange=exchange_of(other, spec),
            step_seconds=other.step_seconds,
            exchange_seconds=_exchange_seconds(other),
        )
    fixed, per_sample = (sum(op.flops[i] + op.backward_flops[i] for op in graph.ops) for i in (0, 1))
    plan.step_flops = float(fixed * len(plan.pass_sizes) + per_sample * sum(plan.pass_sizes))
    plan.links = links_of(plan, candidate.layout)
    plan.notes = list(dict.fromkeys(_notes(graph, split, spec)))
    plan.notes += _unmet_exchange(plan, spec)
    return plan


def _shares_of(split: Split, stage: int) -> dict[int, Share]:
    return {
        chunk: share for chunk, share in enumerate(split.shares) if split.candidate.stage_of[chunk] == stage
    }


def _peaks(split: Split, plan: Plan) -> list[float]:
    """Of each stage's tensors."""
    chain, shape, device = split.candidate.chain, split.candidate.shape, split.candidate.sites[0].device
    if shape.runs_module or device.is_cpu:  # A CPU posts all its receives first.
        return [
            footprint.device_bytes - MARGIN * communicator_bytes(shape, device)
            for footprint in split.footprints
        ]
    return [
        peak_bytes(
            chain, shape, _shares_of(split, stage), split.edges, split.handed, steps, split.recompute[stage]
        )
        for stage, steps in enumerate(with_transfers(plan))
    ]


def _exchange_seconds(split: Split) -> list[float]:
    chunks, stages = split.seconds
    hiding = (chunks[split.candidate.stage_of.index(index)].backward for index in range(len(stages)))
    return [s.after + max(s.overlapped - hidden, 0) for s, hidden in zip(stages, hiding, strict=True)]


def _unmet_exchange(plan: Plan, spec: JobSpec) -> list[str]:
    pin = spec.parallelism.gradient_exchange
    if pin == "auto" or plan.exchange.method != "ring" or pin == "ring":
        return []
    if plan.replicas == 1:
        return [f"The {pin} exchange does not apply, because there is one replica."]
    cause = (
        "no aggregation slot is free"
        if pin == "aggregator"
        else "no node or rack has just some of the replicas"
    )
    return [f"{ALL_REDUCE_BECAUSE} {cause}."]


def _pods(split: Split) -> list[Pod]:
    layout, ranks = split.candidate.layout, count()
    pods: dict[tuple[str, int], Pod] = {}
    for stage, (seats, footprint) in enumerate(zip(layout.seating, split.footprints, strict=True)):
        for machine, held in seats:
            name = machine.node.name
            empty = Pod(node=name, stage=stage, ranks=[], memory_bytes=0)
            pod = pods.setdefault((name, 0 if layout.pod_per_node else stage), empty)
            pod.ranks += islice(ranks, held)
            pod.memory_bytes += int(held * footprint.host_bytes)
    return list(pods.values())


def _listed(runs: list[list[Op]]) -> str:
    """Of many chunks, the first few that have weights."""
    weighty = [ops for ops in runs if len(runs) <= 2 or any(op.parameters for op in ops)] or runs
    more = [f"{len(weighty) - _MAX_RUNS} more"] * (len(weighty) > _MAX_RUNS)
    return "; ".join([*map(_layers, weighty[:_MAX_RUNS]), *more])


def _layers(ops: list[Op]) -> str:
    """The first and the last module, named no deeper than one level inside a numbered block."""
    named = [op for op in ops if op.module]
    modules = [op.module for op in named if op.parameters] or [op.module for op in named]
    names = modules or [op.name for op in ops]
    ends = (
        re.sub(r"(\b\d+\.[^.]+(?:\.\d+)?)(\..*)?$", r"\1", name)[:_MAX_NAME_LENGTH]
        for name in (names[0], names[-1])
    )
    return " to ".join(dict.fromkeys(ends))


def _notes(graph: Graph, split: Split, spec: JobSpec) -> list[str]:
    shape, layout = split.candidate.shape, split.candidate.layout
    notes = [*graph.notes, *layout.cluster.topology.notes]
    if graph.whole_reason:
        notes.append(f"The model trains whole, because it cannot be split: {graph.whole_reason}")
    if spec.parallelism.schedule not in (None, shape.schedule):
        notes.append(f"The {spec.parallelism.schedule} schedule does not apply, because there is one stage.")
    for seat in (seat for group in layout.groups for seat in group.seats):
        notes += filter(None, [caveat_of(seat.machine.node, layout.cluster.topology, seat.pod_ranks)])
    notes += passed_over(layout.cluster.topology, {machine.node.name for machine in layout.ranks_on})
    if spec.devices.type == "gpu" and spec.training.precision == "fp32":
        notes += _bf16_gain(layout)
    if layout.profile is None and len(layout.ranks_on) > 1 and any(m.profile for m in layout.ranks_on):
        notes.append("Its nodes do not all have the same network profile, so they talk over TCP.")
    return notes


def _bf16_gain(layout: Layout) -> list[str]:
    """Of the card that gains least."""
    devices = (device_of(machine.node, layout.cluster.topology, "bf16") for machine in layout.ranks_on)
    gain, name = min(
        (device.flops_per_second / device.fp32_flops_per_second, device.name) for device in devices
    )
    note = (
        f"The job trains in fp32. In bf16, {name} multiplies matrices {gain:.0f} times as fast; "
        "training.precision chooses that."
    )
    return [note] * (gain >= _NOTABLE_GAIN)
