"""Writes the chosen split out as a `Plan`."""

import re
from itertools import islice, pairwise
from math import ceil

from autostage.api.documents.gradient_exchange import Fallback
from autostage.api.documents.graph import Op
from autostage.api.documents.plan import Chunk, PassSeconds, Plan, Pod, Stage
from autostage.api.resources.job import JobSpec
from autostage.api.schedule.transfer_order import parsed, with_transfers
from autostage.placement.candidates.candidate import Split
from autostage.placement.candidates.gradient_exchange import exchange_of, without_slots
from autostage.placement.costs.chain import ChunkStats
from autostage.placement.costs.memory import MARGIN, communicator_bytes
from autostage.placement.costs.peaks import peak_bytes
from autostage.placement.costs.repeated_work import product_flops, repeated
from autostage.placement.costs.traffic import sent_bytes
from autostage.placement.explain.bottleneck import bottleneck, step_parts
from autostage.placement.explain.notes import plan_notes
from autostage.placement.explain.used_cluster import links_of, nodes_of
from autostage.placement.hardware.node_devices import peak_flops_per_second

_MAX_NAME_LENGTH, _MAX_RUNS = 80, 4


def plan_of(split: Split, spec: JobSpec, placer: str = "dp") -> Plan:
    candidate = split.candidate
    graph, config, stage_ranks = candidate.chain.whole, candidate.config, candidate.mapping.stage_ranks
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
        # A module that is compiled runs its graph too, and then recomputes by these segments.
        if split.recompute[chunk.stage] or (config.sharded and not config.runs_module):
            chunk.segment_starts = candidate.chain.segment_starts(*ends)
        if (rung := split.recompute[chunk.stage]) and not config.runs_module:
            ladder = candidate.chain.ladder(config)
            chunk.plain_segments, chunk.kept_ops = ladder.listed(rung, chunk.start, chunk.stop)
    unread = set(range(len(graph.parameters))).difference(*(op.parameters for op in graph.ops))
    orders, busy_seconds, parts = candidate.order.actions, split.busy_seconds, step_parts(split)
    exchange_seconds = _exchange_seconds(split)

    stages = []
    for index, (ranks, footprint) in enumerate(zip(stage_ranks, split.footprints, strict=True)):
        runs = [graph.ops[chunk.start : chunk.stop] for chunk in chunks if chunk.stage == index]
        held = {parameter for ops in runs for op in ops for parameter in op.parameters}
        held |= unread if index == 0 else set()
        collectives, hardware = split.seconds[1][index], candidate.stage_hardware[index]
        chain, own, rung = candidate.chain, _stats_of(split, index), split.recompute[index]
        passes = parsed(orders[index])
        again = [repeated(chain, stats, config, hardware.device, rung) for stats in own.values() if rung]
        stages.append(
            Stage(
                nodes=[on_node.machine.node.name for on_node in ranks],
                device=" and ".join(dict.fromkeys(on_node.machine.device.name for on_node in ranks)),
                layers=_listed(runs) if config.dims.stages > 1 else "whole model",
                parameters=sum(graph.parameters[parameter].elements for parameter in held),
                peak_memory_bytes=0,
                required_memory_bytes=ceil(footprint.device_bytes),
                sent_bytes=round(sent_bytes(chain, config, own, split.edges, hardware.device, rung, passes)),
                product_flops=config.microbatches
                * sum(product_flops(chain, stats, config, rung) for stats in own.values()),
                recompute_seconds=config.microbatches * float(sum(stats.forward_seconds for stats in again)),
                busy_seconds=busy_seconds[index],
                compute_seconds=parts.compute_seconds[index],
                gather_seconds=collectives.before,
                exchange_seconds=exchange_seconds[index],
                replica_bytes_per_second=hardware.replica_link.bytes_per_second
                if config.dims.gradient_ranks > 1
                else None,
                tensor_bytes_per_second=hardware.tensor_link.bytes_per_second
                if config.dims.tensor > 1
                else None,
                recompute=bool(rung),
                recompute_rung=rung or 1,
                actions=orders[index],
            )
        )
    plan = Plan(
        fingerprint=graph.fingerprint,
        placer=placer,
        device_type=spec.devices.type,
        step_seconds=split.step_seconds,
        replicas=config.dims.replicas,
        context=config.dims.context,
        context_exchange=config.context_exchange,
        tensor=config.dims.tensor,
        sequence=config.sequence,
        expert=config.expert,
        sharded=config.sharded,
        shards=config.shards,
        shard_level=config.shard_level,
        offload=config.offload,
        recompute_ops=config.recompute_pins.ops,
        recompute_layers=config.recompute_pins.layers,
        runs_graph=config.runs_graph,
        microbatches=config.microbatches,
        micro_batch_size=config.micro_batch_size,
        replica_sizes=list(split.replica_sizes),
        division=config.division,
        evaluation_batch_size=graph.evaluation_batch_size,
        schedule=config.schedule,
        branched=bool(split.sources),
        exchange=exchange_of(split, spec),
        chunks=chunks,
        stages=stages,
        pods=_pods(split),
        nodes=nodes_of(candidate.mapping),
        op_order=candidate.chain.op_order,
        network_profile=candidate.mapping.profile,
        measured=all(map(candidate.chain.op_times.is_measured, candidate.mapping.devices)),
        peak_flops_per_second=sum(
            on_node.ranks * peak_flops_per_second(on_node.machine.device)
            for ranks in stage_ranks
            for on_node in ranks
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
    plan.links = links_of(plan, candidate.mapping)
    plan.notes = plan_notes(plan, split, spec)
    return plan


def _stats_of(split: Split, stage: int) -> dict[int, ChunkStats]:
    return {
        chunk: stats
        for chunk, stats in enumerate(split.chunk_stats)
        if split.candidate.stage_of[chunk] == stage
    }


def _peaks(split: Split, plan: Plan) -> list[float]:
    """Returns the peak bytes of each stage's tensors."""
    chain, config = split.candidate.chain, split.candidate.config
    device = split.candidate.stage_hardware[0].device
    if config.runs_module or device.is_cpu:  # A CPU posts all its receives first.
        return [
            footprint.device_bytes - MARGIN * communicator_bytes(config, device)
            for footprint in split.footprints
        ]
    return [
        peak_bytes(
            chain,
            config,
            _stats_of(split, stage),
            split.edges,
            split.local_edges,
            steps,
            split.recompute[stage],
        )
        for stage, steps in enumerate(with_transfers(plan))
    ]


def _exchange_seconds(split: Split) -> list[float]:
    """Returns the part of each stage's gradient exchange that its last backward pass does not hide."""
    chunks, stages = split.seconds
    hiding = (chunks[split.candidate.stage_of.index(index)].backward for index in range(len(stages)))
    return [s.after + max(s.overlapped - hidden, 0) for s, hidden in zip(stages, hiding, strict=True)]


def _pods(split: Split) -> list[Pod]:
    mapping = split.candidate.mapping
    pods: dict[tuple[str, int], Pod] = {}
    for stage, (machines, footprint) in enumerate(zip(mapping.stage_machines, split.footprints, strict=True)):
        ranks = iter(mapping.dims.ranks_of_stage(stage))
        for machine, held in machines:
            name = machine.node.name
            empty = Pod(node=name, stage=stage, ranks=[], memory_bytes=0)
            pod = pods.setdefault((name, 0 if mapping.pod_per_node else stage), empty)
            pod.ranks += islice(ranks, held)
            pod.memory_bytes += int(held * footprint.host_bytes)
    return list(pods.values())


def _listed(runs: list[list[Op]]) -> str:
    """Names a stage's layers. Of many chunks, it names only the first few that have weights."""
    with_weights = [ops for ops in runs if len(runs) <= 2 or any(op.parameters for op in ops)] or runs
    more = [f"{len(with_weights) - _MAX_RUNS} more"] * (len(with_weights) > _MAX_RUNS)
    return "; ".join([*map(_layers, with_weights[:_MAX_RUNS]), *more])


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
