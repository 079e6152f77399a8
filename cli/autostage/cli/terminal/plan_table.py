"""A plan as a table for the terminal."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from autostage.api.dims import ParallelDims
from autostage.api.documents.plan import Plan, Stage
from autostage.api.encoding.units import (
    format_bytes,
    format_count,
    format_duration,
    format_rate,
    format_seconds,
)
from autostage.api.resources.job import ShardLevel

_MAX_NODES = 3
_MAX_CHUNKS = 12
_STAYS_DIVIDED: dict[ShardLevel, str] = {
    "optimizer": "weights are gathered, and gradients exchanged, once a step",
    "gradients": "weights are gathered once a step, and gradients exchanged in each pass",
    "weights": "weights are gathered layer by layer, in each pass",
}


def print_plan(plan: Plan, console: Console) -> None:
    """Prints names and notes as `Text`, so that brackets in them are never read as markup."""
    console.print(Text(_summary(plan), style="bold"))
    console.print(Text(_step(plan)))
    console.print(Text(_speed(plan)))
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("Stage", justify="right", no_wrap=True)
    table.add_column("Nodes", overflow="fold", max_width=max(console.width // 4, 5))
    table.add_column("Layers", overflow="fold")
    for heading in ("Params", "Time", "Memory"):
        table.add_column(heading, justify="right", no_wrap=True)
    for index, stage in enumerate(plan.stages):
        table.add_row(
            str(index),
            Text(_nodes(stage) + _devices(plan, stage)),
            Text(stage.layers + _recomputed(plan, index)),
            _elements(stage.parameters),
            format_seconds(stage.busy_seconds),
            format_bytes(stage.peak_memory_bytes),
        )
    console.print()
    console.print(table)
    if plan.branched:
        console.print()
        console.print(_chunks(plan))
    if verdicts := "\n".join(_verdicts(plan)):
        console.print(Text(f"\n{verdicts}"))
    if plan.alternatives:
        console.print()
        console.print(_alternatives(plan))
    if plan.notes:
        console.print()
    for note in plan.notes:
        console.print(Text.assemble(("Note: ", "yellow"), note))


def describe_dims(dims: ParallelDims, schedule: str, sharded: bool, expert: int) -> str:
    """Returns the degrees in words, as in "2 stages (1f1b) x 4 replicas (DDP)"."""
    degrees = [format_count(dims.stages, "stage") + (f" ({schedule})" if dims.stages > 1 else "")]
    if dims.replicas > 1:
        degrees.append(f"{dims.replicas} replicas ({'FSDP' if sharded else 'DDP'})")
    degrees += [f"{name} {degree}" for name in ("context", "tensor") if (degree := getattr(dims, name)) > 1]
    return " x ".join(degrees) + f", with experts over {expert}" * (expert > 1)


def _summary(plan: Plan) -> str:
    degrees = describe_dims(plan.dims, plan.schedule, plan.sharded, plan.expert)
    devices = format_count(plan.devices, "GPU" if plan.device_type == "gpu" else "CPU device")
    chunks = f", in {format_count(len(plan.chunks), 'chunk')}" if plan.branched else ""
    return f"Plan: {degrees} on {devices}{chunks} (placer: {plan.placer})"


def _step(plan: Plan) -> str:
    samples = f"{plan.sizes_in_words} sample{'s' * (plan.sizes_in_words != '1')}"
    batches = f"{plan.microbatches} micro-batch{'es' * (plan.microbatches != 1)} of {samples}"
    each = " per replica" if plan.replicas > 1 else ""
    source = " from measured ops" if plan.measured else ""
    return f"Step: {batches}{each}, predicted{source} to take {format_seconds(plan.step_seconds)}"


def _speed(plan: Plan) -> str:
    samples = sum(plan.pass_sizes) / max(plan.step_seconds, 1e-9)
    rate, unit = (
        (samples * plan.tokens_per_sample, "tokens") if plan.tokens_per_sample else (samples, "samples")
    )
    words = f"Speed: {format_rate(rate)} {unit} a second"
    if plan.utilisation and plan.device_type == "gpu":
        words += f", {plan.utilisation:.0%} of the GPUs' peak"
    if plan.steps:
        words += f"; {format_duration(plan.steps * plan.step_seconds)} for {format_count(plan.steps, 'step')}"
    return words


def _recomputed(plan: Plan, stage: int) -> str:
    if not plan.stages[stage].recompute:
        return ""
    in_part = any(chunk.plain_segments or chunk.kept_ops for chunk in plan.chunks if chunk.stage == stage)
    return " (partly recomputed)" if in_part else " (recomputed)"


def _techniques(plan: Plan) -> Iterator[str]:
    if plan.context > 1:
        how = "keys and values go round a ring" if plan.context_exchange == "ring" else "heads are exchanged"
        yield f"Context: {plan.context} devices share each sample; in attention, {how}"
    if plan.sequence:
        yield "Sequence: each tensor group divides its tokens between the blocks"
    if plan.sharded:
        kept = _STAYS_DIVIDED["weights" if plan.runs_module else plan.shard_level]
        yield f"Sharding: over {plan.shard_ranks} devices; {kept}"
    if plan.offload and plan.device_type == "gpu":
        yield "Offload: the optimizer's state is in host memory"


def _nodes(stage: Stage) -> str:
    if len(stage.nodes) <= _MAX_NODES:
        return ", ".join(stage.nodes)
    return f"{', '.join(stage.nodes[: _MAX_NODES - 1])} and {len(stage.nodes) - _MAX_NODES + 1} more"


def _devices(plan: Plan, stage: Stage) -> str:
    if plan.device_type == "cpu" or not stage.device:
        return ""
    return f"\n{plan.dims.devices_per_stage} x {stage.device.replace('NVIDIA-', '')}"


def _chunks(plan: Plan) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("Stage", justify="right", no_wrap=True)
    table.add_column("Chunks, each <- those that feed it", overflow="fold")
    for stage in range(len(plan.stages)):
        own = [
            f"{index}<-{','.join(str(source.chunk) for source in chunk.sources)}".removesuffix("<-")
            for index, chunk in enumerate(plan.chunks)
            if chunk.stage == stage
        ]
        if len(own) > _MAX_CHUNKS:
            own[_MAX_CHUNKS - 1 :] = [f"and {len(own) - _MAX_CHUNKS + 1} more"]
        table.add_row(str(stage), "  ".join(own) or "none")
    return table


def _verdicts(plan: Plan) -> Iterator[str]:
    index, fullest = max(enumerate(plan.stages), key=lambda entry: entry[1].peak_memory_bytes)
    if fullest.memory:
        yield f"Memory{f' of stage {index}' * (len(plan.stages) > 1)}: {fullest.memory.in_words}"
    yield from _techniques(plan)
    if plan.bottleneck:
        yield f"Bottleneck: {plan.bottleneck}"
    if bound := plan.lower_bound_seconds:
        gap = plan.step_seconds / bound - 1
        devices = format_count(plan.devices, "device")
        yield f"Lower bound on {devices}: {format_seconds(bound)} (gap {gap:.0%})"
    if any(plan.dims.position(pod.ranks[-1]).stage != pod.stage for pod in plan.pods):
        yield "Pods: one for each node, which its stages share"
    if plan.dims.gradient_ranks > 1 and not plan.sharded:
        yield f"Gradients: {plan.exchange.in_words}"
    if ways := ["compiled"] * plan.compiled + ["on several CUDA streams"] * plan.streams:
        yield f"Ops: {', '.join(ways)}; the times above are those of plain execution"
    if plan.network_profile:
        yield f"Network profile: {plan.network_profile}"


def _alternatives(plan: Plan) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("Instead", overflow="fold")
    for heading in ("Devices", "Step", "vs plan"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("", overflow="fold")
    for other in plan.alternatives:
        figures = ["-"] * 3
        if (seconds := other.step_seconds) and plan.step_seconds:
            figures = [str(other.devices), format_seconds(seconds), f"{seconds / plan.step_seconds:.2f}x"]
        table.add_row(Text(other.name), *figures, Text(other.remark))
    return table


def _elements(count: int) -> str:
    for suffix, unit in (("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= 0.99995 * unit:
            return f"{count / unit:.1f}{suffix}"
    return str(count)
