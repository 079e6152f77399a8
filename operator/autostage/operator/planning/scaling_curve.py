"""Estimates a job's scaling curve: the planner's step time at each size, on each type of GPU."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from autostage.api.documents.plan import Plan
from autostage.api.hardware.topology import Topology
from autostage.api.resources.corrections import Corrections
from autostage.api.resources.job import JobSpec
from autostage.operator.accounting.allocation import SizeOption
from autostage.operator.accounting.node_table import NodeTable
from autostage.operator.core.verdicts import Obstacle
from autostage.operator.planning.eligible_nodes import EligibleNodes
from autostage.operator.planning.process import PlanRequest, PlanResponse
from autostage.operator.planning.request_spec import spec_for_estimate

Ask = Callable[[PlanRequest], Awaitable[PlanResponse]]

SHORTEST_STEP_SECONDS = 1e-6
_LADDER = sorted({base * 2**power for base in (1, 3) for power in range(13)})


class SizeEstimate(NamedTuple):
    """One point of a scaling curve."""

    devices: int
    step_seconds: float
    product: str | None
    """The GPU type, or None for any mix."""
    host_bytes: float
    """The host memory for each device."""
    node_multiple: int
    """The plan's devices on each node are a multiple of this."""
    guessed: bool = False


@dataclass(frozen=True)
class ScalingCurve:
    """Where a job could run and how fast, if no other job held any device."""

    eligible: EligibleNodes
    corrections: Corrections
    """The job's corrections, or looser ones if nothing fits with those."""
    points: tuple[SizeEstimate, ...] = ()
    obstacle: Obstacle | None = None
    """Why there are no points."""
    sampled: bool = True
    """It was estimated on the samples of `eligible`, so it holds as long as those stay the same."""

    def options(self, node_table: NodeTable, guesses: bool = True) -> list[SizeOption]:
        """Returns the points for the scheduler. `guesses` adds mixes of GPU types that were not planned."""
        return [
            SizeOption(
                s.devices,
                s.step_seconds,
                None if s.product is None else self.eligible.mask(node_table, s.product),
            )
            for s in self.points
            if guesses or not s.guessed
        ]


async def estimate_curve(
    ask: Ask,
    spec: JobSpec,
    corrections: Corrections,
    eligible: EligibleNodes,
    idle: Callable[[], Topology],
) -> ScalingCurve:
    """Plans the job at a ladder of sizes. `ask` adds its graph, and `idle` returns all its eligible nodes."""
    if spec.parallelism.placer == "auto":
        spec = spec.model_copy(update={"parallelism": spec.parallelism.model_copy(update={"placer": "dp"})})
    full_size = PlanRequest(
        topology=eligible.sample,
        spec=spec_for_estimate(spec, spec.max_devices),
        hurried=True,
    )
    for tried in (corrections, *corrections.fallbacks()):
        full_size = full_size.model_copy(update={"corrections": tried})
        answer = await ask(full_size)
        if answer.plan or answer.final:
            break
    curve = ScalingCurve(eligible, full_size.corrections)
    if answer.plan is None and not answer.final:
        # With more time and more nodes it may fit after all, and else the message needs their names.
        curve = replace(curve, sampled=False)
        answer = await ask(full_size.model_copy(update={"topology": idle(), "hurried": False}))
    if answer.plan is None:
        message = answer.message if answer.final else f"even on idle nodes, {answer.message}"
        return replace(curve, obstacle=Obstacle(answer.reason, message, answer.final))
    points = await _all_points(ask, full_size, eligible) if curve.sampled else []
    points = sorted(points or [_point(answer.plan, None)], key=lambda point: point[:2])
    return replace(curve, points=tuple(points))


async def _all_points(ask: Ask, full_size: PlanRequest, eligible: EligibleNodes) -> list[SizeEstimate]:
    if len(eligible.samples) == 1:
        return [_point(plan, None) for plan in await _plans(ask, full_size)]
    points = [
        _point(plan, product)
        for product, sample in eligible.samples.items()
        for plan in await _plans(ask, full_size.model_copy(update={"topology": sample}))
    ]
    # A mix of the types that can each run the job is taken to be as fast as the slowest.
    slowest = {point.devices: point for point in sorted(points) if point.devices > 1}
    mixed = {devices: point._replace(product=None, guessed=True) for devices, point in slowest.items()}
    for plan in await _plans(ask, full_size, above=max(slowest, default=1)):
        mixed[plan.devices] = _point(plan, None)
    return points + list(mixed.values())


async def _plans(ask: Ask, full_size: PlanRequest, above: int = 0) -> list[Plan]:
    """Plans from the largest size down the ladder, then bisects to find the smallest that fits."""
    plans, fewest = list[Plan](), max(full_size.spec.min_devices, above + 1)
    most, failed = full_size.spec.max_devices, False
    while most >= fewest:
        plan = (
            await ask(full_size.model_copy(update={"spec": spec_for_estimate(full_size.spec, most)}))
        ).plan
        if plan and plan.devices > above:
            plans.append(plan)
        elif plans and not plan:
            fewest, failed = most + 1, True
        else:
            break
        smallest = plans[-1].devices
        rungs = (size for size in (fewest, *_LADDER) if size < smallest)
        most = (fewest + smallest - 1) // 2 if failed else max(rungs, default=0)
    return plans


def _point(plan: Plan, product: str | None) -> SizeEstimate:
    host_bytes = sum(pod.memory_bytes for pod in plan.pods) / plan.devices
    seconds = max(plan.step_seconds, SHORTEST_STEP_SECONDS)
    return SizeEstimate(plan.devices, seconds, product, host_bytes, math.gcd(*plan.ranks_by_node.values()))
