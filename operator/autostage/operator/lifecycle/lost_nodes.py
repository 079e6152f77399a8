"""A pod on a dead node still shows as running, and never finishes stopping."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from autostage.operator.cluster.cache import Store
from autostage.operator.lifecycle.decision import Decision
from autostage.operator.lifecycle.observation import Observation
from autostage.operator.objects import Object, condition_of, dig, has_ended, is_ready

_LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)


def lost_nodes(pods: Iterable[Object], nodes: Store) -> dict[str, datetime]:
    lost = {}
    for name in {pod["spec"].get("nodeName") for pod in pods if not has_ended(pod)} - {None}:
        node = nodes.get(("", name))
        if node is None or not is_ready(node):
            since = condition_of(node or {}, "Ready").get("lastTransitionTime")
            lost[name] = datetime.fromisoformat(since) if since else _LONG_AGO
    return lost


def is_stranded(seen: Observation, decision: Decision, pod: Object, corroborated: bool = False) -> bool:
    """A node may only have lost the API server while its pods train on, unless their peers say otherwise."""
    since = seen.lost_nodes.get(dig(pod, "spec", "nodeName"))
    if since is None or has_ended(pod):
        return False
    return corroborated or decision.reached(since + timedelta(seconds=seen.settings.lost_node_seconds))
