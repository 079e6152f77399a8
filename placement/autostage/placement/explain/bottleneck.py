"""Says where a step's time goes, by simulating it again without one cost after the other."""

from typing import NamedTuple

from autostage.placement.candidates.candidate import Split
from autostage.placement.hardware.link import Link

_FREE = Link(float("inf"), 0.0)
_WORTH_NAMING = 0.02
_EXCHANGE = "gradient exchange between replicas"
_TRAFFIC = {
    _EXCHANGE: ("replica_link", "shard_link", "copy_link", "expert_shard_link", "expert_copy_link"),
    "transfers between stages": ("entry_link", "exit_link", "tied_link"),
    "tensor-parallel sums": ("tensor_link",),
    "exchanges for attention": ("context_link",),
    "tokens on their way to experts": ("expert_link",),
}


class StepParts(NamedTuple):
    """A step's time, divided into each kind of traffic and each stage's compute."""

    step_seconds: float
    traffic_seconds: dict[str, float]
    compute_seconds: list[float]
    """For each stage."""


def step_parts(split: Split) -> StepParts:
    traffic, freed, without = dict[str, float](), dict[str, Link](), split
    for name, links in _TRAFFIC.items():
        freed |= dict.fromkeys(links, _FREE)
        before, without = without, split.on_links(**freed)
        traffic[name] = before.step_seconds - without.step_seconds
    return StepParts(split.step_seconds, traffic, without.busy_seconds)


def bottleneck(step: StepParts) -> str:
    """Names the parts of the step from the largest down, such as `compute on stage 1 (71%); then ...`."""
    parts, busy = dict(step.traffic_seconds), step.compute_seconds
    busiest = busy.index(max(busy))
    parts["compute" if len(busy) == 1 else f"compute on stage {busiest}"] = busy[busiest]
    # One stage has no pipeline. Its remainder is the part of the exchange that needs no link.
    remainder = _EXCHANGE if len(busy) == 1 else "filling and draining the pipeline"
    parts[remainder] = parts.get(remainder, 0) + step.step_seconds - sum(parts.values())
    whole = max(step.step_seconds, 1e-12)
    first, *rest = sorted(parts, key=parts.__getitem__, reverse=True)
    then = ", ".join(
        f"{name} ({parts[name] / whole:.0%})" for name in rest if parts[name] >= _WORTH_NAMING * whole
    )
    return f"{first} ({parts[first] / whole:.0%} of the step)" + (f"; then {then}" if then else "")
