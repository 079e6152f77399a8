"""Reads the kinds that tests poll straight from the API server, which spares a kubectl process each time."""

from functools import cache
from pathlib import Path

import urllib3
from kubernetes import client, config

from autostage.api.job import API_VERSION

_PATHS = {
    ("apj",): f"/apis/{API_VERSION}/namespaces/{{}}/autoparalleljobs",
    ("apq",): f"/apis/{API_VERSION}/autoparallelqueues",
    ("pod", "pods"): "/api/v1/namespaces/{}/pods",
    ("node", "nodes"): "/api/v1/nodes",
    ("configmap", "configmaps"): "/api/v1/namespaces/{}/configmaps",
    ("events",): "/api/v1/namespaces/{}/events",
    ("pvc",): "/api/v1/namespaces/{}/persistentvolumeclaims",
    ("serviceaccount",): "/api/v1/namespaces/{}/serviceaccounts",
}
POLLED = {kind: path for kinds, path in _PATHS.items() for kind in kinds}


@cache
def _connect(kubeconfig, _written_at):
    settings = client.Configuration()
    config.load_kube_config(kubeconfig, client_configuration=settings)
    files = {"ca_certs": settings.ssl_ca_cert, "cert_file": settings.cert_file, "key_file": settings.key_file}
    return urllib3.connection_from_url(settings.host, timeout=60, **files)


def read(kubeconfig, kind, namespace, name="", selector=""):
    """One object as kubectl prints it, or an empty dict if there is none. With no name, the list of all."""
    path = f"{POLLED[kind].format(namespace)}/{name}".rstrip("/")
    pool = _connect(kubeconfig, Path(kubeconfig).stat().st_mtime_ns)
    reply = pool.request("GET", path, fields={"labelSelector": selector} if selector else None)
    if name and reply.status == 404:
        return {}
    assert reply.status == 200, reply.data
    found = reply.json()
    if name:
        return _as_printed(found)
    header = {"apiVersion": found["apiVersion"], "kind": found["kind"].removesuffix("List")}
    return [_as_printed(header | item) for item in found["items"]]


def _as_printed(body):
    body["metadata"].pop("managedFields", None)
    return body
