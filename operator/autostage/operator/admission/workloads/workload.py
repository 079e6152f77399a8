"""A job that holds devices or wants some, and what admission has worked out for it.

All of it can be worked out again, so a restarted operator loses nothing.
"""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from autostage.api.hardware.cuda_build import CudaBuild
from autostage.api.resources.corrections import Corrections
from autostage.api.resources.job import JobSpec
from autostage.operator.admission.workloads.mutations import Mutations
from autostage.operator.admission.workloads.remaining_work import RemainingWork
from autostage.operator.admission.workloads.states import Assumed, Pending, Running, State, Stopping
from autostage.operator.core.job import Job
from autostage.operator.core.verdicts import Obstacle
from autostage.operator.nodes.claims import Claim
from autostage.operator.nodes.slots import SlotProvider
from autostage.operator.planning.scaling_curve import ScalingCurve

_S = TypeVar("_S", bound=State)


@dataclass(frozen=True)
class WorkloadRequest:
    """What the controller last saw of a job."""

    job: Job
    attempt: int
    """The number of its next attempt."""
    graph_digest: str
    """Empty if the job only needs room for its trace pod."""
    claims: Sequence[Claim] | None
    """None if something that the pods mount has gone, so that they could not be made again."""
    ready: bool = True
    """If false, the job only keeps its place in the queue while its earlier pods stop."""

    @cached_property
    def admitted(self) -> bool:
        return self.job.status.holds("Admitted")

    @property
    def corrections(self) -> Corrections:
        return self.job.status.corrections or Corrections()


class SlotReservation(NamedTuple):
    """Aggregation slots that are kept for a job's next attempt."""

    providers: Sequence[SlotProvider]
    until: float
    step_seconds: float | None = None
    """The step time with them. It is set only if the job must still be stopped in order to take them."""


class CycleError(NamedTuple):
    """Admission itself failed on a workload, and leaves it out of the cycles for a while."""

    obstacle: Obstacle
    until: float


@dataclass
class PodSample:
    """What the latest dry run of a sample pod showed of the cluster's webhooks, limits and policies."""

    mutations: Mutations | None = None
    mutated_spec: JobSpec | None = None
    due: float = 0
    """When to make the next dry run."""

    @property
    def refuses_all(self) -> bool:
        return self.mutations is not None and self.mutations.refuses_all


@dataclass
class CurveEstimate:
    """A workload's scaling curve, and what `CurveUpdater` needs in order to tell when it is out of date."""

    curve: ScalingCurve | None = None
    is_stale: bool = False
    """The curve predates the job's latest corrections, and serves only to keep its place in the queue."""
    build: CudaBuild | None = None
    """That of the image's torch. It is read from the graph first, since it rules out nodes."""
    node_requirements: str = ""
    """Those for which the curve was estimated."""
    basis: object = None
    """`WorkloadPlanner.basis` when the latest estimate began."""
    task: asyncio.Task[None] | None = None
    began: float = 0
    retry_at: float = math.inf
    """Infinite once an estimate has succeeded."""


@dataclass(eq=False)
class Workload:
    """Admission's record of one job. `state` has what ends with a wait or an attempt; the rest lasts."""

    request: WorkloadRequest
    state: State = field(default_factory=Pending)
    error: CycleError | None = None
    node_requirements: str = ""
    """See `node_requirements_of`."""
    sample: PodSample = field(default_factory=PodSample)
    estimate: CurveEstimate = field(default_factory=CurveEstimate)
    remaining: RemainingWork = field(default_factory=RemainingWork)
    preferred: dict[str, int] | None = None
    """The devices on each node that it was last nominated for, or was stopped in order to move to."""
    slot_reservation: SlotReservation | None = None
    next_slot_bid: float = 0
    tasks: set[asyncio.Task[None]] = field(default_factory=set)

    @property
    def job(self) -> Job:
        return self.request.job

    @property
    def spec(self) -> JobSpec:
        """The spec to plan with, which includes what the cluster adds to the job's pods."""
        return self.sample.mutated_spec or self.job.spec

    @property
    def curve(self) -> ScalingCurve | None:
        return self.estimate.curve

    @property
    def holds_devices(self) -> bool:
        return isinstance(self.state, Assumed | Running)

    @property
    def wants_devices(self) -> bool:
        return isinstance(self.state, Pending | Stopping)

    def state_as(self, kind: type[_S]) -> _S:
        """Returns the state, which the caller knows to be of that kind."""
        if not isinstance(self.state, kind):
            raise RuntimeError(f"the workload is {type(self.state).__name__}, not {kind.__name__}")
        return self.state

    def active_error(self, now: float) -> Obstacle | None:
        return self.error.obstacle if self.error and now < self.error.until else None

    def cancel_tasks(self, keep: asyncio.Task[None] | None = None) -> None:
        for task in self.tasks - {keep}:
            task.cancel()
