"""Reads the kinds that tests poll straight from the API server, which spares a kubectl process each time."""

from functools import cache
from pathlib import Path

import urllib3
from kubernetes import client, config

from autostage.operator.kube.client import CLAIMS, CONFIG_MAPS, JOBS, NODES, PODS, QUEUES, Kind

POLLED = {
    "apj": JOBS,
    "apq": QUEUES,
    "pod": PODS,
    "pods": PODS,
    "node": NODES,
    "nodes": NODES,
    "configmap": CONFIG_MAPS,
    "configmaps": CONFIG_MAPS,
    "events": Kind("v1", "Event"),
    "pvc": CLAIMS,
    "serviceaccount": Kind("v1", "ServiceAccount"),
}
_CLUSTER_SCOPED = (QUEUES, NODES)


@cache
def connect(kubeconfig, _written_at):
    settings = client.Configuration()
    config.load_kube_config(kubeconfig, client_configuration=settings)
    files = {"ca_certs": settings.ssl_ca_cert, "cert_file": settings.cert_file, "key_file": settings.key_file}
    return urllib3.connection_from_url(settings.host, timeout=60, **files)


def read(kubeconfig, kind, namespace, name="", selector=""):
    """One object as kubectl prints it, or an empty dict if there is none. With no name, the list of all."""
    polled = POLLED[kind]
    path = polled.path("" if polled in _CLUSTER_SCOPED else namespace, name)
    pool = connect(kubeconfig, Path(kubeconfig).stat().st_mtime_ns)
    reply = pool.request("GET", path, fields={"labelSelector": selector} if selector else None)
    if name and reply.status == 404:
        return {}
    assert reply.status == 200, reply.data
    found = reply.json()
    if name:
        return _as_printed(found)
    header = {"apiVersion": polled.api_version, "kind": polled.name}
    return [_as_printed(header | item) for item in found["items"]]


def _as_printed(body):
    body["metadata"].pop("managedFields", None)
    return body
