"""Requests to the API server with the pod's own ServiceAccount. Every failure is an `OSError`."""

import http.client
import json
import os
import ssl
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"


class NoCredentials(OSError):
    """This is not a pod, or its token is not mounted. Trying again will not help."""


def get_metadata(path: str) -> dict[str, Any]:
    """Returns an object's metadata from the server's cache, which may lag a moment but spares etcd."""
    try:
        return json.loads(_request("GET", f"{path}?resourceVersion=0"))["metadata"]
    except (ValueError, KeyError, TypeError):
        raise OSError("the answer is not a Kubernetes object") from None


def get_data(path: str) -> dict[str, str]:
    """Returns a ConfigMap's data."""
    try:
        return json.loads(_request("GET", path, accept="application/json")).get("data", {})
    except (ValueError, AttributeError):
        raise OSError("the answer is not a Kubernetes object") from None


def merge_patch(path: str, patch: dict[str, Any]) -> None:
    _request("PATCH", path, json.dumps(patch).encode())


def _request(method: str, path: str, body: bytes | None = None, accept: str = _METADATA_ONLY) -> bytes:
    try:
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
        token = (ACCOUNT / "token").read_text().strip()  # Read each time, because the kubelet rotates it.
        context = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
    except KeyError as error:
        raise NoCredentials(f"{error.args[0]} is not set") from None
    except FileNotFoundError:
        raise NoCredentials(f"{ACCOUNT} lacks token or ca.crt") from None
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 would refuse many clusters' own CAs.
    server = f"[{host}]" if ":" in host else host
    headers = {"Authorization": f"Bearer {token}", "Accept": accept}
    if body is not None:
        headers["Content-Type"] = "application/merge-patch+json"
    request = urllib.request.Request(f"https://{server}:{port}{path}", body, headers, method=method)
    # A proxy in the pod's environment is for downloads, and must not see the token.
    direct = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    try:
        with urllib.request.build_opener(*direct).open(request, timeout=10) as response:
            return response.read()
    except urllib.error.HTTPError as error:
        raise OSError(f"{error}{_reason(error)}") from None
    except http.client.HTTPException as error:
        raise OSError(f"the connection broke: {error!r}") from None


def _reason(error: urllib.error.HTTPError) -> str:
    """Returns the server's message, which names the rule or policy that refused."""
    try:
        with error:
            return f" ({json.load(error)['message']:.300})"
    except (OSError, http.client.HTTPException, ValueError, KeyError, TypeError):
        return ""
