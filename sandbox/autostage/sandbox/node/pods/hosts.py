"""Cluster DNS, as the text of each pod's /etc/hosts."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from autostage.sandbox.client import Object
from autostage.sandbox.network import API_ADDRESS
from autostage.sandbox.pki import API_NAMES


class Endpoint(NamedTuple):
    pod: Object
    ip: str
    ready: bool


class Record(NamedTuple):
    ip: str
    name: str
    namespace: str


def host_name(pod: Object) -> str:
    return pod["spec"].get("hostname") or pod["metadata"]["name"][:63].rstrip("-.")


def service_records(services: Iterable[Object], endpoints: list[Endpoint]) -> Iterator[Record]:
    """Nothing routes cluster IPs here, so every Service resolves to its pods, as a headless one does."""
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
                    yield Record(ip, f"{host_name(pod)}.{name}", namespace)
                yield Record(ip, name, namespace)


def hosts_text(pod: Object, ip: str, records: Iterable[Record], machine_hosts: str) -> str:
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
