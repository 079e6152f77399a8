"""An aggregator only ever speeds a job up, so losing one is no failure: the job goes on without any."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

from autostage.api.documents.reports import AGGREGATOR_LOST
from autostage.operator.core.objects import Object
from autostage.operator.lifecycle.decision import Decision
from autostage.operator.lifecycle.observation import Observation
from autostage.operator.lifecycle.pod_states import Blame, Ending

_FIRST_PAUSE_SECONDS, _GROWTH, _LONGEST_PAUSE_SECONDS = 900, 4, 24 * 3600


def aggregators_of(seen: Observation) -> dict[str, Object | None]:
    plan = seen.job.status.plan
    return {member.name: seen.pod(member.name) for member in (plan and plan.aggregators) or []}


def as_loss(ending: Ending) -> Ending:
    """No node is a suspect, since the next plan has no aggregators and may well keep its devices."""
    return replace(ending, blame=Blame.CLUSTER, reason=AGGREGATOR_LOST, node=None)


def weigh_losses(of_stages: Sequence[Ending], of_aggregators: Sequence[Ending]) -> list[Ending]:
    """For an attempt with aggregators. They also end when a stage does, so a stage's own cause goes first."""
    reports = [ending for ending in of_stages if ending.reason == AGGREGATOR_LOST]
    others = [ending for ending in of_stages if ending.reason != AGGREGATOR_LOST]
    if any(ending.blame is not Blame.PEER for ending in others):
        return others
    return [*map(as_loss, of_aggregators or reports), *others]


def do_without_aggregators(decision: Decision) -> None:
    """For longer each time, since the cause may be the job's image or its namespace's rules."""
    scheduling = decision.status.scheduling
    if scheduling.has_no_aggregators(decision.now.timestamp()):
        return
    losses = scheduling.aggregator_losses or 0
    seconds = min(_FIRST_PAUSE_SECONDS * _GROWTH ** min(losses, 10), _LONGEST_PAUSE_SECONDS)
    scheduling.aggregator_losses = losses + 1
    scheduling.no_aggregators_until = decision.timestamp + timedelta(seconds=seconds)
