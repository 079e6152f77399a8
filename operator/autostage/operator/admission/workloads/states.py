"""The states of a workload, each with the data that is valid only in it.

    Pending --assume--> Assumed  ~~>  Running --interrupt--> Stopping  ~~>  Pending
       '-----reject---> Rejected

`WorkloadStore` makes the named transitions. Each yields a verdict, which the controller writes to the job's
status. Once the status shows the change (~~>), `WorkloadStore.reset` puts the workload in a fresh `Pending`
or `Running`. It does so from any state, since an attempt can also fail or be suspended.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from autostage.api.documents.plan import Plan
from autostage.operator.accounting.allocation import Amounts
from autostage.operator.accounting.node_table import NodeTable
from autostage.operator.accounting.resource_quotas import QuotaKey
from autostage.operator.core.objects import Object
from autostage.operator.core.verdicts import Grant, Interruption, Obstacle
from autostage.operator.nodes.slots import SlotProvider


class GangPods(NamedTuple):
    """The pods of one attempt. They are built for the dry run, and reused for the grant."""

    stages: list[Object]
    aggregators: list[Object]
    stop_seconds: int
    """The grace period that the checkpoint needs."""
    built_from: object
    """The pods are built again if this has changed. See `gang_pods`."""


class Proposal(NamedTuple):
    """A plan whose pods have passed their dry run. A later cycle grants it if its devices are still free."""

    plan: Plan
    memory_share: float | None
    checkpoint_bytes: float
    planned_at: float
    pods: GangPods
    mutated_stages: Sequence[Object]
    """The stage pods with what the API server adds to them, which is what nodes and quotas are charged."""


class NoFit(NamedTuple):
    """No plan fitted the devices that the scheduler had found, so the workload needs more to be free."""

    obstacle: Obstacle
    node_table: NodeTable
    free: Amounts
    until: float


class QuotaShortfall(NamedTuple):
    """A plan's pods exceeded a ResourceQuota through requests that the scheduler does not count."""

    obstacle: Obstacle
    quota_key: QuotaKey
    left: int
    devices: int


@dataclass(eq=False)
class Pending:
    """The workload waits for devices, or for a plan on those that the scheduler has nominated."""

    verdict: Obstacle | None = None
    """The reason for waiting that the job's status shows."""
    next_obstacle: tuple[Obstacle, float] | None = None
    """A different reason that has not lasted long enough to be shown, and since when it holds."""
    nominated_since: float | None = None
    planning: asyncio.Task[None] | None = None
    proposal: Proposal | None = None
    lost_devices: bool = False
    """Others took the devices of an earlier proposal, so the next one keeps to the nominated nodes."""
    lost_slots: int = 0
    """How often others took the aggregation slots of its proposal."""
    strict_packing: bool = False
    """A looser allocation had no plan, so its devices must be packed as the scaling curve assumes."""
    no_fit: NoFit | None = None
    shortfall: QuotaShortfall | None = None

    def record_no_fit(self, no_fit: NoFit) -> None:
        """The first failure only makes the packing strict. Later ones wait for more to be free."""
        self.no_fit = no_fit if self.strict_packing else None
        self.strict_packing = True


@dataclass(frozen=True)
class Rejected:
    """The workload can never run, and the controller is about to fail its job."""

    verdict: Obstacle


@dataclass(frozen=True)
class Assumed:
    """Devices are granted and counted as used, and the controller is about to create the pods."""

    verdict: Grant


class VerifiedGrowth(NamedTuple):
    """Devices on which a real plan is fast enough to repay a restart."""

    devices_by_node: dict[str, int]
    step_seconds: float


class CheckedSize(NamedTuple):
    """A dry run has shown that the API server would accept the job's pods on this many devices."""

    devices: int
    valid_until: float


@dataclass(eq=False)
class Running:
    """The job's status says that it is admitted. Admission looks for a better size, plan or slots for it."""

    verdict: ClassVar[None] = None
    planning: asyncio.Task[None] | None = None
    """Verifies a growth, or looks for a better balanced plan."""
    growth: VerifiedGrowth | None = None
    next_growth: float = 0
    next_rebalance: float = 0
    checking: asyncio.Task[None] | None = None
    """Dry-runs the pods of a new size."""
    checked: CheckedSize | None = None
    next_resize: float = 0
    slot_plans: dict[frozenset[SlotProvider], Plan | None] = field(default_factory=dict)
    """For a job without aggregation slots: its plan if it had one from each of those providers."""


@dataclass(frozen=True)
class Stopping:
    """The attempt is told to checkpoint and stop. The workload already competes for its next devices."""

    verdict: Interruption


State = Pending | Rejected | Assumed | Running | Stopping

TRANSITIONS: set[tuple[type[State], type[State]]] = {
    (Pending, Assumed),
    (Pending, Rejected),
    (Rejected, Rejected),  # A plan that was already under way may find another final obstacle.
    (Running, Stopping),
}


def is_busy(task: asyncio.Task[None] | None) -> bool:
    return task is not None and not task.done()
