"""Decides whether a plan's stages are compiled, and whether they use several streams.

Neither changes the split, and the plan's times stay those of eager execution.
"""

import numpy as np

from autostage.api.documents.graph import Graph
from autostage.api.documents.plan import Plan
from autostage.api.encoding.units import format_seconds
from autostage.api.resources.job import JobSpec
from autostage.placement.candidates.candidate import Split
from autostage.placement.costs.fusable_runs import fusable_runs
from autostage.placement.costs.memory import usable_bytes

_SAVED_SHARES = {
    **dict.fromkeys(("add", "sub", "mul", "div", "neg", "pow", "rsqrt", "cat", "silu", "rms_norm"), 0.5),
    **dict.fromkeys(("gelu", "layer_norm", "softmax", "log_softmax", "cross_entropy_loss"), -0.5),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "conv_transpose2d", "batch_norm"), -0.5),
}
"""The fraction of an op's time that compiling saves on a CPU. Runs of simple ops fuse, but generated code
loses to torch's tuned kernels."""
_START_SECONDS, _START_SECONDS_PER_KIND = 60.0, 3.0
"""Compile time without a cache. Ops of one kind and shape are mostly in equal layers, which compile once."""
_GPU_START_SECONDS, _GPU_START_SECONDS_PER_RUN = 30.0, 8.0
"""The same on a GPU, for each distinct run of fusable ops in a stage. These two are not measured."""
_LEAST_GAIN, _LEAST_RETURN = {"cpu": 0.04, "gpu": 0.01}, 5
"""Compiling must save this fraction of a step, and over the job this many times its own cost. On a CPU the
margin is wider, since generated code may be the slower."""
_COMPILER_BYTES = 2**30
"""An allowance for inductor and one C++ compiler, for each rank."""
_SHORTEST_PASS_SECONDS = 0.02
"""Below this, the cost of calling compiled code can outweigh what it saves."""


def choose_speedups(plan: Plan, split: Split, graph: Graph, spec: JobSpec) -> None:
    """Sets `plan.compiled` and `plan.streams`, and adds the compiler's memory and the notes."""
    pin = spec.training.compile
    if pin is None and (estimate := _estimate(plan, split, graph, spec)):
        saved_seconds, start_seconds = estimate
        plan.compiled = (
            saved_seconds >= _LEAST_GAIN[plan.device_type] * plan.step_seconds
            and saved_seconds * (spec.training.steps or graph.steps or 1) >= _LEAST_RETURN * start_seconds
        )
        if plan.compiled:
            plan.notes.append(
                f"The stages are compiled, which should save {saved_seconds / plan.step_seconds:.0%} of each "
                f"step for up to {format_seconds(start_seconds)} at the start; training.compile pins that."
            )
    else:
        plan.compiled = bool(pin)
    if plan.compiled and _nodes_have_memory(plan, split):
        for pod in plan.pods:
            pod.memory_bytes += len(pod.ranks) * _COMPILER_BYTES
    if spec.parallelism.streams:
        obstacle = _why_no_streams(plan, graph)
        plan.streams = obstacle is None
        plan.notes += [f"parallelism.streams does not apply, because {obstacle}."] if obstacle else []


def _estimate(plan: Plan, split: Split, graph: Graph, spec: JobSpec) -> tuple[float, float] | None:
    """Returns what compiling saves in a step and costs at the start, if the plan may be compiled unasked."""
    if plan.device_type == "gpu":
        is_open = _compiles_in_warm_up(plan, graph, spec) and _nodes_have_memory(plan, split)
        return _estimate_on_gpus(plan, split) if is_open else None
    if not (_is_like_those_measured(plan, graph, spec) and _has_memory(plan, split)):
        return None
    kinds = len({op.timing for op in graph.ops})
    return _saved_seconds(plan, split), _START_SECONDS + _START_SECONDS_PER_KIND * kinds


def _compiles_in_warm_up(plan: Plan, graph: Graph, spec: JobSpec) -> bool:
    """Whether the ranks can try all compiled code before the first step, apart from any collective.

    FSDP runs the user's own blocks, which compile within the first step, and streams capture their code.
    """
    runs_blocks = graph.whole_reason or (plan.runs_module and plan.sharded)
    return graph.compiles_safely and not (runs_blocks or spec.parallelism.streams)


