"""Keeps a job off the nodes on which its attempts have failed.

Only the pod says that its node is at fault, and it may be wrong. So until the job trains past its furthest
step, only a few such faults are exempt from `backoffLimit`.
"""

from collections.abc import Collection
from dataclasses import replace
from datetime import timedelta

from autostage.api.documents.reports import PEER_LOST
from autostage.api.resources.status import AvoidedNode
from autostage.operator.lifecycle.decision import Decision
from autostage.operator.lifecycle.pod_states import Blame, PodFailure

FREE_FAULTS, FREE_LINK_FAULTS = 8, 3
_BELIEVED_FAULTS = 2
"""So many faults without progress are recorded on their nodes. More are likely the job's own."""
_SUSPICION = timedelta(minutes=5)
_FIRST_BAR, _LONGEST_BAR, _AFTER_A_FAULT = timedelta(minutes=5), timedelta(hours=1), timedelta(hours=24)
_MOST_AVOIDED = 32


def avoid_suspect_nodes(decision: Decision, failure: PodFailure, nodes: Collection[str]) -> PodFailure:
    """Records the nodes to avoid, and returns the failure with its final blame. `nodes` are the attempt's."""
    scheduling = decision.status.scheduling
    unproven = scheduling.unproven_faults or 0
    if failure.blame is Blame.NODE and failure.node:
        _avoid(decision, failure.node, fault=True)
        decision.node_fault = (failure.node, failure.reason) if unproven < _BELIEVED_FAULTS else None
        free = unproven < FREE_FAULTS
    elif failure.reason == PEER_LOST and len(nodes) > 1:  # All ranks lived, so a link is the likely cause.
        for node in sorted(nodes)[: _MOST_AVOIDED // 2]:
            _avoid(decision, node)
        free = unproven < FREE_LINK_FAULTS
    else:
        if failure.node:
            _avoid(decision, failure.node)
        return failure
    step = decision.status.progress.step if decision.status.progress else 0
    scheduling.unproven_faults, scheduling.furthest_step = (
        unproven + 1,
        max(scheduling.furthest_step or 0, step),
    )
    return replace(failure, blame=Blame.CLUSTER if free else Blame.JOB)


def _avoid(decision: Decision, name: str, fault: bool = False) -> None:
    scheduling, now = decision.status.scheduling, decision.timestamp
    avoided = {node.name: node for node in scheduling.avoided_nodes or [] if now < node.until}
    node = avoided.pop(name, None) or AvoidedNode(name=name, not_before=now, until=now)
    node.until = max(node.until, now + (_AFTER_A_FAULT if fault else _SUSPICION))
    if fault:
        node.not_before = now + min(_FIRST_BAR * 2 ** min(node.faults, 8), _LONGEST_BAR)
        node.faults += 1
    scheduling.avoided_nodes = [*avoided.values(), node][-_MOST_AVOIDED:]
