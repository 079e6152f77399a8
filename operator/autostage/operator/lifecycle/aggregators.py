"""What happens when an aggregator pod is lost.

An aggregator only speeds a job up, so that is not the job's failure: it restarts without aggregators.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

from autostage.api.documents.reports import AGGREGATOR_LOST
from autostage.operator.core.objects import Object
from autostage.operator.lifecycle.decision import Decision
from autostage.operator.lifecycle.observed_state import ObservedState
from autostage.operator.lifecycle.pod_states import Blame, PodFailure

_FIRST_PAUSE_SECONDS, _GROWTH, _LONGEST_PAUSE_SECONDS = 900, 4, 24 * 3600


def aggregators_of(observed: ObservedState) -> dict[str, Object | None]:
    plan = observed.job.status.plan
    return {member.name: observed.pod(member.name) for member in (plan and plan.aggregators) or []}


def as_aggregator_loss(failure: PodFailure) -> PodFailure:
    """Blames the cluster and no node, since the next plan has no aggregators and may keep its devices."""
    return replace(failure, blame=Blame.CLUSTER, reason=AGGREGATOR_LOST, node=None)


def merge_aggregator_failures(
    of_stages: Sequence[PodFailure], of_aggregators: Sequence[PodFailure]
) -> list[PodFailure]:
    """Returns the failures that count. Aggregators end when a stage does, so a stage's own cause wins."""
    reports = [failure for failure in of_stages if failure.reason == AGGREGATOR_LOST]
    others = [failure for failure in of_stages if failure.reason != AGGREGATOR_LOST]
    if any(failure.blame is not Blame.PEER for failure in others):
        return others
    return [*map(as_aggregator_loss, of_aggregators or reports), *others]


def do_without_aggregators(decision: Decision) -> None:
    """Bars aggregators for longer after each loss, since the job's image or namespace may be the cause."""
    scheduling = decision.status.scheduling
    if scheduling.has_no_aggregators(decision.now.timestamp()):
        return
    losses = scheduling.aggregator_losses or 0
    seconds = min(_FIRST_PAUSE_SECONDS * _GROWTH ** min(losses, 10), _LONGEST_PAUSE_SECONDS)
    scheduling.aggregator_losses = losses + 1
    scheduling.no_aggregators_until = decision.timestamp + timedelta(seconds=seconds)
