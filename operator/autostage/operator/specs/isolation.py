"""Keeps other pods away from a job's ranks. The rendezvous and the collectives have no passwords."""

from collections.abc import Sequence

from autostage.api.assignment import METRICS_PORT, RENDEZVOUS_PORT
from autostage.operator.job import ROLE_LABEL, UID_LABEL, Job
from autostage.operator.objects import Object


def network_policy(job: Job, metrics_peers: Sequence[Object]) -> Object:
    """Without `metrics_peers`, anyone may read the metrics."""
    own = {"matchLabels": {UID_LABEL: job.uid, ROLE_LABEL: "train"}}
    rules: list[Object] = [
        {"from": [{"podSelector": own}]},
        {"from": list(metrics_peers), "ports": [{"port": METRICS_PORT}]},
    ]
    if ports := _declared_ports(job):
        rules.append({"from": [{"podSelector": {}}], "ports": ports})
    return _policy(job, job.prefix, own, rules)


def aggregators_policy(job: Job) -> Object:
    """Policies add up. This one is apart because a job keeps the other as an earlier release made it."""
    roles = {"key": ROLE_LABEL, "operator": "In", "values": ["train", "aggregate"]}
    own = {"matchLabels": {UID_LABEL: job.uid}, "matchExpressions": [roles]}
    return _policy(job, f"{job.prefix}-aggregators", own, [{"from": [{"podSelector": own}]}])


def _policy(job: Job, name: str, own: Object, rules: list[Object]) -> Object:
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": job.child_metadata(name),
        "spec": {"podSelector": own, "policyTypes": ["Ingress"], "ingress": rules},
    }


def _declared_ports(job: Job) -> list[Object]:
    """Such as a sidecar's. They stay open to the job's namespace."""
    pod = job.spec.template.get("spec") or {}
    containers = [*(pod.get("containers") or []), *(pod.get("initContainers") or [])]
    return [
        {"port": port["containerPort"], "protocol": port.get("protocol") or "TCP"}
        for container in containers
        for port in container.get("ports") or []
        if port.get("containerPort") not in (None, RENDEZVOUS_PORT)
    ]
