"""A job that holds devices or wants some, and what admission has worked out for it.

All of it can be worked out again, so a restarted operator loses nothing.
"""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from autostage.api.documents.plan import Plan
from autostage.api.hardware.cuda_build import CudaBuild
from autostage.api.resources.corrections import Corrections
from autostage.api.resources.job import JobSpec
from autostage.operator.accounting.allocation import Amounts
from autostage.operator.accounting.node_table import Floor
from autostage.operator.accounting.quotas import Account
from autostage.operator.admission.mutations import Mutations
from autostage.operator.admission.remaining import Remaining
from autostage.operator.core.job import Job
from autostage.operator.core.objects import Object
from autostage.operator.core.verdicts import Grant, Interruption, Obstacle, Verdict
from autostage.operator.nodes.claims import Claim
from autostage.operator.nodes.slots import Place
from autostage.operator.planning.scaling_curve import Outlook


@dataclass(frozen=True)
class Request:
    job: Job
    attempt: int
    """The next one."""
    graph_digest: str
    """Empty if the job only needs room for its trace pod."""
    claims: Sequence[Claim] | None
    """None if something that the pods mount has gone, so that they could not be made again."""
    ready: bool = True
    """Otherwise the job only keeps its place, while its earlier pods stop."""

    @cached_property
    def admitted(self) -> bool:
        return self.job.status.holds("Admitted")

    @property
    def corrections(self) -> Corrections:
        return self.job.status.corrections or Corrections()


class Proposal(NamedTuple):
    plan: Plan
    memory_share: float | None
    made: float = 0
    checkpoint_bytes: float = 0
    counted: Sequence[Object] = ()
    """Its stage pods, with what the API server adds to them."""


class Earmark(NamedTuple):
    """Slots that are kept for a job's next attempt."""

    places: Sequence[Place]
    until: float
    step_seconds: float | None = None
    """With them, for a job that is yet to be stopped in order to take them."""


class Misfit(NamedTuple):
    """No plan fitted the devices that the policy had found."""

    obstacle: Obstacle
    floor: Floor
    free: Amounts
    until: float


class Overdraft(NamedTuple):
    """A plan's pods were over a ResourceQuota, by something that the policy does not count."""

    obstacle: Obstacle
    account: Account
    left: int
    devices: int


@dataclass
class Turn:
    """From the start of one wait to its end, or from that of one attempt to its end."""

    verdict: Verdict | None = None
    doubt: tuple[Obstacle, float] | None = None
    """Another obstacle than the verdict, and since when."""
    task: asyncio.Task[None] | None = None
    proposal: Proposal | None = None
    seated_since: float | None = None
    """From then on the policy has had devices for it."""
    overtaken: bool = False
    """Others took the devices of an earlier proposal, so the next keeps to the job's own lot."""
    strict: bool = False
    """Its devices must be packed as in the survey, since a looser lot did not do."""
    misfit: Misfit | None = None
    overdraft: Overdraft | None = None
    fault: tuple[Obstacle, float] | None = None
    """An error of the operator's own, and until when it keeps the job out of the policy's way."""
    growth: tuple[dict[str, int], float] | None = None
    """Seats on which a real plan repays a restart, and its step."""
    next_growth: float = 0
    clearing: asyncio.Task[None] | None = None
    cleared: tuple[int, float] | None = None
    """The API server would take its pods on so many devices. That holds until then."""
    next_resize: float = 0
    next_review: float = 0
    outbid: int = 0
    """Times that others took the slots of its proposal."""
    wishes: dict[frozenset[Place], Plan | None] = field(default_factory=dict)
    """Of a running job without slots: the plan that it would have with one at each of those places."""


@dataclass(eq=False)
class Ticket:
    request: Request
    turn: Turn = field(default_factory=Turn)
    needs: str = ""
    """See `needs_of`."""
    mutations: Mutations | None = None
    mutated_spec: JobSpec | None = None
    sample_due: float = 0
    build: CudaBuild | None = None
    """Of the image's torch. It is read from the graph before the survey."""
    outlook: Outlook | None = None
    outlook_is_stale: bool = False
    """It is from before the job's latest corrections, and only keeps its place."""
    outlook_basis: object = None
    outlook_needs: str = ""
    surveying: asyncio.Task[None] | None = None
    survey_began: float = 0
    survey_due: float = math.inf
    """Until one has succeeded."""
    hint: dict[str, int] | None = None
    earmark: Earmark | None = None
    next_bid: float = 0
    remaining: Remaining = field(default_factory=Remaining)

    @property
    def job(self) -> Job:
        return self.request.job

    @property
    def spec(self) -> JobSpec:
        """To plan with: as the job's pods will be once the cluster has added to them."""
        return self.mutated_spec or self.job.spec

    @property
    def holds(self) -> bool:
        verdict = self.turn.verdict
        return isinstance(verdict, Grant) or (self.request.admitted and not isinstance(verdict, Interruption))

    @property
    def wants(self) -> bool:
        verdict = self.turn.verdict
        return not self.holds and not (isinstance(verdict, Obstacle) and verdict.final)

    def cancel(self) -> None:
        for task in filter(None, (self.turn.task, self.turn.clearing, self.surveying)):
            task.cancel()