def _estimate_on_gpus(plan: Plan, split: Split) -> tuple[float, float]:
    chain, samples = split.candidate.chain, plan.micro_batch_size
    ops, busy = chain.graph.ops, [stage.busy_seconds for stage in plan.stages]
    runs = fusable_runs(ops, {chunk.start for chunk in plan.chunks}, samples)
    after, distinct = list(busy), 0
    for stage, ranks in enumerate(split.candidate.mapping.stage_ranks):
        device, chunks = ranks[0].machine.device, [c for c in plan.chunks if c.stage == stage]
        own = [run for run in runs if any(c.start <= run.ops.start < c.stop for c in chunks)]
        seconds = chain.op_times.seconds(device, samples)
        after[stage] -= plan.microbatches * sum(run.saved_seconds(seconds, device) for run in own)
        distinct = max(distinct, len({run.signature for run in own}))
    return max(busy) - max(after), _GPU_START_SECONDS + _GPU_START_SECONDS_PER_RUN * distinct


def _is_like_those_measured(plan: Plan, graph: Graph, spec: JobSpec) -> bool:
    """Whether the plan is of the kind on which `_SAVED_SHARES` were measured."""
    passes = plan.microbatches
    return (
        graph.compiles_safely
        and len(plan.stages) > 1  # One stage would run its trace in place of the user's module.
        and spec.training.precision == "fp32"
        and not (graph.fused or plan.sharded or plan.tensor * plan.context > 1)
        and not _defers_weight_gradients(plan)
        and not any(stage.recompute for stage in plan.stages)
        and max(stage.busy_seconds for stage in plan.stages) >= _SHORTEST_PASS_SECONDS * passes
    )


def _has_memory(plan: Plan, split: Split) -> bool:
    pairs = zip(split.footprints, split.candidate.stage_hardware, strict=True)
    within_limits = all(
        used.device_bytes + _COMPILER_BYTES <= usable_bytes(hardware.device) for used, hardware in pairs
    )
    return within_limits and _nodes_have_memory(plan, split)


def _nodes_have_memory(plan: Plan, split: Split) -> bool:
    ranks, free = plan.ranks_by_node, split.candidate.mapping.host_bytes
    return all(
        need + ranks[machine.node.name] * _COMPILER_BYTES <= free(machine)
        for machine, need in split.host_bytes.items()
    )


def _saved_seconds(plan: Plan, split: Split) -> float:
    """Returns how much compiling shortens the busiest stage's step."""
    chain = split.candidate.chain
    shares = np.array([_SAVED_SHARES.get(op.kind.removesuffix("_"), 0) for op in chain.graph.ops])
    busy = [stage.busy_seconds for stage in plan.stages]
    after = list(busy)
    for stage, ranks in enumerate(split.candidate.mapping.stage_ranks):
        seconds = chain.op_times.seconds(ranks[0].machine.device, plan.micro_batch_size).sum(1) * shares
        own = [at for c in plan.chunks if c.stage == stage for at in range(c.start, c.stop)]
        after[stage] -= plan.microbatches * float(seconds[own].sum())
    return max(busy) - max(after)


def _why_no_streams(plan: Plan, graph: Graph) -> str | None:
    """Returns why the plan cannot use several streams, or None if it can."""
    if plan.device_type == "cpu":
        return "CPU devices have no streams"
    if graph.whole_reason:
        return "the model has no graph"
    if plan.division.exchanges:
        return "coupled replicas must issue their exchanges in one order"
    if plan.tensor > 1:
        return "tensor parallelism must issue its collectives in one order"
    if plan.context > 1 or plan.expert > 1:
        return "context and expert parallelism must issue their collectives in one order"
    if any(stage.recompute for stage in plan.stages):
        return "a recomputed pass runs inside the backward pass, on whichever stream that is"
    if _defers_weight_gradients(plan):
        return f"the {plan.schedule} schedule computes weight gradients outside autograd"
    if plan.sharded:
        return "sharded weights are gathered to a new address in each step"
    return None


def _defers_weight_gradients(plan: Plan) -> bool:
    return any("W" in action for stage in plan.stages for action in stage.actions)
