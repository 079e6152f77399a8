"""Decides when a node counts as lost. A pod on a dead node still shows as running, and never terminates."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta

from autostage.operator.core.objects import Object, condition_of, dig, has_ended, is_ready
from autostage.operator.kube.cache import Store
from autostage.operator.lifecycle.decision import Decision
from autostage.operator.lifecycle.observed_state import ObservedState

_LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)
_AT_ONCE = timedelta(seconds=120)
_MANY = 3


def _since(node: Object | None) -> datetime:
    since = condition_of(node or {}, "Ready").get("lastTransitionTime")
    return datetime.fromisoformat(since) if since else _LONG_AGO


def _created(node: Object) -> datetime:
    return datetime.fromisoformat(node["metadata"]["creationTimestamp"])


def _is_unreachable(node: Object | None) -> bool:
    return condition_of(node or {}, "Ready").get("status") == "Unknown"


def lost_nodes(pods: Iterable[Object], nodes: Store) -> dict[str, datetime]:
    """Returns those of the pods' nodes that are gone or not ready, and since when."""
    names = {pod["spec"].get("nodeName") for pod in pods if not has_ended(pod)} - {None}
    found = {name: nodes.get(("", name)) for name in names}
    return {name: _since(node) for name, node in found.items() if node is None or not is_ready(node)}


def partitioned_nodes(lost: Mapping[str, datetime], nodes: Store, now: datetime) -> set[str]:
    """Returns the lost nodes that became unreachable together with many others.

    Three nodes at once, or half of all, have more likely lost the API server than died. Their pods are left
    alone until Kubernetes evicts them.
    """
    if not (unreachable := [name for name in lost if _is_unreachable(nodes.get(("", name)))]):
        return set()
    times = [_since(node) for node in nodes.all() if _is_unreachable(node)]
    # They do not all come back in the same second. A node that is new has not come back.
    first = min(lost[name] for name in unreachable)
    returned = sum(
        is_ready(node) and max(first, now - _AT_ONCE) < _since(node) and _created(node) < first - _AT_ONCE
        for node in nodes.all()
    )
    many = max(2, min(_MANY, (len(nodes.all()) + 1) // 2))
    return {
        name for name in unreachable if returned + sum(abs(t - lost[name]) < _AT_ONCE for t in times) >= many
    }


def is_on_lost_node(
    observed: ObservedState, decision: Decision, pod: Object, corroborated: bool = False
) -> bool:
    """Whether to give the pod up because its node is lost.

    The node may only have lost the API server while its pods train on. So this waits, unless the failure of a
    peer has `corroborated` the loss.
    """
    node = dig(pod, "spec", "nodeName")
    if (since := observed.lost_nodes.get(node)) is None or has_ended(pod):
        return False
    if corroborated:
        return True
    if node in observed.partitioned_nodes:
        decision.requeue_at(decision.now + _AT_ONCE)
        due = dig(pod, "metadata", "deletionTimestamp")
        return bool(due) and decision.reached_or_requeue(datetime.fromisoformat(due))
    return decision.reached_or_requeue(since + timedelta(seconds=observed.settings.lost_node_seconds))
