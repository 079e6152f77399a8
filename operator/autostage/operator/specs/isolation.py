"""Builds a job's NetworkPolicy. It keeps other pods out, since ranks connect without passwords."""

from collections.abc import Sequence
from ipaddress import ip_network
from typing import NamedTuple

from autostage.api.documents.assignment import METRICS_PORT, RENDEZVOUS_PORT
from autostage.operator.core.job import ROLE_LABEL, Job
from autostage.operator.core.objects import UID_LABEL, Object, dig

ROLES = ("trace", "train", "aggregate")
_DNS_NAMESPACES = {
    "key": "kubernetes.io/metadata.name",
    "operator": "In",
    "values": ["kube-system", "openshift-dns"],
}
_DNS = {
    # The address is NodeLocal DNSCache's.
    "to": [
        {"namespaceSelector": {"matchExpressions": [_DNS_NAMESPACES]}},
        {"ipBlock": {"cidr": "169.254.20.10/32"}},
    ],
    "ports": [{"port": port, "protocol": protocol} for port in (53, 5353) for protocol in ("UDP", "TCP")],
}


class Endpoint(NamedTuple):
    """One address of the API server."""

    address: str
    port: int


def pod_labels(job: Job) -> list[dict[str, str]]:
    """Returns, for each role of the job's pods, the labels that another NetworkPolicy may select by."""
    labels = (dig(job.spec.template, "metadata", "labels") or {}) | job.child_metadata("")["labels"]
    return [labels | {ROLE_LABEL: role} for role in ROLES]


def network_policy(
    job: Job, scrapers: Sequence[Object], api_server: Sequence[Endpoint] | None = None
) -> Object:
    """With `api_server` it has the rules for egress that a job needs under default-deny."""
    own = {"matchLabels": {UID_LABEL: job.uid}}
    ingress: list[Object] = [{"from": [{"podSelector": own}]}]
    if scrapers:  # A rule without peers would let everyone in.
        ports = [{"port": METRICS_PORT, "protocol": "TCP"}, *_declared_ports(job)]
        ingress.append({"from": list(scrapers), "ports": ports})
    spec: Object = {"podSelector": own, "policyTypes": ["Ingress"], "ingress": ingress}
    if api_server is not None:
        egress = [{"to": [{"podSelector": own}]}, _DNS, *filter(None, map(_rule_for, api_server))]
        spec |= {"policyTypes": ["Ingress", "Egress"], "egress": egress}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": job.child_metadata(job.prefix),
        "spec": spec,
    }


def _rule_for(endpoint: Endpoint) -> Object | None:
    try:
        block = {"cidr": str(ip_network(endpoint.address))}
    except ValueError:  # a host name, whose addresses are among the other endpoints
        return None
    return {"to": [{"ipBlock": block}], "ports": [{"port": endpoint.port, "protocol": "TCP"}]}


def _declared_ports(job: Job) -> list[Object]:
    """Returns the ports that the template declares, such as a sidecar's metrics port."""
    pod = job.spec.template.get("spec") or {}
    containers = [*(pod.get("containers") or []), *(pod.get("initContainers") or [])]
    return [
        {"port": port["containerPort"], "protocol": port.get("protocol") or "TCP"}
        for container in containers
        for port in container.get("ports") or []
        if port["containerPort"] not in (METRICS_PORT, RENDEZVOUS_PORT)
    ]
