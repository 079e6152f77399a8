"""A client for the API server that kubectl would use. Every failure becomes a `UserError`."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import urllib3
import websocket
import yaml
from kubernetes.client import ApiClient, ApiException, Configuration
from kubernetes.config import ConfigException, load_incluster_config
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger
from kubernetes.stream.ws_client import V4_CHANNEL_PROTOCOL, create_websocket, get_websocket_url

from autostage.api.errors import UserError
from autostage.cli.terminal.escaping import printable
from autostage.operator.core.objects import Object

CONNECT_SECONDS, READ_SECONDS = 5, 30
NOT_FOUND, FORBIDDEN, SERVER_ERROR, UNREACHABLE = "NotFound", "Forbidden", "ServerError", "Unreachable"

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_REFUSALS = {
    400: ("BadRequest", ""),
    401: ("Unauthorized", "; log in to the cluster again"),
    403: (FORBIDDEN, "; check --namespace, or ask an administrator for the `view` role in it"),
    404: (NOT_FOUND, ""),
    422: ("Invalid", ""),
}

Query = Mapping[str, str | int]


class Connection:
    """A blocking connection to one cluster, with the namespace that commands work in."""

    def __init__(self, namespace: str | None = None, context: str | None = None) -> None:
        configuration = Configuration()
        default_namespace = _configure(configuration, context)
        configuration.retries = False
        self.namespace: str = namespace or default_namespace
        self.server: str = configuration.host
        self._client = ApiClient(configuration)

    def get(self, path: str, query: Query | None = None) -> Object | None:
        """Returns the object or list, or None if there is none."""
        try:
            with self._request(path, query or {}, READ_SECONDS) as response:
                return json.loads(response.data)
        except UserError as error:
            if error.reason == NOT_FOUND:
                return None
            raise
        except ValueError as error:
            raise UserError(
                f"{self.server} does not answer as a Kubernetes API server; check --context and KUBECONFIG"
            ) from error

    def send(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        query: Query | None = None,
        forbidden: str = "",
    ) -> Object:
        """Sends a write. A PATCH is a merge patch, and `forbidden` is the remedy to give for a 403."""
        with self._request(path, query or {}, READ_SECONDS, method, body, forbidden) as response:
            return json.loads(response.data)

    def lines(self, path: str, query: Query, timeout_seconds: float = READ_SECONDS) -> Iterator[str]:
        """Yields the response's lines as they arrive."""
        with self._request(path, query, timeout_seconds) as response:
            for line in response:
                yield line.decode(errors="replace").rstrip("\r\n")

    def open_channels(
        self, path: str, query: Sequence[tuple[str, str]], forbidden: str
    ) -> websocket.WebSocket:
        """Opens a WebSocket, as for exec. The first byte of each message is the number of its channel."""
        _, url, headers, *_ = self._client.param_serialize("GET", path, auth_settings=["BearerToken"])
        headers["sec-websocket-protocol"] = V4_CHANNEL_PROTOCOL
        websocket.setdefaulttimeout(READ_SECONDS)  # The client has no argument for it.
        try:
            return create_websocket(self._client.configuration, get_websocket_url(url, query), headers)
        except websocket.WebSocketBadStatusException as error:
            raise _refusal(error.status_code, error.resp_body or b"", "to a WebSocket", forbidden) from error
        except (websocket.WebSocketException, OSError) as error:
            raise self._unreachable(error) from error

    @contextmanager
    def _request(
        self,
        path: str,
        query: Query,
        read_seconds: float,
        method: str = "GET",
        body: Object | None = None,
        forbidden: str | None = None,
    ) -> Iterator[urllib3.HTTPResponse]:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = self._client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Content-Type": content_type} if body else None,
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            answer = self._client.call_api(*request, _request_timeout=(CONNECT_SECONDS, read_seconds))
            with answer.response as response:
                if response.status >= 300:
                    raise _refusal(response.status, response.data, response.reason, forbidden)
                yield response
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise self._unreachable(error.__cause__ or error) from error
        except ApiException as error:  # The client's name for a failed TLS handshake.
            raise self._unreachable(error.reason) from error

    def _unreachable(self, cause: object) -> UserError:
        return UserError(
            f"cannot reach the cluster at {self.server} ({' '.join(str(cause).split())}); "
            "check that it runs, and that `kubectl config current-context` names the right one",
            UNREACHABLE,
        )


def _refusal(status: int, body: bytes, phrase: str | None, forbidden: str | None) -> UserError:
    try:
        message = str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        message = f"{status} {phrase}"
    reason, remedy = _REFUSALS.get(status, (SERVER_ERROR, "; try again"))
    if reason == FORBIDDEN and forbidden is not None:
        remedy = forbidden
    return UserError(f"the cluster answered: {printable(message)}{remedy}", reason)


def _configure(configuration: Configuration, context: str | None) -> str:
    """Loads the kubeconfig into `configuration`, and returns the namespace that kubectl would use."""
    paths = os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        merger = KubeConfigMerger(paths)
        if merger.config is None and context is None and "KUBERNETES_SERVICE_HOST" in os.environ:
            load_incluster_config(configuration)
            return _POD_NAMESPACE.read_text().strip()
        if merger.config is None:
            raise UserError(f"there is no kubeconfig at {paths}; set KUBECONFIG to that of your cluster")
        # The library takes the last file's current context, and kubectl the first's.
        current = (file.get("current-context") for file in merger.config_files.values())
        context = context or next(filter(None, current), None)
        known = [entry["name"] for entry in merger.config["contexts"].value]
        if context not in known:
            cause = f"has no context {context}" if context else "has no current context"
            raise UserError(f"{paths} {cause}; pass --context with one of: {', '.join(known) or '(none)'}")
        # An OIDC refresh token works once, so the next must be saved.
        loader = KubeConfigLoader(merger.config, context, None, None, merger.save_changes)
        loader.load_and_set(configuration)
        if not hasattr(loader, "host"):  # The library would go on to localhost.
            raise ConfigException(f"the cluster of context {context} has no server")
        return loader.current_context["context"].get("namespace") or "default"
    except (ConfigException, yaml.YAMLError, OSError, ValueError, TypeError, KeyError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"cannot use the kubeconfig {paths} ({cause}); check it with kubectl") from error
