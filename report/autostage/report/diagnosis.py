"""Names what limits a step, from a plan's prediction or from a run's measurements.

The step is divided into the mean stage's useful compute and several kinds of overhead. The largest overhead
is the bottleneck if it takes a notable share of the step. Otherwise compute is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from autostage.api.documents.measurements import Measurements
from autostage.api.documents.plan import Plan
from autostage.api.encoding.units import format_seconds

Cause = Literal["compute", "links", "idle stages", "memory", "input", "checkpoints"]

_MIN_BOTTLENECK_SHARE = 0.15


@dataclass(frozen=True)
class Diagnosis:
    """A step's bottleneck, with the evidence and a remedy."""

    cause: Cause
    finding: str
    """One sentence, with its figures."""
    advice: str
    shares: dict[Cause, float]
    """The part of the step that each cause takes. They add up to 1."""


def predicted(plan: Plan, data_wait_seconds: float = 0) -> Diagnosis:
    """Diagnoses a plan. A plan does not predict the wait for data, so the caller may add that to the step."""
    compute = [s.busy_seconds if s.compute_seconds is None else s.compute_seconds for s in plan.stages]
    links = plan.link_seconds
    if links is None:  # A stored plan may lack it. Without a pipeline, only the links cause waiting.
        links = max(plan.step_seconds - compute[0], 0) if len(compute) == 1 < plan.devices else 0
    waits: dict[Cause, float] = {"links": links, "input": data_wait_seconds}
    return _diagnose(plan, plan.step_seconds + data_wait_seconds, compute, waits)


def measured(plan: Plan, measurements: Measurements) -> Diagnosis:
    """Diagnoses a run."""
    stages = measurements.stages
    waits: dict[Cause, float] = {
        "links": fmean(stage.communication_seconds for stage in stages),
        "input": stages[0].data_wait_seconds,  # The other stages idle meanwhile.
        "checkpoints": max(stage.checkpoint_seconds for stage in stages),
    }
    return _diagnose(plan, measurements.step_seconds, [stage.compute_seconds for stage in stages], waits)


def layer_exchange_seconds(plan: Plan) -> float:
    """Returns the mean stage's predicted wait for its tensor, context and expert groups."""
    if plan.tensor == plan.context == plan.expert == 1:
        return 0
    return fmean(s.busy_seconds - (s.compute_seconds or s.busy_seconds) for s in plan.stages)


def _diagnose(
    plan: Plan, step_seconds: float, compute: Sequence[float], waits: dict[Cause, float]
) -> Diagnosis:
    repeated = fmean(part * seconds for part, seconds in zip(_recomputed(plan), compute, strict=True))
    seconds: dict[Cause, float] = {"compute": fmean(compute) - repeated, "memory": repeated, **waits}
    rest = max(step_seconds - sum(seconds.values()), 0)
    waiting: Cause = "idle stages" if plan.devices > 1 else "compute"
    seconds[waiting] = seconds.get(waiting, 0) + rest
    total = sum(seconds.values()) or 1
    shares = {cause: amount / total for cause, amount in seconds.items()}
    overhead = max((cause for cause in shares if cause != "compute"), key=shares.__getitem__)
    cause = overhead if shares[overhead] >= _MIN_BOTTLENECK_SHARE else "compute"
    amount = f"{format_seconds(seconds[cause])} ({shares[cause]:.0%} of a step)"
    if cause == "idle stages":
        return Diagnosis(cause, *_why_idle(plan, compute, rest, amount), shares)
    finding, advice = _WORDS[cause]
    if cause == "links" and 2 * layer_exchange_seconds(plan) > (plan.link_seconds or 0):
        # These sums grow with the batch, so a larger one would not help.
        degrees = " and ".join(name for name in ("tensor", "context", "expert") if getattr(plan, name) > 1)
        advice = (
            f"Most is for {degrees} parallelism. Use faster links, or larger devices that need less of it."
        )
    return Diagnosis(cause, finding.format(amount), advice, shares)


_WORDS: dict[Cause, tuple[str, str]] = {
    "compute": (
        "The devices compute for {}, and no wait is large.",
        "Use more or faster devices, or training.precision: bf16 if it is not set.",
    ),
    "links": (
        "The devices wait on each other's data for {}.",
        "Use faster links or fewer devices, or raise training.globalBatchSize.",
    ),
    "memory": (
        "Recomputing activations, to save memory, takes {}.",
        "Use more or larger devices, or smaller micro-batches, and leave parallelism.recompute unset.",
    ),
    "input": (
        "The data set is slow: training waits for batches for {}.",
        "Raise training.loaderWorkers and the trainer's CPUs, or prepare the samples ahead.",
    ),
    "checkpoints": (
        "Saving checkpoints holds training up for {}.",
        "Raise training.checkpointEverySteps, or use a faster volume.",
    ),
}


def _why_idle(plan: Plan, compute: Sequence[float], idle_seconds: float, amount: str) -> tuple[str, str]:
    if len(compute) == 1:
        return (
            f"Some devices take longer than the others, so the mean device idles for {amount}.",
            "Look for a slow or shared device, or for samples of very different lengths.",
        )
    longest, shortest = max(compute), min(compute)
    if longest - fmean(compute) >= idle_seconds / 2:
        return (
            f"The stages are unbalanced: stage {compute.index(longest)} computes for "
            f"{format_seconds(longest)} and stage {compute.index(shortest)} for {format_seconds(shortest)}, "
            f"so the mean stage idles for {amount}.",
            "Leave parallelism.stages unset, or divide the largest layer so that a cut can fall inside it.",
        )
    count = f"{plan.microbatches} micro-batch{'es' * (plan.microbatches > 1)}"
    return (
        f"The pipeline fills and drains with {count}, so the mean stage idles for {amount}.",
        "Use fewer stages, or raise training.globalBatchSize; leave parallelism.microbatches unset.",
    )


def _recomputed(plan: Plan) -> list[float]:
    """Returns the fraction of each stage's compute that repeats its forward passes."""
    forward = [0.0] * len(plan.stages)
    for chunk in plan.chunks:
        forward[chunk.stage] += plan.microbatches * chunk.seconds.forward
    return [  # A stored plan may lack `recompute_seconds`, and then recomputes whole passes.
        min((stage.recompute_seconds or seconds) / stage.busy_seconds, 0.5)
        if stage.recompute and stage.busy_seconds
        else 0
        for seconds, stage in zip(forward, plan.stages, strict=True)
    ]
