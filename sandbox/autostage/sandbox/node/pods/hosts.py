"""Cluster DNS, as the text of each pod's /etc/hosts."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from autostage.sandbox.client import Object
from autostage.sandbox.network import API_ADDRESS
from autostage.sandbox.pki import API_NAMES


class PodEndpoint(NamedTuple):
    """A running pod that a Service may select."""

    pod: Object
    ip: str
    ready: bool


class DnsRecord(NamedTuple):
    """One address of a name within a namespace."""

    ip: str
    name: str
    namespace: str


def host_name(pod: Object) -> str:
    return pod["spec"].get("hostname") or pod["metadata"]["name"][:63].rstrip("-.")


def service_records(services: Iterable[Object], endpoints: list[PodEndpoint]) -> Iterator[DnsRecord]:
    """Resolves every Service to its pods, as for a headless one, since nothing routes cluster IPs."""
    for service in services:
        name, namespace, spec = service["metadata"]["name"], service["metadata"]["namespace"], service["spec"]
        for pod, ip, ready in endpoints if spec.get("selector") else ():
            metadata = pod["metadata"]
            selected = (
                metadata["namespace"] == namespace
                and spec["selector"].items() <= metadata.get("labels", {}).items()
            )
            if selected and (ready or spec.get("publishNotReadyAddresses")):
                if (
                    "hostname" in pod["spec"]
                    and pod["spec"].get("subdomain") == name
                    and spec.get("clusterIP") == "None"
                ):
                    yield DnsRecord(ip, f"{host_name(pod)}.{name}", namespace)
                yield DnsRecord(ip, name, namespace)


def hosts_text(pod: Object, ip: str, records: Iterable[DnsRecord], machine_hosts: str) -> str:
    namespace = pod["metadata"]["namespace"]
    own = [host_name(pod)]
    if subdomain := pod["spec"].get("subdomain"):
        own.insert(0, f"{own[0]}.{subdomain}.{namespace}.svc.cluster.local")
    lines = [[ip, *own], ["127.0.0.1", "localhost"], [API_ADDRESS, *API_NAMES]]
    lines += [[alias["ip"], *alias.get("hostnames", [])] for alias in pod["spec"].get("hostAliases", [])]
    for record in records:
        names = [f"{record.name}.{record.namespace}{suffix}" for suffix in (".svc.cluster.local", ".svc", "")]
        lines.append([record.ip, *names, *([record.name] if record.namespace == namespace else [])])
    # The changing part comes last, so that a reader never sees the rest shift under it.
    ours = [" ".join(line) for line in lines]
    return "\n".join([*ours[:3], machine_hosts, *ours[3:], ""])
